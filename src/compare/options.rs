//! What the user asks of a comparison.

use std::str::FromStr;

use anyhow::{Error, Result, ensure};

use crate::log::import::Hints;
use crate::pattern::{Pattern, Rename};
use crate::verdict::StepRange;

/// What to compare, and what passes.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// The steps to compare.
    pub steps: StepRange,
    /// Tensors and hyperparameters to leave out.
    pub ignore: Vec<Pattern>,
    /// Names of the reference that the run has under others.
    pub renames: Vec<Rename>,
    /// Whether a difference of rounding passes.
    pub allow_rounding: bool,
    /// Whether the steps pass too in which drift could hide a fault.
    pub allow_drift: bool,
    /// Whether to go on after a divergence.
    pub keep_going: bool,
    /// Whether to stop at the onset of rounding, rather than go on and look for a bug behind it.
    pub stop_at_rounding: bool,
    /// Whether to look at parameters alone, which is all that replicas share.
    pub only_parameters: bool,
    /// Whether the reference is the run itself in float64, so that floats pair whatever their dtypes.
    pub is_against_truth: bool,
    /// The user's own limits, in place of those of rounding.
    pub tolerance: Option<Tolerance>,
    /// Metrics of other tools' logs that are the same under two names.
    pub metrics: Vec<MetricPair>,
    /// How to read other tools' logs.
    pub hints: Hints,
    /// Whether to keep what the HTML page draws.
    pub trace: bool,
}

/// The limits of `torch.allclose`.
#[derive(Clone, Copy, Debug)]
pub struct Tolerance {
    pub relative: f64,
    pub absolute: f64,
}

impl Tolerance {
    /// `None` if neither limit is given.
    pub fn new(relative: Option<f64>, absolute: Option<f64>) -> Option<Self> {
        relative
            .or(absolute)
            .map(|_| Self { relative: relative.unwrap_or(0.0), absolute: absolute.unwrap_or(0.0) })
    }

    /// Whether `count` values whose L2 norm is `norm` may be this far from their reference.
    pub(super) fn allows(self, distance: f64, norm: f64, count: u64) -> bool {
        let limit = self.absolute * (count as f64).sqrt() + self.relative * norm;
        distance.is_finite() && approx::abs_diff_eq!(distance, 0.0, epsilon = limit)
    }
}

/// `A=B`: the reference's name and the run's. `A` alone stands for `A=A`.
#[derive(Clone, Debug)]
pub struct MetricPair {
    pub reference: String,
    pub run: String,
}

impl FromStr for MetricPair {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (reference, run) = text.split_once('=').unwrap_or((text, text));
        ensure!(!reference.is_empty() && !run.is_empty(), "write the reference's name and the run's, as A=B");
        Ok(Self { reference: reference.into(), run: run.into() })
    }
}
