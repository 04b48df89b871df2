//! Finds a weight that moves otherwise on one side, by how its norm grows from step to step.
//!
//! A weight is far larger than its updates, so its distance would show that only after many steps.

use std::collections::HashMap;

use super::sizes::MANY_VALUES;
use super::{JUMP, NOT_NEGLIGIBLE, STEPS_TO_SPREAD};
use crate::compare::evidence::Pair;
use crate::log::Role;
use crate::verdict::{Cause, Side};

/// A weight grows more slowly as training goes on, so each step forgets some of its earlier growth.
const FADING: f64 = 0.9;

#[derive(Default)]
pub struct Weights(HashMap<String, Weight>);

#[derive(Clone, Copy, Default)]
struct Weight {
    /// The step in which it was last seen, with each side's tag and norm.
    step: u64,
    tags: [Option<u32>; 2],
    norms: [f64; 2],
    /// In how many steps its bits have differed.
    differing: u64,
    /// The most by which its norm has lately grown in a step, and by which the sides' growths have ever differed.
    growth: f64,
    gap: f64,
}

impl Weights {
    /// Takes each pair once a step. `may_jump` is false where a flip could change an update at once.
    pub fn fault(&mut self, pair: &Pair, step: u64, may_jump: bool) -> Option<Cause> {
        let slot = pair.slot();
        let is_weight = matches!(slot.role, Role::Parameter | Role::Frozen);
        let (norms, epsilon) = (pair.norms().filter(|_| is_weight)?, slot.dtype.epsilon()?);
        let tags = pair.sides.each_ref().map(|side| side.tag);
        let known = match self.0.get_mut(&slot.name) {
            Some(known) => known,
            None => self.0.entry(slot.name.clone()).or_insert(Weight { step: u64::MAX, ..Weight::default() }),
        };
        let before = std::mem::replace(known, Weight { step, tags, norms, ..*known });
        (step.checked_sub(1) == Some(before.step)).then_some(())?;
        let growths = [0, 1].map(|side| norms[side] - before.norms[side]);
        let gap = (growths[1] - growths[0]).abs();
        known.differing += u64::from(tags[0].is_none() || tags[0] != tags[1]);
        (known.growth, known.gap) = ((FADING * before.growth).max(growths[0].abs()), before.gap.max(gap));

        let last_places =
            (16.0 * epsilon / pair.value_count().max(1) as f64).max(4.0 * f64::from(f32::EPSILON));
        let is_still =
            |side: Side| tags[side as usize].is_some() && tags[side as usize] == before.tags[side as usize];
        let is_real = gap > last_places * norms[0];
        if let Some(side) = Side::BOTH.into_iter().find(|&side| is_still(side) && !is_still(side.other())) {
            // Nothing computes a frozen weight, so nothing may round it.
            return (is_real || slot.role == Role::Frozen).then_some(Cause::Standstill(side));
        }
        let has_history = before.differing >= STEPS_TO_SPREAD && pair.value_count() >= MANY_VALUES.pow(2);
        let has_jumped = may_jump && has_history && is_real && gap > JUMP * before.gap;
        let lags = |&side: &Side| {
            growths[side as usize].abs() < NOT_NEGLIGIBLE * growths[side.other() as usize].abs()
        };
        (has_jumped && gap > NOT_NEGLIGIBLE * known.growth)
            .then(|| Side::BOTH.into_iter().find(lags).map_or(Cause::OtherUpdate, Cause::Standstill))
    }
}
