//! The parameters as they were before a step.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use crate::fingerprint::{BUCKETS, Fingerprint};
use crate::log::{Role, Step};

/// Optimizers that take turns each have a latest step.
const RECENT_STEPS: usize = 4;

/// Both sides of the latest step of each optimizer, the newest first.
#[derive(Default)]
pub struct Previous(VecDeque<[Arc<Step>; 2]>);

/// One side's parameters before the step.
pub struct Before<'a> {
    pub step: &'a Step,
    slots: HashMap<&'a str, usize>,
}

impl Previous {
    pub fn remember(&mut self, [reference, run]: [&Step; 2], are_identical: bool) {
        let Some(own) = first_parameter(reference) else { return };
        self.0.retain(|[old, _]| {
            old.number < reference.number && (old.number == 0 || first_parameter(old) != Some(own))
        });
        let reference = Arc::new(reference.clone());
        let run = if are_identical { reference.clone() } else { Arc::new(run.clone()) };
        self.0.push_front([reference, run]);
        self.0.truncate(RECENT_STEPS);
    }

    pub fn before(&self, reference: &Step) -> Option<[Before<'_>; 2]> {
        let own = first_parameter(reference);
        let is_theirs = |[old, _]: &&[Arc<Step>; 2]| {
            old.number < reference.number && (old.number == 0 || first_parameter(old) == own)
        };
        Some(self.0.iter().find(is_theirs)?.each_ref().map(|step| Before::new(step)))
    }
}

impl<'a> Before<'a> {
    fn new(step: &'a Step) -> Self {
        let slots = step.layout.slots.iter().zip(0..).filter(|(slot, _)| slot.role == Role::Parameter);
        Self { step, slots: slots.map(|(slot, index)| (slot.name.as_str(), index)).collect() }
    }

    pub fn slots_of([old, new]: &[Self; 2], name: &str) -> Option<[usize; 2]> {
        Some([*old.slots.get(name)?, *new.slots.get(name)?])
    }

    /// The sketch of what has been added to the parameters in this `role` of the step after.
    pub fn update(&self, after: &Step, role: usize) -> Option<[f64; BUCKETS]> {
        let names = after.layout.roles[role].iter().map(|&slot| after.layout.slots[slot].name.as_str());
        let slots: Vec<_> = names.map(|name| self.slots.get(name).copied()).collect::<Option<_>>()?;
        let mut total = self.step.roles[self.step.find_role(&Role::Parameter)?].fingerprint;
        if slots.len() != self.slots.len() {
            total = Fingerprint::default();
            for slot in slots {
                total.absorb(&self.step.layout.slots[slot].name, self.step.own_fingerprint(slot)?);
            }
        }
        let [then, now] = [total.values, after.roles[role].fingerprint.values];
        let change = |bucket: usize| {
            now.ordinary.sketch[bucket] - then.ordinary.sketch[bucket] + now.large.sketch[bucket]
                - then.large.sketch[bucket]
        };
        Some(std::array::from_fn(change))
    }
}

fn first_parameter(step: &Step) -> Option<&str> {
    Some(&step.layout.slots[step.layout.roles[step.find_role(&Role::Parameter)?][0]].name)
}
