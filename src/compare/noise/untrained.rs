//! Judges what the script writes by itself: frozen weights, models that no gradient reaches, and the final state.
//!
//! Such a tensor stands still, or is made from the trained weights and so is no further off than they are.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::distances::Distances;
use super::{COARSE, Suspicion};
use crate::compare::differences::{Changed, Difference};
use crate::compare::limits;
use crate::log::{Layout, Phase, Role, Slot, Step};

/// How many times the drift of what it is made from a role may differ by.
const GAIN: f64 = 4.0;

#[derive(Default)]
pub struct Untrained {
    /// Each side's tags in the step before.
    previous: Option<[(Arc<Layout>, Vec<u32>); 2]>,
    /// The largest distance between the trained weights so far.
    drift_of_weights: f64,
    /// The steps so far that have differed. An average may gain an error of a last place in each.
    steps: u64,
}

/// What has become of one side's tensors since the step before.
struct Motion<'a> {
    /// By slot. It is `None` for a tensor that the step before lacks.
    has_moved: Vec<Option<bool>>,
    moving_roles: HashSet<&'a Role>,
}

impl<'a> Motion<'a> {
    fn of(step: &'a Step, (layout, tags): &(Arc<Layout>, Vec<u32>)) -> Self {
        let is_held =
            |slot: &Slot| matches!(slot.role, Role::Parameter | Role::Buffer) || slot.role.is_untrained();
        let held = layout.slots.iter().zip(tags).filter(|(slot, _)| is_held(slot));
        let before: HashMap<_, _> = held.map(|(slot, tag)| (slot.name.as_str(), tag)).collect();
        let slots = step.layout.slots.iter();
        let has_moved: Vec<_> = slots
            .clone()
            .zip(&step.tags)
            .map(|(slot, tag)| Some(*before.get(slot.name.as_str())? != tag))
            .collect();
        let moving = slots.zip(&has_moved).filter(|(_, has_moved)| **has_moved == Some(true));
        Self { moving_roles: moving.map(|(slot, _)| &slot.role).collect(), has_moved }
    }
}

impl Untrained {
    pub fn remember(&mut self, steps: [&Step; 2]) {
        self.previous = Some(steps.map(|step| (step.layout.clone(), step.tags.clone())));
    }

    pub fn weigh(
        &mut self,
        steps: [&Step; 2],
        differences: &[Difference],
        distances: &Distances,
        suspicions: &mut [Suspicion],
    ) {
        self.drift_of_weights = self.drift_of_weights.max(distances.of(&Role::Parameter).recent());
        self.steps += 1;
        let mut motions = None;
        for (difference, suspicion) in differences.iter().zip(suspicions) {
            let Difference::Bits(changed) = difference else { continue };
            if !matches!(changed.slot.phase, Phase::State | Phase::Final) {
                continue;
            }
            let Some([old, new]) = &self.previous else { return };
            let motions =
                motions.get_or_insert_with(|| [Motion::of(steps[0], old), Motion::of(steps[1], new)]);
            let is_buffer = matches!(changed.slot.role, Role::Buffer | Role::Companion { buffers: true, .. });
            weigh_one(
                changed,
                motions,
                self.steps,
                if is_buffer { distances.largest } else { self.drift_of_weights },
                suspicion,
            );
        }
    }
}

fn weigh_one(changed: &Changed, motions: &[Motion; 2], steps: u64, drift: f64, suspicion: &mut Suspicion) {
    let has_moved = [0, 1].map(|side| motions[side].has_moved[changed.indices[side]]);
    if has_moved == [Some(false); 2] {
        return;
    }
    let epsilon = changed.slot.dtype.epsilon();
    let floor = epsilon.map_or(0.0, |epsilon| {
        if epsilon > COARSE {
            4.0 * epsilon
        } else {
            limits::at_onset(epsilon) * ((steps + 4) as f64 / 128.0).min(8.0)
        }
    });
    let limit = floor.max(GAIN * drift);
    let in_norm = changed.norms.map_or(0.0, |[old, new]| (new - old).abs());
    if let Some(still) = has_moved.iter().position(|&has_moved| has_moved == Some(false)) {
        // In 16 bits a slow average may round to where it was, but not with all its tensors at once.
        let is_role_still = !motions[still].moving_roles.contains(&changed.slot.role);
        if is_role_still || changed.norms.is_some_and(|[old, _]| in_norm > limit * old) {
            return suspicion.raise(f64::INFINITY, None, None);
        }
    }
    let Some(role) = changed.role.filter(|_| epsilon.is_some()) else { return };
    suspicion.of_role =
        if role.finiteness_differs() { f64::INFINITY } else { role.distance.relative() / limit };
    let own = changed.own.map_or(in_norm, |own| own.distance.absolute);
    suspicion.raise(own / (limit * role.distance.reference_norm), None, None);
}
