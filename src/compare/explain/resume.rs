//! Holds the state that a resume began with to what the reference had at that step.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;

use crate::fingerprint::{Distance, Fingerprint};
use crate::log::{Phase, Role, Slot, Step};
use crate::verdict::{Cause, Detail, Finding, Location, Lost, Scope, Side, Size, ValueChange};

/// Optimizers that take turns each have a layout of their own.
const RECENT_LAYOUTS: usize = 8;

/// The reference's latest step of each layout, the newest first.
#[derive(Clone, Default)]
pub struct Latest(VecDeque<Step>);

/// The tensors that a process began with.
pub struct Restored<'a> {
    step: &'a Step,
    slots: HashMap<(&'a Role, &'a str), usize>,
}

impl Latest {
    pub fn add(&mut self, step: Step) {
        self.0.retain(|known| known.number < step.number && !Arc::ptr_eq(&known.layout, &step.layout));
        self.0.push_front(step);
        self.0.truncate(RECENT_LAYOUTS);
    }

    pub fn newest(&self) -> Option<&Step> {
        self.0.front()
    }

    /// Parameters come first, then buffers, then the optimizer's state. `seen` is where the next step diverged.
    pub fn first_difference(&self, restored: &Step, rank: u32, seen: Option<&Location>) -> Option<Finding> {
        let from = self.newest().filter(|newest| newest.number == restored.number)?.number;
        let restored = Restored::new(restored);
        let (mut known, mut found) = (HashSet::new(), [None, None, None]);
        for step in &self.0 {
            let has_optimizer = restored.has_optimizer_of(step);
            for (index, slot) in step.layout.slots.iter().enumerate() {
                let order = match slot.role {
                    Role::Parameter if !has_passed_forward(slot, seen) => 0,
                    Role::Buffer => 1,
                    Role::State { .. } if has_optimizer => 2,
                    _ => continue,
                };
                if known.insert((&slot.role, &slot.name)) && found[order].is_none() {
                    found[order] = restored.difference(step, index);
                }
            }
        }
        let (location, lost) = found.into_iter().flatten().next()?;
        let location = Location { step: from.saturating_add(1), rank, phase: Some(Phase::Init), ..location };
        Some(Finding { location, cause: Cause::Restore { from, lost } })
    }
}

/// A script may change its weights between two steps. If the next forward pass agrees, so has the reference's.
fn has_passed_forward(parameter: &Slot, seen: Option<&Location>) -> bool {
    seen.is_some_and(|seen| seen.phase > Some(Phase::Loss) && seen.tensor.as_ref() != Some(&parameter.name))
}

impl<'a> Restored<'a> {
    pub fn new(step: &'a Step) -> Self {
        let slots = step.layout.slots.iter().map(|slot| (&slot.role, slot.name.as_str())).zip(0..).collect();
        Self { step, slots }
    }

    /// Only the optimizers of its first step were read. If those had no state at all, it is missing.
    fn has_optimizer_of(&self, reference: &Step) -> bool {
        let is_state = |slot: &&Slot| matches!(slot.role, Role::State { .. });
        !self.step.layout.slots.iter().any(|slot| is_state(&slot))
            || reference.layout.slots.iter().filter(is_state).any(|slot| self.find(slot).is_some())
    }

    fn find(&self, slot: &Slot) -> Option<usize> {
        self.slots.get(&(&slot.role, slot.name.as_str())).copied()
    }

    /// Its tensors, added up as this role of the reference's step has added up its own.
    pub fn total(&self, reference: &Step, role: usize) -> Option<Fingerprint> {
        let mut total = Fingerprint::default();
        for slot in reference.layout.roles[role].iter().map(|&slot| &reference.layout.slots[slot]) {
            total.absorb(&slot.name, self.step.own_fingerprint(self.find(slot)?)?);
        }
        Some(total)
    }

    fn difference(&self, reference: &Step, index: usize) -> Option<(Location, Lost)> {
        let slot = &reference.layout.slots[index];
        let at = |detail| Location::of_slot(0, 0, slot, detail);
        let is_state = matches!(slot.role, Role::State { .. });
        let Some(own) = self.find(slot) else {
            return is_state.then(|| (at(Detail::OnlyIn(Side::Reference)), Lost::Optimizer));
        };
        let lost = if is_state { Lost::OptimizerState } else { Lost::Weights };
        let forms = [(reference, index), (self.step, own)]
            .map(|(step, slot)| (step.layout.slots[slot].dtype, step.shapes[slot].clone()));
        if forms[0] != forms[1] {
            return Some((at(Detail::Form(forms)), lost));
        } else if reference.tags[index] == self.step.tags[own] {
            return None;
        }
        let is_zeroed = self.step.norm(own) == Some(0.0);
        let measured =
            if is_zeroed { Some((1.0, Scope::Tensor)) } else { self.distance(reference, index, own) };
        let (relative_l2, measured_over) = measured.filter(|(relative, _)| relative.is_finite()).unzip();
        let size = if is_zeroed { Size::Zeroed } else { relative_l2.map_or(Size::Unknown, Size::Relative) };
        let change = ValueChange { role: slot.role.clone(), is_float: slot.dtype.epsilon().is_some(), size };
        Some((Location { relative_l2, measured_over, ..at(Detail::Values(change)) }, lost))
    }

    fn distance(&self, reference: &Step, index: usize, own: usize) -> Option<(f64, Scope)> {
        let role = reference.layout.role_of[index];
        let (old, new, scope) = match reference.own_fingerprint(index) {
            Some(old) => (*old, *self.step.own_fingerprint(own)?, Scope::Tensor),
            None => (reference.roles[role].fingerprint, self.total(reference, role)?, Scope::Role),
        };
        Some((Distance::between(&old.values, &new.values).relative(), scope))
    }
}
