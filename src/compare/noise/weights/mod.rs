//! Judges the parameters by what each step adds to them, since their distance holds all the noise of the past.

mod growth;
mod previous;
mod standstill;
mod updates;

use std::collections::HashMap;

use super::distances::Distances;
use super::norms::Norms;
use super::{Change, Scene, Suspicion, key};
use crate::compare::limits;
use crate::log::{Phase, Role};
use crate::verdict::Cause;
use growth::{Feed, Growth, Stride};
use previous::Previous;
use standstill::Standstill;
use updates::{Update, Updates};

/// What chance can do in one step, it does not do in so many in a row.
const STEPS_OF_PROOF: u32 = 3;
/// A weight that leaps by so many times its noise is at fault, if the updates are half way to their limit too.
const LEAP: f64 = 12.0;
/// A weight whose gradient has this much noise may go anywhere.
const MERE_NOISE: f64 = 0.5;

#[derive(Default)]
pub struct Weights {
    pub previous: Previous,
    updates: Updates,
    distance_at_check: Option<f64>,
    tracks: HashMap<u64, (Standstill, Growth)>,
}

impl Weights {
    pub fn weigh(
        &mut self,
        scene: &Scene,
        distances: &Distances,
        norms: &Norms,
        suspicions: &mut [Suspicion],
    ) {
        let is_weight = |change: &&Change| {
            (change.changed.slot.phase, &change.changed.slot.role) == (Phase::Optimizer, &Role::Parameter)
        };
        let mut changes: Vec<_> = scene.changes.iter().filter(is_weight).collect();
        let Some(&first) = changes.first() else { return };
        let gradients = distances.of(&Role::ReceivedGradient);
        if first.changed.own.is_some() {
            let is_telling = gradients.recent() == 0.0 || gradients.recent() >= first.epsilon / 8.0;
            self.distance_at_check = is_telling.then_some(gradients.recent());
        }

        let before = self.previous.before(scene.steps[0]);
        let update =
            before.as_ref().and_then(|before| self.updates.weigh(scene, before, &changes, gradients));
        let share = update.map(|update| update.share).unwrap_or_else(|| {
            let limit = limits::rounding_limit(first.epsilon, distances.of(&Role::Parameter).before)
                + gradients.recent().sqrt();
            first.changed.role.map_or(0.0, |role| role.distance.relative() / limit)
        });
        for change in &changes {
            suspicions[change.index].of_role = suspicions[change.index].of_role.max(share);
        }

        let Some(before) = before else { return };
        changes.retain(|change| norms.gradient_noise(&change.changed.slot.name) < MERE_NOISE);
        let mut leaps = Vec::new();
        for change in changes {
            let (name, suspicion) = (&change.changed.slot.name, &mut suspicions[change.index]);
            let (standstill, growth) = self.tracks.entry(key(name)).or_default();
            standstill.weigh(scene, change, &before, suspicion);
            if let Some((update, stride)) =
                update.filter(|update| update.size > 0.0).zip(Stride::of(change, &before))
            {
                leaps.push((change.index, stride.excess.abs(), growth.usual(&stride, update)));
                let feed = Feed {
                    update,
                    distance: gradients.recent(),
                    distance_at_check: self.distance_at_check,
                    own_noise: norms.gradient_noise(name),
                };
                growth.weigh(scene, change, &stride, feed, suspicion);
            }
        }
        if let Some(update) = update {
            weigh_leaps(&leaps, update, suspicions);
        }
    }
}

/// Each leap has the index of its difference, its size, and the size that is usual for its weight.
fn weigh_leaps(leaps: &[(usize, f64, f64)], update: Update, suspicions: &mut [Suspicion]) {
    let mut sizes: Vec<_> = leaps.iter().map(|&(_, size, _)| size).collect();
    sizes.sort_by(f64::total_cmp);
    let of_neighbours =
        sizes.get(sizes.len().saturating_sub(1) / 2).filter(|_| sizes.len() > 1).copied().unwrap_or(0.0);
    for &(index, size, usual) in leaps {
        let suspicion = &mut suspicions[index];
        suspicion.leap = size / usual.max(1.5 * of_neighbours);
        // One element that goes the other way moves a norm by less than this.
        if size > 4.0 * update.size {
            suspicion.raise((2.0 * update.share).min(suspicion.leap / LEAP), Some(Cause::OtherUpdate), None);
        }
    }
}
