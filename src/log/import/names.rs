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
const COSTS: &str = "time times timestamp runtime walltime wall clock date datetime elapsed duration dt eta latency \
    sec secs second seconds ms throughput speed tps wps ups tflops flops mfu hfu utilization system \
    mem memory vram bytes mb mib gb gib allocated reserved";
const BOOKKEEPING: &str =
    "epoch epochs step iter iteration lr learning batch consumed seen world flos return";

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
    let name = name.to_lowercase();
    let has = |list: &str| {
        let mut words = name.split(|letter: char| !letter.is_alphabetic());
        words.any(|word| list.split(' ').any(|known| known == word))
    };
    match () {
        _ if is_loss(&name) => Kind::Result,
        _ if has(COSTS) || name.ends_with("/s") => Kind::Cost,
        _ if has(BOOKKEEPING) && !has("acc accuracy norm") => Kind::Bookkeeping,
        _ => Kind::Result,
    }
}

pub fn find_loss<'a>(names: impl Iterator<Item = &'a str>) -> Option<usize> {
    let losses: Vec<_> = (0..).zip(names).filter(|(_, name)| is_loss(name)).collect();
    let by_name = LOSSES.iter().find_map(|known| losses.iter().find(|(_, name)| normal(name) == *known));
    let is_training = |name: &str| !["val", "test"].iter().any(|word| normal(name).contains(word));
    let mut training = losses.iter().filter(|(_, name)| is_training(name));
    by_name.or(training.next().filter(|_| training.next().is_none())).map(|&(index, _)| index)
}
