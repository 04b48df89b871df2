//! Which steps keep every tensor's own fingerprint.

use std::num::NonZeroU64;

use crate::log::Step;

/// Picks the check steps. The log's writer adds the last step.
pub struct CheckSchedule {
    frequency: NonZeroU64,
    requested: Vec<u64>,
    seen_non_finite: bool,
}

impl CheckSchedule {
    /// The frequency when the user gives none.
    pub const DEFAULT_FREQUENCY: NonZeroU64 = NonZeroU64::new(100).unwrap();

    /// Steps 0 to 2, every `frequency`-th, the `requested` ones, and the first with a non-finite value.
    pub fn new(frequency: NonZeroU64, requested: Vec<u64>) -> Self {
        Self { frequency, requested, seen_non_finite: false }
    }

    /// Must see every step, in order.
    pub fn is_check_step(&mut self, step: &Step) -> bool {
        let is_first_non_finite = !self.seen_non_finite && step.has_non_finite();
        self.seen_non_finite |= is_first_non_finite;
        is_first_non_finite
            || step.number <= 2
            || step.number % self.frequency == 0
            || self.requested.contains(&step.number)
    }
}
