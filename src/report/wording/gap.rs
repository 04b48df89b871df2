//! What was left out, and why that may withhold a pass.

use super::{listing, numbering, side, unread};
use crate::checkpoint;
use crate::log::import::UNDATED;
use crate::log::{LogError, Phase, Sampling, Unseen, UnseenKind};
use crate::verdict::{Gap, Item, Names, Outcome, Question, Side, Spans, StepRange};

/// Which remedies the user's command offers.
#[derive(Clone, Copy)]
pub struct Remedies {
    /// Whether it has `--steps`.
    pub can_choose_steps: bool,
}

/// Why there is no verdict, or what broke off after one was reached.
pub fn obstacle(outcome: &Outcome, remedies: Remedies) -> Option<String> {
    let Some(failure) = &outcome.evidence().failure else {
        return outcome.blocking_gap().and_then(|gap| reason(gap, remedies));
    };
    let last_good =
        failure.downcast_ref().and_then(LogError::last_good_step).filter(|_| remedies.can_choose_steps);
    let partly = last_good.map(|last| format!(", or compare what it has with --steps ..{last}"));
    Some(format!("{failure}{}", partly.unwrap_or_default()))
}

/// Why this gap withholds a pass, and the remedy. `None` for a gap that does not.
fn reason(gap: &Gap, remedies: Remedies) -> Option<String> {
    let within = |range: &StepRange| {
        if range.is_everything() { String::new() } else { format!(" in --steps {range}") }
    };
    let only = |[first, last]: [u64; 2]| match remedies.can_choose_steps {
        true if last != UNDATED => format!("; to compare only what both have, pass --steps {first}..{last}"),
        _ => String::new(),
    };
    Some(match gap {
        Gap::OnNode { node, gap } => format!("on {node}, {}", reason(gap, remedies)?),
        Gap::NothingExamined => "nothing was examined".into(),
        Gap::Unanswered { would_pass: true, .. } => {
            "an answer is unknown; the real runs differ only by rounding, so --allow rounding would pass them".into()
        }
        Gap::Unanswered { .. } => "an answer is unknown, and the real runs are too far apart to decide it".into(),
        Gap::NoCommonStep(range) => format!("nothing was compared: the two sides have no step in common{}", within(range)),
        Gap::StepsOnlyIn { side: own, steps, common, metric } => {
            let is_inside = |[first, last]: [u64; 2]| steps.spans.iter().any(|span| (first..=last).contains(&span[0]));
            let remedy = match common {
                Some(common) if metric.is_some() && is_inside(*common) => {
                    "; compare the steps on either side with --steps, or leave the metric out with --ignore".into()
                }
                _ => common.map(only).unwrap_or_default(),
            };
            let whose = metric.clone().unwrap_or_else(|| format!("the {}", side(*own)));
            format!("the {} lacks {} of {whose}{remedy}", side(own.other()), spans(steps))
        }
        Gap::RangeNotCovered { range, common } => {
            format!("--steps {range} asks for steps in which neither side has a result{}", only(*common))
        }
        Gap::OnlyIn { side: own, item, names: lone } => lacking(*own, *item, &names(lone)),
        Gap::NoResult(range) => format!(
            "nothing was compared: what both sides have{}, less what --ignore leaves out, holds no loss or tensor that \
             training computed",
            within(range)
        ),
        Gap::OnlyInitialState => "no training step was compared: both sides end at step 0".into(),
        Gap::SplitWithoutGradients(steps) => format!(
            "nothing was compared in {}: the two sides split the batch differently, and there is no gradient to compare \
             instead; give both the same microbatch size",
            spans(steps)
        ),
        Gap::Unsized { step, tensor } => format!(
            "at step {step}, {tensor} differs and the logs cannot tell by how much; make both with --check-frequency 1, \
             or leave it out with --ignore"
        ),
        Gap::Unverified { first, .. } => {
            let earlier = match first.step {
                2.. if remedies.can_choose_steps => format!(", or compare the steps before with --steps ..{}", first.step - 1),
                _ => String::new(),
            };
            format!(
                "{} is not verified: {}\nThat is beyond the limit of rounding, but not clearly a fault; to decide, record both \
                 runs with --widen{earlier}",
                if first.phase == Some(Phase::Final) { "the final state".into() } else { format!("step {}", first.step) },
                super::location(first)
            )
        }
        Gap::OlderRecorder { step, tensor } => format!(
            "at step {step}, {} differs, and the reference is of an older samerun, whose log cannot tell whether that is a \
             fault; record the reference anew",
            tensor.as_deref().unwrap_or("a tensor")
        ),
        Gap::Chaotic { step, tensor, steps_verified, .. } => format!(
            "the runs are equivalent over {}, and then rounding has grown step by step until {tensor} passed the limit at \
             step {step}; this training is chaotic, so compare with --steps ..{}, or make a shorter reference",
            super::steps(*steps_verified),
            step.saturating_sub(1)
        ),
        Gap::BothNotANumber { step, tensor } => format!(
            "at step {step}, {tensor} is NaN in both runs, which leaves no mathematics to compare; find its origin with \
             samerun check"
        ),
        Gap::NonFiniteOnlyIn { side: own, metric, step } => format!(
            "the {}'s {metric} is NaN or infinite at step {step}, which the {} does not log; see samerun check, or end \
             --steps before it",
            side(*own),
            side(own.other())
        ),
        Gap::AmbiguousRows { metric, step, counts: [old, new] } => format!(
            "the reference has {old} values of {metric} at step {step}, and the run {new}; tell the rows apart by a rank column"
        ),
        Gap::NoCommonMetric { names, needs_superbench_flag } => {
            let [old, new] = names.each_ref().map(|names| if names.is_empty() { "none".into() } else { listing(names) });
            let remedy = if *needs_superbench_flag { "run SuperBench with --enable_determinism" } else { "pair two with --metric A=B" };
            format!(
                "nothing was compared: no metric that training computed is left in common (the reference has {old}, the \
                 run {new}); {remedy}"
            )
        }
        Gap::TokensUnpaired(first) => format!(
            "at step {}, real tokens could not be paired: {}; check that both sides run the model on the same text",
            first.step,
            super::location(first)
        ),
        Gap::WithoutRows(own) => format!(
            "the two sides have no rows to pair for {}, which the reference has computed; leave it out with --ignore",
            names(own)
        ),
        Gap::FlippedRoutes(count) => format!(
            "a router has sent {} elsewhere, which rounding can do and a fault can too; to decide, record both runs with --widen",
            super::counted(*count, "token")
        ),
        Gap::NoSampler => "no step has trained on tokens that a model had just decoded; the sampler must be an nn.Module with a KV \
             cache, and run on this machine, under this command, and without torch.compile or CUDA graphs"
            .into(),
        Gap::Unproved(own) => format!(
            "the trainer has no weight that is known to stand for the sampler's {}; leave what is quantised, sharded or merged \
             out with --ignore",
            names(own)
        ),
        Gap::SamplerUnverified(first) => format!(
            "at step {}, {}\nThat is beyond the limit of rounding, but not clearly a fault; to decide, add --widen",
            first.step,
            super::location(first)
        ),
        Gap::NoMetricToCheck => "there is nothing to check: it holds only timings and counters".into(),
        Gap::NothingComputedTwice => {
            "nothing was computed twice: no recomputation and no replica could be compared, and no step was audited; lower --audit-every".into()
        }
        Gap::UndecidedRecomputation(what) => {
            format!("{what} was slightly off the only time that it ran, which may be a fault or another kernel; run more steps")
        }
        Gap::NoStepSampled => "the run had none of the steps that --every and --steps ask for; ask for earlier ones".into(),
        Gap::TooThinToSize { step } => format!(
            "the runs differ at step {step}, and logs that are light or leave out steps cannot tell whether by more than is allowed; \
             record both in full"
        ),
        Gap::NoStepToCheck => "there is no training step to check".into(),
        Gap::ReplicasOfUnequalLength => {
            "the ranks took different numbers of steps, so their parameters cannot be paired to the end".into()
        }
        Gap::ShardsMissing(own) => {
            format!("the ranks' shards do not cover {}; check that every rank records them, or leave them out with --ignore", names(own))
        }
        Gap::NeedsAllRanks { reference, log } => {
            let first = if log.is_some() { "put" } else { "record with --generate-log run.jsonl on each node, put" };
            format!(
                "the run is sharded otherwise than the reference, and this samerun has seen only some of its ranks; {first} all \
                 ranks' logs in one folder, and finish with: samerun compare {reference} {} --allow rounding",
                log.as_deref().unwrap_or("run.jsonl")
            )
        }
        Gap::StoppedForAnother => "the comparison was stopped before its end".into(),
        Gap::NoTwoLogsAlike => {
            "nothing was compared: no two logs have the same configuration, environment and rank; run one workload on equal \
             machines, or use samerun compare"
                .into()
        }
        Gap::LogsWithoutVerdict { count } => format!("{count} of the logs could not be compared"),
        Gap::LogsMissing { checked, expected } => format!(
            "{checked} of the {expected} expected logs were checked against another; find the machines that left no log, \
             or one of another setup, and run them again"
        ),
        Gap::NoSplit { base } => format!(
            "no size split the batch otherwise than size {base}, so nothing was tested; give sizes below the batch size, \
             and check that the workload uses them"
        ),
        Gap::SizeIgnored { size } => format!(
            "size {size} did not split the batch though a larger size did, so it was not tested; check that the workload uses it"
        ),
        _ => return None,
    })
}

fn lacking(own: Side, item: Item, names: &str) -> String {
    let (has, lacks) = (side(own), side(own.other()));
    match item {
        Item::Tensor => format!(
            "the {lacks} lacks tensors that the {has} has ({names}); leave them out with --ignore PATTERN"
        ),
        Item::Node => {
            format!("the {lacks} lacks nodes of the {has} ({names}); compare with one node's results instead")
        }
        _ => format!(
            "the {lacks} lacks metrics that the {has} has ({names}); pair them with --metric A=B, or leave them out with --ignore"
        ),
    }
}

/// The gap as an item of the list of what was left out. `None` for a gap that only gives a [`reason`].
pub fn left_out(gap: &Gap, question: Question) -> Option<String> {
    Some(match gap {
        Gap::OnNode { gap, .. } => return left_out(gap, question),
        Gap::StepsOnlyIn { side: own, steps, .. } => format!("{}: only in the {}", spans(steps), side(*own)),
        Gap::OnlyIn { item: Item::Term, names: own, .. } => format!("{}: not yet summed over the ranks", names(own)),
        Gap::OnlyIn { side: own, item: Item::Compiled, names: lone } => {
            format!("{}: hidden by torch.compile in the {}", names(lone), side(own.other()))
        }
        Gap::OnlyIn { side: own, names: lone, .. } => format!("{}: only in the {}", names(lone), side(*own)),
        Gap::AfterDuration(steps) => format!("{} of the reference: --duration ended the run earlier", spans(steps)),
        Gap::OutsideRange(range) => format!("steps outside --steps {range}"),
        Gap::Ignored { pattern, is_used: true } => format!("what matches --ignore {pattern}"),
        Gap::Ignored { pattern, is_used: false } => format!("what matches --ignore {pattern} (nothing does)"),
        Gap::Unseen(found) => unseen(found),
        Gap::UnreadInLog(found) => unread(found),
        Gap::UnreadInCheckpoint(checkpoint::Unread::OtherFiles(folder)) => {
            format!("files in {folder} other than the model's weights")
        }
        Gap::UnreadInCheckpoint(checkpoint::Unread::TorchScriptCode) => "the code and the constants of a TorchScript model".into(),
        Gap::UnreadInCheckpoint(checkpoint::Unread::OtherArrays) => "whether arrays of records, of longdouble or of Python's array module are finite".into(),
        Gap::Microbatches([reference, run]) => format!(
            "inputs, activations, losses and added values of single microbatches, since their number in a step went from {reference} to {run}"
        ),
        Gap::ByToken => "the tensors of the forward passes as wholes, and their padding".into(),
        Gap::MoreTokens => "tokens that only the run has".into(),
        Gap::LaggingSteps(count) => format!("the rows in {} whose samples came from older weights", super::steps(*count)),
        Gap::AgainstLayer(own) => format!("{}: too small to be held to their own size, so they were held to their layer's", names(own)),
        Gap::Unanswered { .. } => return None,
        Gap::AccuracyAfterFlip(step) => format!("the accuracy of the weights and of the optimizer's state from step {step} on, where rounding has flipped a ReLU or a route"),
        Gap::SharedFiles(own) => format!("files that git does not know, which both commands have seen as they are now: {}", names(own)),
        Gap::LossScale => "the loss scale, which was divided out".into(),
        Gap::PassesOfRanks => "each rank's own activations, losses, added values and gradients before their reduction".into(),
        Gap::Samples => "whether every step saw the same samples: their inputs are cut or padded otherwise".into(),
        Gap::OnlyNorms(own) => format!("all but the norms of {}, in steps for which the logs cannot pair more", names(own)),
        Gap::Reshaped(own) => format!("{}: of another shape in the run, so what follows decides", names(own)),
        Gap::Chaotic { step, .. } => format!("step {step} and later ones, in which rounding has outgrown the limit"),
        Gap::UnlikeOnRanks(own) => format!("{} on all but the first rank, from whose they differ", names(own)),
        Gap::FinalStateOnlyIn(own) => format!("the models after the last step: only in the {}", side(*own)),
        Gap::Unverified { first, .. } => format!("all but discrete faults from step {} on, where the runs have drifted too far", first.step),
        Gap::OtherRanks(rank) => {
            let verb = if question == Question::IsHealthy { "check" } else { "compare" };
            format!("all ranks but {rank}: name the log of rank 0 to {verb} the whole set")
        }
        Gap::OtherRanksOfRange(rank) => format!("all ranks but {rank}: name their logs to check them"),
        Gap::RanksElsewhere { count, world_size } => format!("{count} of the {world_size} ranks, which ran under another samerun"),
        Gap::JudgedOnFirstNode => "what the report on the node of rank 0 lists".into(),
        Gap::NoReplicas => "replicas: no two ranks hold the same shard".into(),
        Gap::LocalUpdates => "replicas, under --local-updates".into(),
        Gap::Sampled(own) => sampled(own),
        Gap::Unrepeatable(own) => format!("{}: other bits from run to run, by their nature", names(own)),
        Gap::ScalarsOnly => {
            "tensors: a few scalars can hide a fault, or show it only steps later; samerun record sees every tensor".into()
        }
        Gap::Costs(metrics) => format!("{}: timings, rates and resources, unless --metric names them", listing(metrics)),
        Gap::Digits(metrics) => format!("digits of {} that only one side has", listing(metrics)),
        Gap::OnlyMeans => "single steps: SuperBench keeps only their mean, except in its console output".into(),
        Gap::RoundingOfScalars => "whether it is rounding, which scalars cannot tell: use --rtol, not --allow".into(),
        Gap::StepsBetweenLogs => "the steps between those of the side that logs less often".into(),
        Gap::Restart => "values that were logged again after a restart: the last one counts".into(),
        Gap::Renumbered { log, other } => {
            format!("step numbers: {other} counts from 0, so its step 0 was taken for step 1 of {log}")
        }
        Gap::InferredSteps(own) => format!("step numbers, which are {}", numbering(own)),
        Gap::CourseOfLoss => "the course of the loss: no metric clearly is it".into(),
        Gap::SizeOfUpdates => "the size of updates, which needs samerun record --health".into(),
        Gap::WarmUp(steps) => format!("all but gross faults in the first {steps} steps"),
        Gap::SmallTensorsBetweenCheckSteps => "between check steps, all but the largest tensor of each role".into(),
        Gap::NonFiniteByDesign(name) => format!("{name}, which is not finite but is a mask or a plain number"),
        Gap::LogsAlone(logs) => format!("{}: no other log has its setup", listing(logs)),
        Gap::FilesThatAreNoLogs(files) => format!("{}: no logs, or console output beside logs of another kind", listing(files)),
        _ => return None,
    })
}

fn sampled(sampling: &Sampling) -> String {
    let window = StepRange { first: sampling.first, last: sampling.last };
    let parts = [
        sampling
            .light
            .then(|| "activations, optimizer state, untrained weights and single tensors (--light)".into()),
        sampling.every.map(|every| format!("the steps between the multiples of {every} (--every)")),
        (!window.is_everything()).then(|| format!("the steps outside the window {window}")),
    ];
    parts.into_iter().flatten().collect::<Vec<String>>().join("; ")
}

/// What a recorder could not see.
pub fn unseen(Unseen { code, subject }: &Unseen) -> String {
    let subject = subject.as_deref().unwrap_or_default();
    match code {
        UnseenKind::CompiledActivations => "activations inside torch.compile, and their gradients",
        UnseenKind::CudaGraph => "the tensors inside CUDA graphs",
        UnseenKind::ReplicaActivations => {
            "activations inside the replicas of nn.DataParallel, and their gradients"
        }
        UnseenKind::UnknownStandIn => {
            return format!("which parameters the optimizer's {subject} and its like stand for");
        }
        UnseenKind::MetaTensor => "tensors on the meta device",
        UnseenKind::TensorSubclass => return format!("tensors of the type {subject}"),
        UnseenKind::FreedStorage => "tensors whose storage was freed",
        UnseenKind::StepWithoutBackward => {
            "forward passes and their gradients, in steps without a call of backward()"
        }
        UnseenKind::StepWithoutModule => {
            "inputs and activations, in steps that call no nn.Module outside torch.compile"
        }
        UnseenKind::BackwardAfterLastStep => "backward passes after the last optimizer step",
        UnseenKind::UnknownResumeStep => {
            "the step that this run resumed from: its optimizer keeps no count, so pass --first-step"
        }
        UnseenKind::NestedRecording => "the steps inside a samerun.record() block",
        UnseenKind::RepeatedWithOtherBits => {
            "steps that a resumed process repeated with other bits: the log holds the first take"
        }
        UnseenKind::ChangedOnResume => {
            "what changed at a restart: the script or its strict mode is no longer the header's"
        }
        UnseenKind::FirstTakeDiffered => {
            "the first take of steps that a restart repeated with other bits: the log holds the last"
        }
        UnseenKind::StepsBeforeResume => {
            "the steps between the last one recorded and the checkpoint of a restart"
        }
        UnseenKind::WorldSizeChanged => {
            "the ranks that an elastic restart took away or added, from that step on"
        }
        UnseenKind::OpaqueContainer => {
            return format!("the tensors inside a {subject}, which only its own code can list");
        }
        UnseenKind::UnreadableTensor => {
            return format!("tensors that torch refused to read, with a {subject}");
        }
        UnseenKind::AddedNonNumber => {
            return format!("{subject}, which the script added but is no tensor, array or number");
        }
        UnseenKind::AddedOutsideStep => {
            return format!("{subject}, where the script added it in a pass that led to no optimizer step");
        }
        UnseenKind::StayedIn32Bits => return format!("{subject} stayed in float32"),
        UnseenKind::StayedIn16Bits => return format!("{subject} stayed in 16 bits or fewer"),
        UnseenKind::FixedDropout => "dropout's masks, which --fixed-dropout replaces by a factor",
        UnseenKind::OperatorsBesideCompiler => {
            "single operators, since to watch them would turn torch.compile off before PyTorch 2.9"
        }
        UnseenKind::Note => subject,
        UnseenKind::Later(code) => {
            return format!("what a later samerun calls {}", [code, subject].join(" ").trim_end());
        }
    }
    .into()
}

/// What an importer left out.
fn spans(Spans { spans, goes_on }: &Spans) -> String {
    let span = |&[first, last]: &[u64; 2]| {
        if first == last { format!("{first}") } else { format!("{first}-{last}") }
    };
    let dated: Vec<_> = spans.iter().filter(|span| span[0] != UNDATED).collect();
    let noun = match dated[..] {
        [] => return "the mean".into(),
        [[first, last]] if first == last => "step",
        _ => "steps",
    };
    let more = if *goes_on { " and any later ones" } else { "" };
    format!("{noun} {}{more}", dated.into_iter().map(span).collect::<Vec<_>>().join(", "))
}

fn names(Names { first, has_more }: &Names) -> String {
    first.join(", ") + if *has_more { " and more" } else { "" }
}
