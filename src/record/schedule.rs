//! What is kept of a run, and on which steps.

use std::num::NonZeroU64;

use serde::{Deserialize, Serialize};

use super::GroupRule;
use crate::log::Step;

/// The settings that shape a log, and never the run.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default)]
pub struct Recording {
    /// Every step that is a multiple of this is a check step.
    pub check_frequency: NonZeroU64,
    /// So are these.
    pub check_steps: Vec<u64>,
    /// The user's own groups.
    pub groups: Vec<GroupRule>,
}

impl Default for Recording {
    fn default() -> Self {
        Self {
            check_frequency: const { NonZeroU64::new(100).unwrap() },
            check_steps: Vec::new(),
            groups: Vec::new(),
        }
    }
}

/// Picks the steps that keep every tensor's own fingerprint. The log's writer adds the last step.
pub struct CheckSchedule {
    recording: Recording,
    /// Of the step before: whether it was non-finite, and whether a loss scaler skipped it.
    before: (bool, bool),
}

impl CheckSchedule {
    /// Steps 0 to 2, those of `recording`, and each at which non-finite values begin or get past a loss scaler.
    pub fn new(recording: &Recording) -> Self {
        Self { recording: recording.clone(), before: (false, false) }
    }

    /// Must see every step, in order.
    pub fn is_check_step(&mut self, step: &Step) -> bool {
        let now = (step.has_non_finite(), step.was_skipped());
        let is_first_non_finite = std::mem::replace(&mut self.before, now) != now && now.0;
        is_first_non_finite
            || step.number <= 2
            || step.number % self.recording.check_frequency == 0
            || self.recording.check_steps.contains(&step.number)
    }
}
