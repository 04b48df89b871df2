//! The cause that a difference shows by itself.

use crate::compare::evidence::{Element, Item, Measure};
use crate::compare::setup::{Setup, is_inert};
use crate::log::{Phase, Role, Slot};
use crate::verdict::Cause;

/// For a difference in what the step holds, rather than in a tensor's values.
pub fn of_structure(item: &Item) -> Cause {
    match item {
        Item::Fault(finding) => finding.cause.clone(),
        Item::Lone(_, tensor) => of_absence(&tensor.slot),
        Item::Form([tensor, _]) if tensor.slot.phase == Phase::Final => Cause::AfterLastStep,
        Item::Form([tensor, _]) => of_phase(tensor.slot.phase).unwrap_or(Cause::OtherForm),
        Item::Setting { .. } => Cause::OtherHyperparameter,
        Item::Pair(_) | Item::Sum(..) => Cause::BeyondRounding,
    }
}

/// For a difference that is too large. Its place may say more than the judge's `reason` does.
pub fn of_size(item: &Item, reason: Cause) -> Cause {
    let Item::Pair(pair) = item else { return of_structure(item) };
    let slot = pair.slot();
    let is_batch_statistic =
        ["running_mean", "running_var", "num_batches_tracked"].iter().any(|name| slot.name.ends_with(name));
    match of_phase(slot.phase) {
        Some(cause) => cause,
        None if pair.finiteness_differs() => Cause::NonFiniteOnOneSide,
        None if pair.measure().is_some_and(is_one_spike) => Cause::OneSpike,
        None if slot.phase == Phase::Final => Cause::AfterLastStep,
        None if slot.role == Role::Frozen => Cause::OtherFrozenWeight,
        None if slot.phase == Phase::State => Cause::OtherCompanion,
        None if is_batch_statistic => Cause::RunningStatistics,
        None => reason,
    }
}

pub fn of_rounding(first: Option<&Item>, setup: &Setup, splits: Option<[u32; 2]>) -> Cause {
    if first.and_then(Item::as_pair).and_then(Element::of).is_some_and(|element| element.is_telling) {
        return Cause::OneSmallElement;
    }
    let changes = setup.differences.iter().filter(|difference| {
        (difference.section != "config" || ["command", "script_sha256"].contains(&difference.name.as_str()))
            && !is_inert(difference)
    });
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

/// Whether a single huge value accounts for the whole difference, in a tensor of many.
fn is_one_spike(measure: &Measure) -> bool {
    let peak = measure.run.max_abs();
    measure.has_outlier()
        && measure.value_count > 1
        && peak > 1e3 * measure.reference.norm()
        && peak > 0.999 * measure.run.norm()
}
