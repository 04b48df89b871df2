//! Recognises a resume that counts from step 0, by the step of the reference whose weights it began with.

use super::resume::{Latest, Restored};
use crate::fingerprint::Distance;
use crate::log::{Role, Step};
use crate::verdict::{Cause, Finding};

/// Weights are near a step's if they are within this share of them, and of their distance from step 0.
const NEAR: f64 = 0.02;
const NEARER_THAN_START: f64 = 0.25;
/// A reference is not read further than this only to explain a difference.
const MOST_STEPS: u64 = 1 << 16;

pub struct Start {
    initial: Step,
    from_start: f64,
    /// The relative distance of the nearest step so far, and the reference as it was then.
    nearest: Option<(f64, Latest)>,
    last_seen: u64,
}

impl Start {
    /// Takes each side's step 0. `None` if their weights agree, or cannot be paired.
    pub fn of([reference, run]: [&Step; 2]) -> Option<Self> {
        let initial = run.context.restored.as_deref().unwrap_or(run);
        let from_start = distance(reference, initial).filter(|&distance| distance > 0.0)?;
        Some(Self { initial: initial.clone(), from_start, nearest: None, last_seen: 0 })
    }

    pub fn is_open(&self) -> bool {
        self.last_seen < MOST_STEPS && self.nearest.as_ref().is_none_or(|(distance, _)| *distance > 0.0)
    }

    pub fn hold_to(&mut self, latest: &Latest) {
        let Some(step) = latest.newest().filter(|_| self.is_open()) else { return };
        self.last_seen = step.number;
        let to_beat =
            self.nearest.as_ref().map_or(NEAR.min(NEARER_THAN_START * self.from_start), |(own, _)| *own);
        if let Some(distance) = distance(step, &self.initial).filter(|&distance| distance < to_beat) {
            self.nearest = Some((distance, latest.clone()));
        }
    }

    pub fn explain(&self, first: &Finding) -> Option<Finding> {
        let (distance, latest) = self.nearest.as_ref()?;
        let step = latest.newest()?.number;
        let restored = Step { number: step, ..self.initial.clone() };
        Some(match latest.first_difference(&restored, first.location.rank, None) {
            _ if *distance > 0.0 => {
                Finding { cause: Cause::NearLaterStep { step, distance: *distance }, ..first.clone() }
            }
            Some(finding) => finding,
            None => Finding { cause: Cause::UnnumberedResume(step), ..first.clone() },
        })
    }
}

/// It is 0 only for the very same bits.
fn distance(reference: &Step, initial: &Step) -> Option<f64> {
    let role = reference.find_role(&Role::Parameter)?;
    let (old, new) = (&reference.roles[role].fingerprint, Restored::new(initial).total(reference, role)?);
    let relative = Distance::between(&old.values, &new.values).relative();
    Some(if old.digest() == new.digest() { 0.0 } else { relative.max(f64::MIN_POSITIVE) })
}
