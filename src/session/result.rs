//! What became of a live run.

use std::path::PathBuf;

use super::{Kept, Replacement};
use crate::compare::Comparison;
use crate::health::Check;
use crate::log::{Attempt, Unseen};
use crate::verdict::{Outcome, Verdict};

pub struct Run {
    pub facts: RunFacts,
    pub judgement: Judgement,
}

/// What is known of a run, whatever it was held to.
#[derive(Default)]
pub struct RunFacts {
    /// Training steps taken.
    pub steps: u64,
    pub last_step: Option<u64>,
    /// Those of them that were not left out on purpose.
    pub steps_kept: u64,
    /// The first and the last step's loss.
    pub losses: Option<[f64; 2]>,
    /// The first step with a NaN or an infinity.
    pub first_non_finite_step: Option<u64>,
    /// What the devices have warned of.
    pub warnings: Vec<String>,
    /// How fast it went, for `train`.
    pub timing: Option<Timing>,
    /// Where it ran, for `train`.
    pub device: Option<String>,
    /// Where the new log is.
    pub log: Option<PathBuf>,
    /// Whether the new log replaces the old one only once the launchers of the other ranks have finished.
    pub awaits_other_ranks: bool,
    /// Why the new log has not replaced the old one.
    pub kept: Option<Kept>,
    /// How the new log compares with an old one that `--force` was to replace.
    pub replacement: Option<Replacement>,
    /// The restarts.
    pub attempts: Vec<Attempt>,
    /// What the recorder could not see.
    pub unseen: Vec<Unseen>,
}

/// The answer to what the plan asked of a run.
pub enum Judgement {
    /// It only had to reach its end.
    Recorded(Box<Outcome>),
    Compared(Box<Comparison>),
    Checked(Box<Check>),
}

/// The mean over the steps after warm-up, recording included.
#[derive(Clone, Copy)]
pub struct Timing {
    pub step_ms: f64,
    pub samples_per_second: f64,
}

impl Judgement {
    pub fn outcome(&self) -> &Outcome {
        match self {
            Self::Recorded(outcome) => outcome,
            Self::Compared(comparison) => &comparison.outcome,
            Self::Checked(check) => &check.outcome,
        }
    }

    pub fn outcome_mut(&mut self) -> &mut Outcome {
        match self {
            Self::Recorded(outcome) => outcome,
            Self::Compared(comparison) => &mut comparison.outcome,
            Self::Checked(check) => &mut check.outcome,
        }
    }

    /// Makes one judgement of two ranks'.
    pub fn merge(self, other: Self) -> Self {
        match (self, other) {
            (Self::Compared(own), Self::Compared(other)) => {
                Self::Compared(Comparison::merge([*own, *other]).into())
            }
            (Self::Checked(own), Self::Checked(other)) => Self::Checked(Check::merge([*own, *other]).into()),
            (own, other) => {
                let mut both = [own, other];
                both.sort_by_key(|judgement| judgement.outcome().gravity());
                let [mut worse, better] = both;
                worse.outcome_mut().merge(better.outcome().clone());
                worse
            }
        }
    }

    /// A run that is both compared and watched passes only if it passes both.
    pub(super) fn of_both(mut comparison: Comparison, health: Check) -> Self {
        // A fault stops the run, which leaves a comparison that found nothing without its last steps.
        if health.outcome.failed() && !comparison.outcome.is(Verdict::Diverged) {
            return Self::Checked(health.into());
        }
        comparison.warnings.merge(health.warnings);
        comparison.outcome.add_gaps(health.outcome.evidence().gaps.iter().cloned());
        Self::Compared(comparison.into())
    }
}
