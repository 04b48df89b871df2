//! Judges two runs in float64, by one fixed limit. `docs/widen.md` gives the reasons.

mod outputs;

use super::align::Alignment;
use super::cause::{self, Reason};
use super::differences::{Changed, Difference};
use super::{Agreement, locate};
use crate::fingerprint::{Band, Values};
use crate::log::{Phase, Role, Slot, Step};
use crate::verdict::{Cause, Detail, Finding, Gap, Names, Size};
pub use outputs::{first_of_other_norm, is_inner};

/// Healthy changes differ by about 1e-14, and the smallest faults that matter by 1e-6.
pub const LIMIT: f64 = 1e-9;
/// Chaos multiplies a distance by less than this in one step.
const JUMP: f64 = 1e3;

#[derive(Default)]
pub struct Widened {
    steps_verified: u64,
    largest: f64,
    /// Why the later steps get no verdict.
    unverified: Option<Gap>,
    reshaped: Names,
}

/// A difference, with the relative size of it. What must be exact is infinitely far.
type Sized<'a> = (&'a Difference<'a>, f64);

impl Widened {
    /// Returns the fault, if the step has one.
    pub fn judge(
        &mut self,
        rank: u32,
        alignment: &Alignment,
        steps: [&Step; 2],
        differences: &[Difference],
    ) -> Option<Finding> {
        if self.unverified.is_some() {
            return None;
        }
        let number = steps[0].number;
        let sized: Vec<_> =
            differences.iter().filter_map(|own| Some((own, self.size(own, steps)?))).collect();
        // A split may scale its gradients after accumulating them, so what the optimizer got decides.
        let decides = |(difference, _): &&Sized| {
            alignment.splits.is_none() || difference.slot().is_none_or(|slot| slot.role != Role::Gradient)
        };
        let worst = sized.iter().filter(decides).map(|(_, size)| *size).fold(0.0, f64::max);
        if worst <= LIMIT {
            self.unverified = not_a_number(steps[0]);
            self.largest = self.largest.max(worst);
            self.steps_verified += u64::from(number > 0 && !steps[0].is_final() && self.unverified.is_none());
            return None;
        }
        let &(first, size) = sized.iter().find(|(_, size)| *size > LIMIT)?;
        let mut location = locate::location(number, rank, first, false);
        if worst <= JUMP * self.largest {
            let (tensor, steps_verified) = (location.tensor.unwrap_or_default(), self.steps_verified);
            self.unverified = Some(Gap::Chaotic { step: number, tensor, steps_verified, is_allowed: false });
            return None;
        }
        if let (Detail::Values(change), true) = (&mut location.detail, size.is_finite()) {
            (change.size, location.relative_l2) = (Size::Relative(size), Some(size));
        }
        let mut beyond = sized.iter().filter(|(_, size)| *size > LIMIT);
        let has_effect = beyond.any(|(own, _)| !own.slot().is_some_and(|slot| is_inner(steps[0], slot)));
        let otherwise = if has_effect { Cause::OtherMathematics } else { Cause::WithoutEffect };
        let reason = Reason::TooLarge { after_drift: false };
        Some(Finding { location, cause: cause::of_divergence(first, reason, Some(otherwise)) })
    }

    /// `None` for a difference in how the runs are built, which says nothing of what they compute.
    fn size(&mut self, difference: &Difference, steps: [&Step; 2]) -> Option<f64> {
        match difference {
            Difference::Bits(changed) => Some(of_tensor(changed, steps)),
            Difference::Setting { name, .. } if name.ends_with("loss_scale") => None,
            Difference::Setting { old, new, .. } => {
                let [old, new] = [old, new].map(|text| text.and_then(|text| text.parse::<f64>().ok()));
                Some(old.zip(new).map_or(f64::INFINITY, |(old, new)| ratio((new - old).abs(), old.abs())))
            }
            Difference::Form { slot, .. } if is_inner(steps[0], slot) => {
                self.reshaped.add(&slot.name);
                None
            }
            Difference::Form { .. } | Difference::Missing(_) | Difference::Extra(_) => Some(f64::INFINITY),
        }
    }

    pub fn agreement(&self) -> Agreement {
        Agreement { steps_verified: self.steps_verified, largest: self.largest, limit: LIMIT }
    }

    /// Goes on after steps that the user has left out, whose rounding has grown all the same.
    pub fn after(earlier: Self) -> Self {
        let unverified = earlier.unverified.map(|gap| match gap {
            Gap::Chaotic { step, tensor, is_allowed, .. } => {
                Gap::Chaotic { step, tensor, steps_verified: 0, is_allowed }
            }
            other => other,
        });
        Self { largest: earlier.largest, unverified, ..Self::default() }
    }

    pub fn gaps(&self, allows_drift: bool) -> impl Iterator<Item = Gap> {
        let mut unverified = self.unverified.clone();
        if let Some(Gap::Chaotic { is_allowed, .. }) = &mut unverified {
            *is_allowed = allows_drift && self.steps_verified > 0;
        }
        unverified
            .into_iter()
            .chain((!self.reshaped.first.is_empty()).then(|| Gap::Reshaped(self.reshaped.clone())))
    }
}

fn of_tensor(changed: &Changed, steps: [&Step; 2]) -> f64 {
    let Some(own) = changed.own.filter(|_| changed.slot.dtype.epsilon().is_some()) else {
        return f64::INFINITY;
    };
    let (old, new) = (&own.reference, &own.run);
    if (old.nan, old.infinite) != (new.nan, new.infinite) {
        return f64::INFINITY;
    }
    // A loss scaler multiplies what backward computes, and divides by the same before the optimizer.
    let is_scaled =
        matches!(changed.slot.phase, Phase::Loss | Phase::Backward) && changed.slot.role != Role::Custom;
    let factor = if is_scaled { steps[0].loss_scale() / steps[1].loss_scale() } else { 1.0 };
    let as_whole = distance(&joined(old), &joined(new), factor);
    // A mask's huge values must not hide the others. The bands hold the same elements if the large ones agree.
    let has_same_bands = factor == 1.0 && distance(&old.large, &new.large, 1.0) <= LIMIT;
    if has_same_bands { as_whole.max(distance(&old.ordinary, &new.ordinary, 1.0)) } else { as_whole }
}

fn joined(values: &Values) -> Band {
    let sketch = std::array::from_fn(|bucket| values.ordinary.sketch[bucket] + values.large.sketch[bucket]);
    Band { norm: values.norm(), sketch }
}

/// The relative L2 distance of `new` times `factor` from `old`.
fn distance(old: &Band, new: &Band, factor: f64) -> f64 {
    let sketched =
        old.sketch.iter().zip(new.sketch).map(|(old, new)| factor * new - old).fold(0.0, libm::hypot);
    ratio(sketched, old.norm).max(ratio((factor * new.norm - old.norm).abs(), old.norm))
}

/// A sum that has overflowed must never read as close.
fn ratio(change: f64, size: f64) -> f64 {
    match change / size {
        _ if change == 0.0 => 0.0,
        ratio if ratio.is_nan() => f64::INFINITY,
        ratio => ratio,
    }
}

fn not_a_number(step: &Step) -> Option<Gap> {
    let is_result = |slot: &Slot| matches!(slot.role, Role::Loss | Role::ReceivedGradient | Role::Parameter);
    let spoilt = step.roles.iter().filter(|role| role.fingerprint.values.nan > 0);
    let slot = spoilt
        .map(|role| &step.layout.slots[role.peak])
        .find(|slot| is_result(slot) || is_last_output(step, slot))?;
    Some(Gap::BothNotANumber { step: step.number, tensor: slot.name.clone() })
}

fn is_last_output(step: &Step, slot: &Slot) -> bool {
    slot.role == Role::Activation && step.find_role(&Role::Loss).is_none()
}
