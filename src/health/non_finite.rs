//! Traces NaN and infinity to where they first appear, in the order of execution.

use std::collections::HashSet;

use crate::log::{Role, Step};
use crate::verdict::{Cause, Detail, Finding, Location};

/// A loss scale that has been halved this often in a row is not the trouble.
const MOST_SKIPS: u32 = 32;

/// Remembers which tensors hold infinities in healthy steps, as masks do.
#[derive(Default)]
pub struct Origins {
    masks: HashSet<String>,
    skips: u32,
}

impl Origins {
    /// Must see every step, in order. Returns the slot at which the step went non-finite.
    pub fn origin(&mut self, step: &Step) -> Option<usize> {
        let slots = &step.layout.slots;
        let Some(detail) = &step.detail else {
            let roles = step
                .roles
                .iter()
                .filter(|role| step.has_non_finite() && role.fingerprint.values.non_finite() > 0);
            return roles.map(|role| role.peak).min();
        };
        let suspects = (0..slots.len()).filter(|&slot| detail[slot].values.non_finite() > 0);
        if !step.has_non_finite() {
            self.masks.extend(suspects.map(|slot| slots[slot].name.clone()));
            return None;
        }
        let is_mask = |slot: usize| {
            let name = &slots[slot].name;
            detail[slot].values.nan == 0
                && (self.masks.contains(name) || (slots[slot].role.may_be_mask() && name.contains("mask")))
        };
        suspects.clone().find(|&slot| !is_mask(slot)).or(suspects.min())
    }

    pub(super) fn fault(&mut self, step: &Step) -> Option<Finding> {
        self.skips = if step.was_skipped() { self.skips + 1 } else { 0 };
        let origin = self.origin(step)?;
        // An overflow that a loss scaler catches is routine, and a NaN that is masked out does no harm.
        let is_caught = step.was_skipped() && self.skips <= MOST_SKIPS;
        let is_inference = [Role::Loss, Role::Parameter].iter().all(|role| step.find_role(role).is_none());
        let does_harm = step.roles.iter().any(|role| {
            let values = &role.fingerprint.values;
            match step.layout.slots[role.peak].role {
                // Some frameworks scale the loss in float16, where the scale itself can overflow it.
                Role::Loss => values.nan > 0 || (values.infinite > 0 && !is_caught),
                Role::Parameter | Role::State { .. } => values.non_finite() > 0,
                Role::Gradient | Role::ReceivedGradient => values.non_finite() > 0 && !is_caught,
                Role::Buffer | Role::Frozen | Role::Companion { .. } => values.nan > 0,
                Role::Activation => values.nan > 0 && is_inference,
                _ => false,
            }
        });
        if !does_harm {
            return None;
        }

        let slot = &step.layout.slots[origin];
        let values = step
            .detail
            .as_ref()
            .map_or(&step.roles[step.layout.role_of[origin]].fingerprint.values, |detail| {
                &detail[origin].values
            });
        let detail =
            Detail::NonFiniteValues { nan: values.nan, infinite: values.infinite, is_first_in_step: true };
        let cause =
            Cause::NonFiniteFrom { phase: slot.phase, was_received: slot.role == Role::ReceivedGradient };
        Some(Finding { location: Location::of_slot(step.number, 0, slot, detail), cause })
    }
}
