//! Finds a weight that moves on one side only. Rounding never holds back more than its last places.

use super::STEPS_OF_PROOF;
use super::previous::Before;
use crate::compare::noise::{COARSE, Change, FLOAT32, Scene, Suspicion};
use crate::verdict::{Cause, Side};

/// An unproved standstill is no fault, but can name one.
const UNPROVED: f64 = 0.9;

/// The first step and the number of steps in which one weight has moved on one side only.
#[derive(Default)]
pub struct Standstill(Option<(u64, u32)>);

impl Standstill {
    pub fn weigh(&mut self, scene: &Scene, change: &Change, before: &[Before; 2], suspicion: &mut Suspicion) {
        let changed = change.changed;
        let Some(slots) = Before::slots_of(before, &changed.slot.name) else { return };
        let has_moved = |side: usize| {
            before[side].step.tags[slots[side]] != scene.steps[side].tags[changed.indices[side]]
        };
        // Without norms, nothing shows whether a flipped decision has left one side with no gradient.
        if has_moved(0) == has_moved(1) || (changed.norms.is_none() && scene.setup.has_discrete_choices) {
            return self.0 = None;
        }
        let moving = usize::from(has_moved(1));
        let (since, steps) = self.0.get_or_insert((scene.steps[0].number, 0));
        *steps += 1;
        let epsilon = changed.slot.dtype.epsilon().unwrap_or(0.0);
        let last_places = (16.0 * epsilon / change.count).max(4.0 * FLOAT32);
        let norms = changed.norms.zip(before[moving].step.norm(slots[moving]));
        let has_moved_far = norms
            .is_some_and(|(now, then)| (now[moving] - f64::from(then)).abs() > last_places * now[moving]);
        let share = if has_moved_far || (epsilon < COARSE && *steps >= STEPS_OF_PROOF) {
            f64::INFINITY
        } else {
            UNPROVED
        };
        suspicion.raise(
            share,
            Some(Cause::Standstill(Side::BOTH[1 - moving])),
            Some(*since).filter(|_| *steps > 1),
        );
    }
}
