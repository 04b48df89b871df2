//! What the name of a column or a metric says about it.

use super::Kind;

/// Best first.
const STEPS: [&str; 15] = [
    "globalstep",
    "trainerglobalstep",
    "trainglobalstep",
    "step",
    "steps",
    "trainstep",
    "trainingstep",
    "optimizerstep",
    "currentsteps",
    "timetotaltimesteps",
    "numupdates",
    "iteration",
    "iter",
    "iternum",
    "epoch",
];
/// Best first: Hugging Face's `train_loss` is only the mean of its `loss`.
const LOSSES: [&str; 9] = [
    "loss",
    "lmloss",
    "trainlossstep",
    "trainloss",
    "trainingloss",
    "losstrain",
    "lossmetricsglobalavgloss",
    "deterministicloss",
    "totalloss",
];
/// Any of these in a name makes it that of a cost, unless a score is in it too.
const COSTS: &str = "timing timings timer timers timestamp runtime walltime datetime elapsed latency \
    throughput tps wps fps tflops tflop mfu hfu vram mib gb gib took watt watts tgs qps gflops pflops";
/// These have other meanings too, as in `time_decay`. They count only as what a name, or a part of it, is about.
const SUBJECTS: &str =
    "time times duration dur eta sec secs seconds ms ups ips sps flops ram rss bytes mb spent gpu cpu wall";
/// How long one of these lasts is a result of the task, as in `survival_time`.
const TIMED_BY_THE_TASK: &str = "episode episodes episodic ep survival survive survived alive life game lap race travel \
    flight air contact balance goal reaction event audio speech utterance phoneme predicted simulated";
/// A model has these too, as in `codebook_utilization`. They count only if all other words are of a machine.
const RESOURCES: &str = "util utilization utilisation mem memory allocated alloc reserved ts created clock date dt second \
    speed system power hours minutes remaining wait";
const OF_MACHINES: &str = "cuda tpu npu xpu mps device host proc process sm disk hardware hw model train training stats \
    metrics active inactive cached free available current cur num ooms retries val valid validation eval test optimizer \
    optim update checkpoint ckpt save io comm sync dataloader loader global all left start end last";
const QUALIFIERS: &str =
    "avg average mean median max min peak total draw usage used temp temperature percent percentage rank w s";
/// A name is about what stands before one of these, as in `time to first token`.
const PREPOSITIONS: &str = "per for to of in on at since taken";
/// A name such as `data` or `avg_reader_cost` times a part of the step.
const PARTS_OF_A_STEP: &str = "data forward backward fwd bwd reader";
const BESIDE_PARTS: &str = "avg cost compute load loading pass";
/// All under these is a cost, as in `timing/reward`.
const TIMING_FOLDERS: &str = "timing timings timer timers";
/// All under these is a cost but a score, as in `perf/accuracy`.
const COST_FOLDERS: &str = "perf system";
/// After a score, these still make a cost, as in `loss_time`.
const TIMES: &str = "time runtime elapsed sec secs seconds ms";
/// These make a result of a name such as `time_loss` or `ms_ssim`.
const SCORES: &str = "loss losses acc accuracy error err mae mse rmse ssim score reward rewards rew return norm gnorm \
    perplexity ppl kl entropy xent nll logloss mlogloss bpb bpc elbo auc recall precision prec bleu rouge wer cer psnr \
    iou miou ap dice fid top correct f1 r2 em exact auroc auprc aupr ndcg mrr hits hit mcc corr correlation pearson \
    spearman spearmanr kappa lpips meteor cider chrf mape smape sensitivity specificity success penalty";
/// These make a setting of a name such as `loss_weight`.
const SETTINGS: &str =
    "weight weights scale coef coeff every interval freq factor threshold eps epsilon steps type";
/// A name of nothing but these counts something.
const COUNTERS: &str = "epoch epochs step steps iter iteration batch idx index size global train trainer \
    consumed seen samples tokens num input world total flos";
const UNITS: &str = "s sec secs second seconds ms us µs μs ns m min mins minute minutes h hr hrs hour hours day days kb mb \
    gb tb kib mib gib tib bytes w kw watts hz mhz tflops gflops fps tps wps mfu";
/// These have other meanings too, as in `logits/min`. They are units only beside something that is counted.
const WEAK_UNITS: &str = "m min h w";
const COUNTED: &str = "it its iter iters step steps epoch epochs batch batches sample samples tok toks token tokens \
    img imgs image images word words example examples frame frames gpu";
const HASHES: &str = "hash checksum digest sha md crc fingerprint";
/// Equal runs may differ in a hash that has one of these in its name.
const OTHER_HASHES: &str = "git commit run id config code";

/// Without case, spacing and punctuation.
pub fn normal(name: &str) -> String {
    name.chars().filter(|letter| letter.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

/// How good a name this is for the column of steps; lower is better.
pub fn step_rank(name: &str) -> Option<usize> {
    let name = normal(name);
    STEPS.iter().position(|known| *known == name)
}

pub fn is_loss(name: &str) -> bool {
    let name = normal(name);
    name.contains("loss") && !name.contains("lossscale")
}

pub fn is_gradient_norm(name: &str) -> bool {
    let name = normal(name);
    ["gradnorm", "gradientnorm", "gnorm"].iter().any(|known| name.ends_with(known))
}

/// Whether `word` is in a list with spaces between its words.
pub(super) fn is_among(list: &str, word: &str) -> bool {
    list.split(' ').any(|known| known == word && !word.is_empty())
}

pub fn kind(name: &str) -> Kind {
    let all = words(name);
    let words: Vec<_> = all.split_whitespace().collect();
    match () {
        _ if is_cost(name, &words) => Kind::Cost,
        _ if is_learning_rate(name)
            || (!words.is_empty() && words.iter().all(|word| is_among(COUNTERS, word))) =>
        {
            Kind::Bookkeeping
        }
        _ => Kind::Result,
    }
}

fn is_cost(name: &str, all: &[&str]) -> bool {
    let folder = name.split_once('/').map(|(folder, _)| words(folder)).unwrap_or_default();
    let is_rate = matches!(all, [.., counted, "s"] if *counted == "per" || is_among(COUNTED, counted))
        || matches!(all, ["rate"] | ["global", "rate"])
        || name.trim_end_matches([')', ']']).ends_with("/s");
    let is_under = |folders| folder.split_whitespace().next().is_some_and(|first| is_among(folders, first));
    if is_rate || is_under(TIMING_FOLDERS) {
        return true;
    }
    // The last word says what a name is about.
    if has_score_word(name) {
        return all.last().is_some_and(|last| is_among(TIMES, last));
    }
    let is_neutral = |word: &&str| {
        let lists =
            [RESOURCES, OF_MACHINES, QUALIFIERS, PREPOSITIONS, PARTS_OF_A_STEP, BESIDE_PARTS, UNITS, COUNTED];
        lists.iter().any(|list| is_among(list, word))
    };
    let is_about_cost = |part: &str| {
        let part = words(part);
        let head = part.split_whitespace().take_while(|word| !is_among(PREPOSITIONS, word));
        let subject = head.clone().filter(|word| is_among(SUBJECTS, word) || !is_neutral(word)).last();
        subject.is_some_and(|subject| is_among(SUBJECTS, subject))
            && !head.into_iter().any(|word| is_among(TIMED_BY_THE_TASK, word))
    };
    let is_part = |word: &&str| is_among(PARTS_OF_A_STEP, word);
    let is_part_of_step =
        all.iter().any(is_part) && all.iter().all(|word| is_part(word) || is_among(BESIDE_PARTS, word));
    let unit = name.strip_suffix([')', ']']).and_then(|name| name.rsplit(['(', '[']).next());
    is_under(COST_FOLDERS)
        || all.iter().any(|word| is_among(COSTS, word))
        || (all.iter().any(|word| is_among(RESOURCES, word)) && all.iter().all(is_neutral))
        || all.windows(2).any(|pair| matches!(pair, ["per", "second" | "sec"]))
        || name.split('/').any(is_about_cost)
        || is_part_of_step
        || all.ends_with(&["batch", "cost"])
        || unit.is_some_and(is_cost_unit)
        || (name.contains('/') && is_cost_unit(name))
}

/// Whether this is a unit of time, memory or power, or a rate such as `tok/s` or `s/it`.
pub(super) fn is_cost_unit(unit: &str) -> bool {
    let is_unit = |part: &str| UNITS.split(' ').any(|known| known.eq_ignore_ascii_case(part));
    let mut parts = unit.split('/');
    let (Some(first), Some(second)) = (parts.next(), parts.next()) else {
        return unit != "M" && is_unit(unit);
    };
    [(first, second), (second, first)].into_iter().any(|(own, other)| {
        is_unit(own)
            && (!is_among(WEAK_UNITS, &own.to_lowercase()) || is_among(COUNTED, &other.to_lowercase()))
    })
}

fn has_score_word(name: &str) -> bool {
    // The digits of `f1` are part of the word, and those of `acc1` are not.
    let with_digits = name.to_lowercase();
    let words = words(name);
    let mut all = words.split(' ').chain(with_digits.split(|letter: char| !letter.is_alphanumeric()));
    all.any(|word| is_among(SCORES, word))
}

/// Whether the last word of the name is a score, which a unit after its number does not overrule.
pub(super) fn ends_with_score(name: &str) -> bool {
    name.rsplit([' ', '_', '/', '-']).next().is_some_and(is_score)
}

/// Whether the name is that of a loss, an accuracy or the like, which no sentence or setting has by chance.
pub(super) fn is_score(name: &str) -> bool {
    let words = words(name);
    let is_setting = words.split_whitespace().last().is_some_and(|last| is_among(SETTINGS, last));
    !is_setting && (is_loss(name) || has_score_word(name))
}

/// Whether the name is that of a hash of something that the training computed.
pub fn is_hash(name: &str) -> bool {
    let might_be = name.bytes().any(|letter| b"hHcCdDfF".contains(&letter));
    let has = |list| words(name).split(' ').any(|word| is_among(list, word));
    might_be && has(HASHES) && !has(OTHER_HASHES)
}

pub fn is_learning_rate(name: &str) -> bool {
    !is_loss(name)
        && (words(name).split(' ').any(|word| word == "lr") || normal(name).contains("learningrate"))
}

/// In lower case and between spaces, also where the name is in camel case.
pub(super) fn words(name: &str) -> String {
    let mut words = String::new();
    for (before, letter) in [' '].into_iter().chain(name.chars()).zip(name.chars()) {
        words.extend(
            (!letter.is_alphabetic() || (before.is_lowercase() && letter.is_uppercase())).then_some(' '),
        );
        words.extend(letter.to_lowercase().filter(|_| letter.is_alphabetic()));
    }
    words
}

/// Whether the name can only be that of the training loss.
pub fn is_the_loss(name: &str) -> bool {
    LOSSES.contains(&normal(name).as_str())
}

pub fn find_loss<'a>(names: impl Iterator<Item = &'a str>) -> Option<usize> {
    let losses: Vec<_> = (0..).zip(names).filter(|(_, name)| is_loss(name)).collect();
    let by_name = LOSSES.iter().find_map(|known| losses.iter().find(|(_, name)| normal(name) == *known));
    let is_training = |name: &str| !["val", "test"].iter().any(|word| normal(name).contains(word));
    let mut training = losses.iter().filter(|(_, name)| is_training(name));
    by_name.or(training.next().filter(|_| training.next().is_none())).map(|&(index, _)| index)
}
