//! What must have the same bits: everything in a log that is too thin for sizes, and what is discrete in any.

use super::{Blame, Judge, Past, Ruling};
use crate::compare::evidence::{Item, Pair, PairedStep};
use crate::compare::explain::plain;
use crate::compare::setup::Setup;
use crate::log::{Phase, Role, SumKind};
use crate::verdict::Cause;

/// Nothing is known of how a difference grew in steps that were left out, or in a sum, so it is never rounding.
pub struct Exact {
    pub first_left_out: Option<u64>,
}

impl Judge for Exact {
    fn weigh(&mut self, step: &PairedStep, _: &Setup, _: &Past) -> Vec<Ruling> {
        let not_recorded = Cause::NotRecorded { first_left_out: self.first_left_out };
        let rule = |item: &Item| match item {
            Item::Sum(SumKind::Parameters | SumKind::Buffers, Phase::Init, _) => {
                Ruling::Fault(Cause::OtherStart)
            }
            Item::Sum(SumKind::Inputs, ..) => Ruling::Fault(Cause::OtherData),
            Item::Sum(SumKind::Settings, ..) => Ruling::Fault(Cause::OtherHyperparameter),
            _ => Ruling::Fault(not_recorded.clone()),
        };
        step.differences().map(rule).collect()
    }
}

/// The ruling on a difference that no size can excuse. `follows_rounding` says that a float has differed before it.
pub fn discrete(item: &Item, follows_rounding: bool) -> Option<Ruling> {
    let Item::Pair(pair) = item else { return Some(Ruling::Fault(plain::of_structure(item))) };
    if pair.finiteness_differs() {
        let blame = if pair.own_measure().is_some() { Blame::Tensor } else { Blame::Role };
        return Some(Ruling::TooLarge(blame, Cause::NonFiniteOnOneSide));
    }
    must_be_exact(pair, follows_rounding).then(|| Ruling::Fault(plain::of_size(item, Cause::BeyondRounding)))
}

/// Rounding cannot change data, random state or a counter. It can change what was computed from other floats.
fn must_be_exact(pair: &Pair, follows_rounding: bool) -> bool {
    match &pair.slot().role {
        Role::Generator => true,
        _ if is_step_count(pair) || pair.slot().phase == Phase::Rng => true,
        Role::Input | Role::Frozen => !pair.is_float() || !follows_rounding,
        _ => !(pair.is_float() || (follows_rounding && is_computed_index(pair))),
    }
}

/// An optimizer's, which torch keeps as a float.
pub fn is_step_count(pair: &Pair) -> bool {
    matches!(&pair.slot().role, Role::State { state } if state == "step")
}

/// A router's choices, or weights that a script has rounded to integers for an export.
pub fn is_computed_index(pair: &Pair) -> bool {
    !pair.is_float()
        && (pair.slot().role == Role::Activation
            || (pair.slot().phase, &pair.slot().role) == (Phase::Final, &Role::Parameter))
}
