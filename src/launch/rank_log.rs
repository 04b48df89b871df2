//! One rank's session, which the processes of that rank write to one after another.

use std::collections::VecDeque;
use std::num::NonZeroU64;

use anyhow::{Result, ensure};

use super::LaunchError;
use super::messages::{Welcome, Wish};
use crate::log::{Step, UnseenKind};
use crate::session::{Plan, Session};

/// A resume goes back to its last checkpoint, which is rarely further back than this.
const REMEMBERED_STEPS: usize = 1 << 16;

pub struct RankLog {
    pub session: Session,
    may_stop: bool,
    is_compared: bool,
    num_steps: Option<NonZeroU64>,
    /// The last step that `--num-steps` allows, once the first training step is known.
    last_wanted: Option<u64>,
    /// The number and the digest of the latest steps, to hold a resume to if it repeats one.
    recent: VecDeque<(u64, u64)>,
}

impl RankLog {
    pub fn new(session: Session, plan: &Plan, num_steps: Option<NonZeroU64>) -> Self {
        let (may_stop, is_compared) = (plan.may_stop(), plan.compare.is_some());
        Self { session, may_stop, is_compared, num_steps, last_wanted: None, recent: VecDeque::new() }
    }

    pub fn welcome(&self) -> Welcome {
        let before_last = self.steps_to_go().unwrap_or(u64::MAX).saturating_sub(1);
        Welcome {
            last_step: self.last_step().unwrap_or(0),
            steps_that_cannot_stop: if self.may_stop { 0 } else { before_last },
        }
    }

    pub fn take(&mut self, step: &Step) -> Result<Wish> {
        if Some(step.number) <= self.last_step() {
            self.check_repeat(step)?;
            return Ok(Wish::GoOn { next_may_stop: true });
        }
        if self.recent.len() == REMEMBERED_STEPS {
            self.recent.pop_front();
        }
        self.recent.push_back((step.number, step.digest()));
        // Steps are counted by their numbers, so those that were skipped on purpose count too.
        if let Some(count) = self.num_steps {
            self.last_wanted.get_or_insert(step.number.max(1).saturating_add(count.get() - 1));
        }
        let goes_on = self.session.push(step)?;
        Ok(match self.steps_to_go() {
            _ if self.session.has_diverged() => Wish::Diverged,
            to_go if !goes_on || to_go == Some(0) => Wish::Enough,
            to_go => Wish::GoOn { next_may_stop: self.may_stop || to_go == Some(1) },
        })
    }

    fn last_step(&self) -> Option<u64> {
        self.recent.back().map(|&(number, _)| number)
    }

    fn steps_to_go(&self) -> Option<u64> {
        match self.last_wanted.zip(self.last_step()) {
            Some((wanted, taken)) => Some(wanted.saturating_sub(taken)),
            None => self.num_steps.map(NonZeroU64::get),
        }
    }

    /// The log keeps the first take of a step, so a comparison cannot pass unless the second is the same.
    fn check_repeat(&mut self, step: &Step) -> Result<()> {
        ensure!(step.number > 0, LaunchError::SecondRun);
        let (error, gap) = match self.recent.binary_search_by_key(&step.number, |&(number, _)| number) {
            Ok(found) if self.recent[found].1 == step.digest() => return Ok(()),
            Ok(_) => (LaunchError::RepeatedWithOtherBits(step.number), UnseenKind::RepeatedWithOtherBits),
            Err(_) => (LaunchError::RepeatedTooLate(step.number), UnseenKind::RepeatedUnchecked),
        };
        ensure!(!self.is_compared, error);
        self.session.gap(&gap.into())
    }
}
