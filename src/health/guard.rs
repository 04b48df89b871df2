//! Adds up what `--guard` has computed twice.

use serde::Serialize;

use crate::log::{Guarded, MismatchKind};
use crate::verdict::{Cause, Detail, Finding, Gap, Location, Names};

/// How much of a rank's work was checked.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Tally {
    pub audited_steps: u64,
    pub audited_operators: u64,
    /// Those of audited steps that could not be run again.
    pub unaudited_operators: u64,
    pub recomputed_steps: u64,
    pub recomputed_tensors: u64,
    /// The steps in which replicas were held to each other.
    pub replica_steps: u64,
    #[serde(skip)]
    unrepeatable: Names,
    #[serde(skip)]
    undecided: Option<String>,
}

impl Tally {
    pub(super) fn push(&mut self, step: u64, guarded: &Guarded) -> Option<Finding> {
        self.audited_steps += u64::from(guarded.audited > 0);
        self.audited_operators = self.audited_operators.saturating_add(guarded.audited);
        self.unaudited_operators = self.unaudited_operators.saturating_add(guarded.unaudited);
        self.recomputed_steps += u64::from(guarded.recomputed > 0);
        self.recomputed_tensors = self.recomputed_tensors.saturating_add(guarded.recomputed);
        guarded.unrepeatable.iter().for_each(|name| self.unrepeatable.add(name));
        self.undecided = guarded.undecided.first().cloned();
        let mismatch = guarded.mismatch.as_ref()?;
        let detail = Detail::Mismatch(mismatch.clone().into());
        let location = Location {
            tensor: mismatch.module.clone(),
            operator: mismatch.operator.clone().map(|name| (name, mismatch.backward_of.clone())),
            ..Location::new(step.saturating_sub(mismatch.steps_ago), 0, mismatch.phase, detail)
        };
        let is_one_off = mismatch.kind != MismatchKind::NeverRecomputed;
        Some(Finding { location, cause: if is_one_off { Cause::OneOff } else { Cause::OtherRecomputation } })
    }

    /// The share of the operators of so many steps that an audit has checked.
    pub fn audited_share(&self, steps: u64) -> f64 {
        let of_a_step = self.audited_operators as f64
            / (self.audited_operators as f64 + self.unaudited_operators as f64).max(1.0);
        (of_a_step * self.audited_steps as f64 / steps.max(1) as f64).min(1.0)
    }

    pub(super) fn gaps(&self) -> impl Iterator<Item = Gap> {
        let is_idle = [self.audited_steps, self.recomputed_steps, self.replica_steps] == [0; 3];
        let unrepeatable =
            (!self.unrepeatable.first.is_empty()).then(|| Gap::Unrepeatable(self.unrepeatable.clone()));
        let undecided = self.undecided.clone().map(Gap::UndecidedRecomputation);
        undecided.into_iter().chain(is_idle.then_some(Gap::NothingComputedTwice)).chain(unrepeatable)
    }
}
