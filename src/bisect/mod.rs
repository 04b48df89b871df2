//! Finds the cause of a difference by asking for more runs, each in a process of its own.

mod commands;
mod draws;
mod microbatches;
mod operators;
mod reruns;
mod rows;
mod settings;
mod split_causes;
mod weights;

use std::path::PathBuf;

use serde::Serialize;

pub use commands::bisect_commands;
pub use draws::{Draw, Drawn};
pub use microbatches::bisect_microbatches;
pub use reruns::{Request, Reruns, Runner, Traced, trace_path};
pub use settings::bisect_settings;

use crate::compare::Comparison;
use crate::failure::Failure;
use crate::verdict::{Side, Verdict};

/// The result of a bisection.
pub struct Bisection {
    /// The comparison that showed the difference, if any did.
    pub comparison: Comparison,
    /// The folder that holds every run's log.
    pub logs: PathBuf,
    /// How many runs it took.
    pub runs: u32,
    pub search: Search,
}

/// What the further runs have shown. There is one kind for each way to call `bisect`.
pub enum Search {
    /// There was no difference to look into.
    NotNeeded,
    Microbatches {
        /// How each size fared against the first.
        splits: Vec<Split>,
        /// The largest size that shows the difference.
        coarsest: Option<u32>,
        /// The layer whose output depends on the split.
        layer: Option<String>,
        /// A weighting bug has one row for each microbatch.
        weights: Option<Vec<Weight>>,
    },
    Commands {
        repeatability: Option<Repeatability>,
        culprit: Result<Culprit, DeadEnd>,
    },
    /// The smallest set of settings that causes the divergence.
    Settings(Result<Vec<String>, DeadEnd>),
}

pub enum Culprit {
    Operator(Operator),
    Draw(Draw),
}

/// Why a search ended without an answer.
pub enum DeadEnd {
    RepeatFailed(Failure),
    TraceFailed(Failure),
    Transient,
    AfterDrift,
    NoOperatorToBlame,
    NoDrawToBlame,
    BeforeFirstStep,
    NotShownWhileTraced,
    NoSettingDiffers,
    SettingsDoNotCauseIt,
}

/// How one microbatch size fared against the first.
pub struct Split {
    pub microbatch_size: u32,
    pub verdict: Option<Verdict>,
    /// Where it diverged.
    pub step: Option<u64>,
    /// Whether the run really cut its batches otherwise than that of the first size.
    pub was_split: bool,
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

/// The operator at which a difference arose.
pub struct Operator {
    pub name: String,
    /// For an operator in backward, the autograd node that ran it.
    pub backward_of: Option<String>,
    pub module: Option<String>,
    /// `FILE:LINE` of the code that called it, or its forward counterpart.
    pub source: Option<String>,
    /// That line.
    pub code: Option<String>,
    pub blame: Blame,
    pub has_non_finite_output: bool,
    /// A later operator that makes the first NaN, with the autograd node that ran it.
    pub first_nan: Option<(String, Option<String>)>,
}

/// Why an operator is to blame.
#[derive(Clone, Copy)]
pub enum Blame {
    OtherRandomNumbers,
    OtherOutput,
    /// Only this side makes the call with these inputs.
    OnlyCalledBy(Side),
}
