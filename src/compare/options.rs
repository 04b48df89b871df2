//! What the user asks of a comparison.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Error, Result, ensure};

use crate::pattern::Pattern;

/// What to compare, and what passes.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// The steps to compare.
    pub steps: StepRange,
    /// Tensors and hyperparameters to leave out.
    pub ignore: Vec<Pattern>,
    /// Whether a difference of rounding passes.
    pub allow_rounding: bool,
    /// Whether to go on after a divergence.
    pub keep_going: bool,
    /// Whether to stop at the onset of rounding, rather than go on and look for a bug behind it.
    pub stop_at_rounding: bool,
    /// Whether to look at parameters alone, which is all that replicas share.
    pub only_parameters: bool,
    /// The user's own limits, in place of those of rounding.
    pub tolerance: Option<Tolerance>,
    /// Metrics of other tools' logs that are the same under two names.
    pub metrics: Vec<MetricPair>,
    /// Whether to keep what the HTML page draws.
    pub trace: bool,
}

impl Options {
    /// A line for the report on each `--ignore`. `is_used` gets its index and the pattern.
    pub(super) fn ignored(&self, is_used: impl Fn(usize, &Pattern) -> bool) -> impl Iterator<Item = String> {
        self.ignore.iter().enumerate().map(move |(index, pattern)| {
            let remark = if is_used(index, pattern) { "" } else { " (nothing does)" };
            format!("what matches --ignore {pattern}{remark}")
        })
    }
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

/// `A..B` with both ends included; either may be left out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StepRange {
    /// The first step, if not the start.
    pub first: Option<u64>,
    /// The last step, if not the end.
    pub last: Option<u64>,
}

impl StepRange {
    /// Whether `step` is in the range.
    pub fn contains(&self, step: u64) -> bool {
        self.first.is_none_or(|first| first <= step) && self.last.is_none_or(|last| step <= last)
    }
}

impl FromStr for StepRange {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (first, last) = text.split_once("..").unwrap_or((text, text));
        let end = |text: &str| (!text.is_empty()).then(|| text.parse()).transpose();
        let usage = "write it as A..B, A.., ..B or N, with both ends included";
        ensure!(!text.is_empty(), usage);
        let range = Self { first: end(first).context(usage)?, last: end(last).context(usage)? };
        ensure!(range.last.is_none_or(|last| range.contains(last)), "the range ends before it starts");
        Ok(range)
    }
}

impl fmt::Display for StepRange {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let end = |step: Option<u64>| step.map(|step| step.to_string()).unwrap_or_default();
        write!(formatter, "{}..{}", end(self.first), end(self.last))
    }
}
