//! Names the likely cause of a difference, or says that it is unknown.

use super::differences::{Changed, Difference, Measure};
use super::element::Element;
use super::locate::has_outlier;
use super::setup::{Setup, is_inert};
use crate::log::{Phase, Role, Slot};
use crate::verdict::Cause;

/// Why a difference is not rounding.
#[derive(Clone, Copy)]
pub enum Reason {
    /// It had to be exact, whatever its size.
    Discrete,
    /// One element changed, by much or for no reason.
    LoneElement,
    TooLarge {
        after_drift: bool,
    },
    BeyondTolerance {
        after_drift: bool,
    },
    /// It is small, but the same program ran in the same environment.
    Unexplained,
    /// It is small, but comes after so many bit-identical steps.
    Late(u64),
}

/// `shape` is what the noise has made of it, if anything.
pub fn of_divergence(difference: &Difference, reason: Reason, shape: Option<Cause>) -> Cause {
    match difference {
        Difference::Setting { .. } => Cause::OtherHyperparameter,
        Difference::Missing(slot) | Difference::Extra(slot) => of_absence(slot),
        Difference::Form { slot, .. } if slot.phase == Phase::Final => Cause::AfterLastStep,
        Difference::Form { slot, .. } => of_phase(slot.phase).unwrap_or(Cause::OtherForm),
        Difference::Bits(changed) => of_values(changed, reason, shape),
    }
}

pub fn of_rounding(difference: Option<&Difference>, setup: &Setup, splits: Option<[u32; 2]>) -> Cause {
    if let Some(Difference::Bits(changed)) = difference
        && Element::of(changed).is_some_and(|element| element.is_telling)
    {
        return Cause::OneSmallElement;
    }
    let changes =
        setup.differences.iter().filter(|difference| difference.section != "config" && !is_inert(difference));
    Cause::Rounding { splits, changes: changes.cloned().collect() }
}

fn of_phase(phase: Phase) -> Option<Cause> {
    match phase {
        Phase::Init => Some(Cause::OtherStart),
        Phase::Data => Some(Cause::OtherData),
        Phase::Rng => Some(Cause::OtherGeneratorState),
        _ => None,
    }
}

fn of_absence(slot: &Slot) -> Cause {
    match slot.role {
        _ if slot.phase == Phase::Final => Cause::AfterLastStep,
        Role::Parameter | Role::Buffer if slot.phase == Phase::Init => Cause::OtherStructure,
        Role::Gradient | Role::ReceivedGradient => Cause::NoGradient,
        _ => Cause::OtherState,
    }
}

fn of_values(changed: &Changed, reason: Reason, shape: Option<Cause>) -> Cause {
    let one_bit_flipped = Element::of(changed).is_some_and(|element| element.bit.is_some());
    if matches!(reason, Reason::LoneElement) && (one_bit_flipped || changed.slot.phase != Phase::Init) {
        return Cause::OneElement;
    }
    if let Some(cause) = of_phase(changed.slot.phase) {
        return cause;
    }
    let is_batch_statistic = ["running_mean", "running_var", "num_batches_tracked"]
        .iter()
        .any(|name| changed.slot.name.ends_with(name));
    match (changed.measure(), reason) {
        (Some(measure), _) if measure.finiteness_differs() => Cause::NonFiniteOnOneSide,
        (Some(measure), _) if is_one_spike(measure) => Cause::OneSpike,
        _ if changed.slot.phase == Phase::Final => Cause::AfterLastStep,
        _ if changed.slot.role == Role::Frozen => Cause::OtherFrozenWeight,
        _ if changed.slot.phase == Phase::State => Cause::OtherCompanion,
        _ if is_batch_statistic => Cause::RunningStatistics,
        (_, Reason::BeyondTolerance { .. }) => Cause::BeyondTolerance,
        (_, Reason::Unexplained) => Cause::RoundingWithoutReason,
        (_, Reason::Late(identical_steps)) => Cause::LateOnset { identical_steps },
        (_, Reason::TooLarge { after_drift: true }) => shape.unwrap_or(Cause::BeyondDrift),
        _ => shape.unwrap_or(Cause::BeyondRounding),
    }
}

/// Whether a single huge value accounts for the whole difference, in a tensor of many.
fn is_one_spike(measure: &Measure) -> bool {
    let peak = measure.run.max_abs();
    has_outlier(measure)
        && measure.value_count > 1
        && peak > 1e3 * measure.reference.norm()
        && peak > 0.999 * measure.run.norm()
}
