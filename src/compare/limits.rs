//! How large a difference rounding can explain. `docs/verdicts.md` gives the measurements.

use super::Tolerance;
use super::differences::{Changed, Measure};
use crate::fingerprint::{Distance, Values};
use crate::log::{Phase, Role, Step};

/// How many times the largest drift so far a role may differ by in the next step.
const JUMP: f64 = 30.0;
/// How much further than its role a single tensor may be.
const TENSOR_SLACK: f64 = 4.0;
/// Where activations differ by `d`, a ReLU or a router flips and changes its layer by more than `e`
/// with a chance of about `d / e²`. So `FLIPPED_CHOICE · √d` is passed about once in a thousand steps.
const FLIPPED_CHOICE: f64 = 30.0;
/// A tensor is measured against at least this share of what is typical in its role, so that one
/// that is mathematically zero does not decide by its relative error.
const FLOOR: f64 = 0.1;
/// Fewer values than this can all be near zero by chance, so the floor is that of this many.
const FEW_VALUES: u64 = 256;
/// Gradients this far below what is typical are rounding noise themselves.
const NOISE: f64 = 1e-4;

/// A loss and its gradients shrink by cancellation as training converges, while their errors do
/// not. So they are measured against their recent peak, which fades by this factor each step.
const FADE: f64 = 0.9;
const SHRINKING: [Role; 4] = [Role::Loss, Role::ActivationGradient, Role::Gradient, Role::ReceivedGradient];

/// The relative L2 distance up to which a first difference is rounding.
pub fn at_onset(epsilon: f64) -> f64 {
    match epsilon {
        // The sums in a sketch have more error than one float64 ε.
        ..1e-10 => 1e-10,
        ..1e-5 => 256.0 * epsilon,
        _ => (32.0 * epsilon).min(0.25),
    }
}

/// The relative L2 distance up to which a difference is rounding, after this much drift.
pub fn rounding_limit(epsilon: f64, drift: f64) -> f64 {
    at_onset(epsilon).max(JUMP * drift)
}

/// The relative distance of a role whose bits differ. Its sketch may not, but that is no reason to allow nothing.
pub fn of_changed_bits(role: &Measure, epsilon: f64) -> f64 {
    // About the last bit of one of the sketch's sums.
    role.distance.relative().max(epsilon.min(f32::EPSILON.into()) / 8.0)
}

/// Whether a change is beyond the user's own limits.
pub fn exceeds_tolerance(changed: &Changed, tolerance: Tolerance) -> bool {
    changed.measure().is_some_and(|measure| {
        let typical = changed.role.as_ref().map_or(0.0, Measure::typical_magnitude);
        let norm = measure.distance.reference_norm.max(FLOOR * typical * (measure.value_count as f64).sqrt());
        measure.finiteness_differs()
            || !tolerance.allows(measure.distance.absolute, norm, measure.value_count)
    })
}

/// What is known of a step before its differences are judged one by one.
#[derive(Clone, Copy)]
pub struct Circumstances {
    /// The ε of the lowest compute dtype.
    pub epsilon: f64,
    /// How far apart this step's gradients are.
    pub gradient_distance: f64,
    /// How far apart its activations are, in a model that makes discrete choices, as a ReLU does.
    pub forward_distance: Option<f64>,
}

/// Follows the drift of two runs that differ by rounding.
#[derive(Default)]
pub struct Limits {
    /// The largest relative distance of any role that was accepted so far.
    pub drift: f64,
    /// The same for activations alone.
    forward_drift: f64,
    /// The reference's parameters before this step.
    parameters: Option<Values>,
    /// How far apart they were accepted to be. Noise stays in them after the updates have died down.
    parameter_distance: f64,
    /// The share of the parameters whose gradient is nothing but noise.
    noisy_share: f64,
    /// The fading peak norm of each of [`SHRINKING`].
    peaks: [f64; 4],
}

impl Limits {
    /// Takes over the drift of earlier steps.
    pub fn inherit(&mut self, earlier: &Self) {
        *self = Self { parameters: self.parameters, ..*earlier };
    }

    /// Whether even unrelated tensors would now pass for rounding.
    pub fn is_blind(&self, has_discrete_choices: bool) -> bool {
        JUMP * self.drift >= 1.0
            || (has_discrete_choices && FLIPPED_CHOICE * self.forward_drift.sqrt() >= 1.0)
    }

    pub fn exceeded_by(&self, changed: &Changed, circumstances: Circumstances) -> bool {
        let Circumstances { epsilon, gradient_distance, forward_distance } = circumstances;
        let flipped_choice = forward_distance.map_or(0.0, |this_step| {
            let upstream = if changed.slot.phase >= Phase::Backward { this_step } else { 0.0 };
            // Past that the comparison is blind, but a gross fault must still show.
            (FLIPPED_CHOICE * upstream.max(self.forward_drift).sqrt()).min(2.0)
        });
        let later = (JUMP * self.drift).max(flipped_choice);
        let slack = match (&changed.slot.role, changed.slot.phase, &changed.role) {
            (Role::Parameter, Phase::Optimizer, Some(role)) => self.update_slack(role, gradient_distance),
            _ => 0.0,
        };
        let exceeds = |measure: &Measure, floor: f64, limit: f64| {
            measure.finiteness_differs()
                || (measure.distance.absolute > slack && measure.distance.relative_to_at_least(floor) > limit)
        };
        let role_limit = (at_onset(epsilon) / 2.0).max(later);
        let role_exceeds =
            changed.role.as_ref().is_some_and(|role| exceeds(role, self.peak(changed), role_limit));
        let Some(own) = &changed.own else { return role_exceeds };

        let typical =
            changed.role.as_ref().filter(|_| changed.slot.phase != Phase::Init).map_or(0.0, |role| {
                role.typical_magnitude().max(self.peak(changed) / (role.value_count.max(1) as f64).sqrt())
            });
        let least_count = changed.role.map_or(0, |role| role.value_count.min(FEW_VALUES));
        let floor = FLOOR * typical * (own.value_count.max(least_count) as f64).sqrt();
        let limit = if role_exceeds { role_limit } else { at_onset(epsilon).max(TENSOR_SLACK * later) };
        exceeds(own, floor, limit)
    }

    fn peak(&self, changed: &Changed) -> f64 {
        SHRINKING.iter().position(|role| *role == changed.slot.role).map_or(0.0, |index| self.peaks[index])
    }

    /// An adaptive optimizer takes a full step in the direction of however small a gradient. Those
    /// near zero, a share about as large as the gradients' distance, may go the other way.
    fn update_slack(&self, parameters: &Measure, gradient_distance: f64) -> f64 {
        let Some(before) = self.parameters.as_ref().filter(|_| gradient_distance > 0.0) else { return 0.0 };
        let update = Distance::between(before, &parameters.reference).absolute;
        2.0 * self.parameter_distance
            + update * (0.01 + 4.0 * gradient_distance.sqrt() + 3.0 * self.noisy_share.sqrt())
    }

    /// Takes a difference that was judged to be rounding into the drift.
    pub fn accept(&mut self, changed: &Changed) {
        let Some(role) = changed.role.filter(|role| role.distance.relative().is_finite()) else { return };
        self.drift = self.drift.max(role.distance.relative_to_at_least(self.peak(changed)));
        if changed.slot.role == Role::Activation {
            self.forward_drift = self.forward_drift.max(role.distance.relative());
        }
        if changed.slot.role == Role::Parameter {
            self.parameter_distance = role.distance.absolute;
        }
    }

    /// Must see each step of the reference before it is judged.
    pub fn before_step(&mut self, reference: &Step) {
        let Some((detail, role)) =
            reference.detail.as_ref().zip(reference.find_role(&Role::ReceivedGradient))
        else {
            return;
        };
        let count = reference.role_value_count(role).max(1) as f64;
        let noise = NOISE * reference.roles[role].fingerprint.norm() / count.sqrt();
        let noisy = reference.layout.roles[role]
            .iter()
            .map(|&slot| (detail[slot].norm(), reference.value_count(slot) as f64));
        let noisy = noisy.filter(|&(norm, size)| norm > 0.0 && norm < noise * size.sqrt());
        self.noisy_share = noisy.map(|(_, size)| size).sum::<f64>() / count;
    }

    /// Must see each step of the reference after it is judged, or skipped.
    pub fn after_step(&mut self, reference: &Step) {
        for (role, peak) in SHRINKING.iter().zip(&mut self.peaks) {
            let norm = reference
                .find_role(role)
                .map_or(0.0, |role| reference.roles[role].fingerprint.values.ordinary.norm);
            *peak = (FADE * *peak).max(norm);
        }
        self.parameters =
            reference.find_role(&Role::Parameter).map(|role| reference.roles[role].fingerprint.values);
    }
}
