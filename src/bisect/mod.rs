//! Finds the cause of a difference by asking for more runs, each in a process of its own.

mod commands;
mod lab;
mod microbatches;
mod operators;
mod settings;
mod split_causes;
mod weights;

use std::path::PathBuf;

use serde::Serialize;

pub use commands::bisect_commands;
pub use lab::{Lab, Request, Runner};
pub use microbatches::bisect_microbatches;
pub use operators::trace_path;
pub use settings::bisect_settings;

use crate::compare::Verdict;

/// What a bisection adds to its findings. Each kind fills in its own fields.
#[derive(Default, Serialize)]
pub struct Bisection {
    /// The folder that holds every run's log.
    pub logs: PathBuf,
    /// How many runs it took.
    pub runs: u32,
    /// How each microbatch size fared against the first.
    pub splits: Option<Vec<Split>>,
    /// The largest microbatch size that shows the difference.
    pub coarsest_split: Option<u32>,
    /// The layer whose output depends on the split.
    pub layer: Option<String>,
    /// For a weighting bug, one row per microbatch.
    pub weights: Option<Vec<Weight>>,
    /// What a third run showed.
    pub repeatability: Option<Repeatability>,
    /// The operator at which the difference arose.
    pub operator: Option<Operator>,
    /// The smallest set of settings that causes the divergence.
    pub settings: Option<Vec<String>>,
    /// What else there is to say, such as why a search ended without an answer.
    pub remark: Option<String>,
}

#[derive(Serialize)]
pub struct Split {
    pub microbatch_size: u32,
    pub verdict: Verdict,
    /// Where it diverged.
    pub step: Option<u64>,
}

/// Weights are those of a microbatch's mean loss.
#[derive(Serialize)]
pub struct Weight {
    pub microbatch: usize,
    pub tokens: Option<u64>,
    pub loss_tokens: Option<u64>,
    pub had: Option<f64>,
    pub needed: Option<f64>,
    /// `needed / had`, which is known even where those are not. Null for a gradient of zero.
    pub factor: Option<f64>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Repeatability {
    Transient,
    Repeatable,
    DiffersEveryTime,
}

#[derive(Serialize)]
pub struct Operator {
    pub name: String,
    /// For an operator in backward, the autograd node that ran it.
    pub backward_of: Option<String>,
    pub module: Option<String>,
    /// `FILE:LINE` of the code that called it, or its forward counterpart.
    pub source: Option<String>,
    /// That line.
    pub code: Option<String>,
    /// What is wrong with it, in words.
    pub text: String,
}
