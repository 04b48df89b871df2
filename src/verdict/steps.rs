//! Sets of steps and of names, in memory that does not grow with a run.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Error, Result, ensure};

/// Keeps memory and the report bounded.
const MOST_LISTED: usize = 8;

/// Runs of consecutive steps.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Spans {
    /// The first and the last step of each.
    pub spans: Vec<[u64; 2]>,
    /// Whether there are, or may be, later steps too.
    pub goes_on: bool,
}

impl Spans {
    /// Steps must come in rising order.
    pub fn add(&mut self, step: u64) {
        let is_full = self.spans.len() == MOST_LISTED;
        match self.spans.last_mut() {
            Some([_, last]) if step.checked_sub(1) == Some(*last) => *last = step,
            _ if is_full => self.goes_on = true,
            _ => self.spans.push([step, step]),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.spans.is_empty()
    }
}

/// The first few of some names, each once.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Names {
    pub first: Vec<String>,
    pub has_more: bool,
}

impl Names {
    /// The gap that lists them, unless there are none.
    pub fn into_gap(self, gap: fn(Self) -> super::Gap) -> Option<super::Gap> {
        (!self.first.is_empty()).then(|| gap(self))
    }

    pub fn add(&mut self, name: &str) {
        if self.first.iter().any(|known| known == name) {
            return;
        }
        match self.first.len() {
            MOST_LISTED => self.has_more = true,
            _ => self.first.push(name.into()),
        }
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
    /// Whether the user left the range open at both ends.
    pub fn is_everything(&self) -> bool {
        *self == Self::default()
    }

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
