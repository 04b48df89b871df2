//! Which steps a log has, and how much of each.

use std::num::NonZeroU64;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Sampling {
    /// Whether a step is only its [`super::Sums`].
    pub light: bool,
    /// Only the multiples of this are recorded.
    pub every: Option<NonZeroU64>,
    /// The ends of the window, if there is one.
    pub first: Option<u64>,
    pub last: Option<u64>,
}

impl Sampling {
    pub fn is_full(&self) -> bool {
        *self == Self::default()
    }

    pub fn skips_steps(&self) -> bool {
        self.interval() > 1 || self.first > Some(1) || self.last.is_some()
    }

    pub fn interval(&self) -> u64 {
        self.every.map_or(1, NonZeroU64::get)
    }

    /// Every log has the initial state.
    pub fn has(&self, step: u64) -> bool {
        let window = self.first.unwrap_or(0)..=self.last.unwrap_or(u64::MAX);
        step == 0 || (step.is_multiple_of(self.interval()) && window.contains(&step))
    }
}
