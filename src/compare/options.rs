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
