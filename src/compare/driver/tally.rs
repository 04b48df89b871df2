//! Counts the steps of a comparison, and knows which of them a log has left out on purpose.

use crate::compare::Comparison;
use crate::log::Sampling;
use crate::verdict::{Gap, Side};

#[derive(Default)]
pub struct Tally {
    sampling: [Sampling; 2],
    /// The latest step that both sides have.
    last_common: Option<u64>,
    /// The run's latest step, and the furthest that it has reached. A restart makes them differ.
    pub latest: Option<u64>,
    pub furthest: Option<u64>,
    compared: u64,
    pub differing: u64,
    identical: Option<[u64; 2]>,
}

impl Tally {
    pub fn new(sampling: [Sampling; 2]) -> Self {
        Self { sampling, ..Self::default() }
    }

    pub fn is_light(&self) -> bool {
        self.sampling.iter().any(|side| side.light)
    }

    /// How far apart the common steps are.
    pub fn interval(&self) -> u64 {
        let [own, other] = self.sampling.map(|side| side.interval());
        let (mut divisor, mut rest) = (own, other);
        while rest > 0 {
            (divisor, rest) = (rest, divisor % rest);
        }
        (own / divisor).saturating_mul(other)
    }

    pub fn leaves_out(&self, side: Side, step: u64) -> bool {
        !self.sampling[side as usize].has(step)
    }

    /// Whether a restart has taken this step again.
    pub fn is_repeat(&self, step: u64) -> bool {
        Some(step) <= self.furthest
    }

    /// Takes the next common step, and returns the first of those that were left out just before it.
    pub fn advance(&mut self, step: u64) -> Option<u64> {
        let next = self.last_common.replace(step).map_or(1, |last| last.saturating_add(1));
        (next < step && Side::BOTH.iter().any(|&side| self.leaves_out(side, step - 1))).then_some(next)
    }

    pub fn count(&mut self, step: u64, differs: bool) {
        if self.is_repeat(step) {
            if differs {
                let agreed_until = |[first, last]: [u64; 2]| Some([first, last.min(step.checked_sub(1)?)]);
                self.identical = self.identical.and_then(agreed_until).filter(|[first, last]| first <= last);
                self.differing = self.differing.max(1);
            }
            return;
        }
        self.compared += u64::from(step > 0);
        self.differing += u64::from(differs);
        if self.differing == 0 {
            self.identical.get_or_insert([step; 2])[1] = step;
        }
    }

    /// Steps without a result are not called identical, but for step 0.
    pub fn report(&self, comparison: &mut Comparison, has_result: bool) {
        (comparison.steps_compared, comparison.steps_differing) = (self.compared, self.differing);
        comparison.identical_steps = self.identical.filter(|&[_, last]| has_result || last == 0);
    }

    pub fn gaps(&self) -> impl Iterator<Item = Gap> {
        let [old, new] = self.sampling;
        [Some(old), (new != old).then_some(new)]
            .into_iter()
            .flatten()
            .filter(|side| !side.is_full())
            .map(Gap::Sampled)
    }
}
