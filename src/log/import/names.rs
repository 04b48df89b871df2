//! What the name of a column or a metric says about it.

use super::Kind;

/// Best first.
const STEPS: [&str; 14] = [
    "globalstep",
    "trainerglobalstep",
    "trainglobalstep",
    "step",
    "steps",
    "trainstep",
    "trainingstep",
    "optimizerstep",
    "currentsteps",
    "numupdates",
    "iteration",
    "iter",
    "iternum",
    "epoch",
];
/// Best first: Hugging Face's `train_loss` is only the mean of its `loss`.
const LOSSES: [&str; 8] = [
    "loss",
    "lmloss",
    "trainlossstep",
    "trainloss",
    "trainingloss",
    "losstrain",
    "lossmetricsglobalavgloss",
    "deterministicloss",
];
const COSTS: &str = "time times timing timings timer timers timestamp ts created runtime walltime wall clock date \
    datetime elapsed duration dt eta latency sec secs second seconds ms throughput speed tps wps ups ips fps sps \
    tflops flops mfu hfu util utilization system mem memory vram bytes mb mib gb gib allocated reserved";
/// These make a result of a name such as `time_loss` or `ms_ssim`.
const SCORES: &str = "loss acc accuracy error mae mse rmse ssim score";
/// A name of nothing but these counts something.
const COUNTERS: &str = "epoch epochs step steps iter iteration batch idx index size global train trainer \
    consumed seen samples tokens num input world total flos";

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

pub fn kind(name: &str) -> Kind {
    let words = words(name);
    let words: Vec<_> = words.split_whitespace().collect();
    let is_in = |list: &str, word: &str| list.split(' ').any(|known| known == word);
    let last_of = |list: &str| words.iter().rposition(|word| is_in(list, word));
    let is_rate = matches!(words[..], [.., "per" | "it", "s"]) || name.ends_with("/s");
    // The last word says what a name is about, so `loss_time` is a time.
    match last_of(COSTS) {
        _ if is_rate => Kind::Cost,
        Some(cost) if last_of(SCORES).is_none_or(|score| score < cost && cost + 1 == words.len()) => {
            Kind::Cost
        }
        _ if is_learning_rate(name)
            || (!words.is_empty() && words.iter().all(|word| is_in(COUNTERS, word))) =>
        {
            Kind::Bookkeeping
        }
        _ => Kind::Result,
    }
}

pub fn is_learning_rate(name: &str) -> bool {
    !is_loss(name)
        && (words(name).split(' ').any(|word| word == "lr") || normal(name).contains("learningrate"))
}

/// In lower case and between spaces, also where the name is in camel case.
fn words(name: &str) -> String {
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
