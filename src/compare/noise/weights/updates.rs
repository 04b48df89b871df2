//! Holds the distance between the two sides' updates to its own past. Sketches are linear, so those of two steps
//! give the sketch of the update.

use super::previous::Before;
use crate::compare::limits;
use crate::compare::noise::distances::{Course, STEADY_JUMP};
use crate::compare::noise::{COARSE, Change, Scene};
use crate::log::{Role, Step};

/// An adaptive optimizer's first steps are far noisier than the later ones, so their memory fades quickly.
const FADE: f64 = 0.8;
/// Some optimizers compute in 16 bits whatever their parameters' dtype, which turns an update by about this much.
const LEAST_LIMIT: f64 = 0.02;
/// Muon does, and also blows up the directions in which a gradient is smallest.
const LEAST_LIMIT_OF_MUON: f64 = 0.2;

#[derive(Default)]
pub struct Updates {
    /// The fading peak of the distance, over the size of the reference's update.
    recent: f64,
}

#[derive(Clone, Copy)]
pub struct Update {
    /// The root mean square of the reference's update.
    pub size: f64,
    /// The same of the two updates' difference.
    pub difference: f64,
    /// That difference as a share of its limit.
    pub share: f64,
}

impl Updates {
    /// `None` if the two sides' sketches do not cover the same parameters in both steps.
    pub fn weigh(
        &mut self,
        scene: &Scene,
        before: &[Before; 2],
        changes: &[&Change],
        gradients: Course,
    ) -> Option<Update> {
        let (reference, role) = (scene.steps[0], changes[0].role);
        let is_ignored =
            scene.alignment.ignored.iter().any(|&(slot, _)| reference.layout.role_of[slot] == role);
        let run_role = scene.alignment.role_pairs[role].filter(|_| !is_ignored)?;
        let [old, new] = [before[0].update(reference, role)?, before[1].update(scene.steps[1], run_role)?];
        let size = old.into_iter().fold(0.0, libm::hypot);
        let difference = old.into_iter().zip(new).map(|(old, new)| new - old).fold(0.0, libm::hypot);
        let (norm, count) =
            (reference.roles[role].fingerprint.norm(), reference.role_value_count(role).max(1) as f64);

        let last_places =
            match changes.iter().filter_map(|change| change.changed.slot.dtype.epsilon()).fold(0.0, f64::max)
            {
                // An element rounds the other way with a chance of its update over its last place.
                epsilon @ COARSE.. => (size * epsilon * norm).sqrt() / 2.0,
                epsilon => limits::at_onset(epsilon) * (size + norm / 20.0),
            };
        // An adaptive optimizer takes a full step in the direction of however small a gradient. Those near zero,
        // a share about as large as the gradients' distance, may go the other way.
        let epsilon = changes[0].epsilon;
        let noisy = if gradients.is_settled(epsilon) { 0.0 } else { noisy_share(reference, epsilon) };
        let is_muon = reference.layout.settings.iter().any(|name| name.contains("ns_steps"));
        let least = if is_muon { LEAST_LIMIT_OF_MUON } else { LEAST_LIMIT };
        let reversed =
            (4.0 * gradients.rise(0.0).sqrt()).max(6.0 / count.sqrt()).max(least) + 3.0 * noisy.sqrt();
        let agitation = if gradients.latest > gradients.before {
            (gradients.latest / gradients.before).min(4.0)
        } else {
            1.0
        };
        let steady = STEADY_JUMP * (agitation * self.recent).max(2.0 * gradients.recent());
        let limit = steady.max(if gradients.latest > 0.0 { reversed } else { 0.0 }) * size + last_places;
        if size > 0.0 && difference.is_finite() {
            self.recent = (FADE * self.recent).max(difference.min(limit / 2.0) / size);
        }
        Some(Update {
            size: size / count.sqrt(),
            difference: difference / count.sqrt(),
            share: difference / limit,
        })
    }
}

/// The share of the parameters whose gradient is nothing but noise, as that of a bias before a norm is.
fn noisy_share(reference: &Step, epsilon: f64) -> f64 {
    let Some(role) = reference.find_role(&Role::ReceivedGradient) else { return 0.0 };
    let count = reference.role_value_count(role).max(1) as f64;
    let noise = epsilon.max(1e-4) * reference.roles[role].fingerprint.norm() / count.sqrt();
    let sizes = reference.layout.roles[role]
        .iter()
        .filter_map(|&slot| Some((f64::from(reference.norm(slot)?), reference.value_count(slot) as f64)));
    sizes.filter(|&(norm, size)| norm > 0.0 && norm < noise * size.sqrt()).map(|(_, size)| size).sum::<f64>()
        / count
}
