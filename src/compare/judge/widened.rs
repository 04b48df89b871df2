//! Judges two runs in float64, by one fixed limit. `docs/widen.md` gives the reasons.

use std::collections::HashMap;

use super::{Blame, Judge, Past, Ruling};
use crate::compare::evidence::{Item, Known, Pair, PairedStep, is_inner_output};
use crate::compare::explain::plain;
use crate::compare::setup::Setup;
use crate::compare::{Agreement, Comparison};
use crate::fingerprint::{Band, Values};
use crate::log::{Role, Slot, Step};
use crate::verdict::{Cause, Gap};

/// Healthy changes differ by about 1e-14, and the smallest faults that matter by 1e-6.
pub const LIMIT: f64 = 1e-9;
/// Chaos multiplies a distance by less than this in one step.
const JUMP: f64 = 1e3;
/// A weight that has moved by less than this share of its size is held to that share, for its own rounding's sake.
const LEAST_MOVEMENT: f64 = 1e-3;

#[derive(Default)]
pub struct Widened {
    /// The largest distance in the steps that have passed, and in the latest.
    largest: f64,
    latest: f64,
    not_a_number: Option<Gap>,
    /// Each of the reference's weights, as it first was.
    first_weights: HashMap<String, Band>,
}

impl Judge for Widened {
    fn weigh(&mut self, step: &PairedStep, _: &Setup, past: &Past) -> Vec<Ruling> {
        let sizes: Vec<_> =
            step.differences().map(|item| (item, size(item, step) / self.movement(item))).collect();
        let within = sizes.iter().map(|(_, size)| *size).filter(|size| *size <= LIMIT);
        self.latest = within.fold(0.0, f64::max);
        let is_inner = |item: &Item| item.slot().is_some_and(|slot| is_inner_output(step.steps()[0], slot));
        let has_effect = sizes.iter().any(|(item, size)| *size > LIMIT && !is_inner(item));
        let rule = |&(item, size): &(&Item, f64)| match item {
            _ if size <= LIMIT || past.is_unverified => Ruling::Passed,
            _ if size <= JUMP * self.largest => Ruling::Unverified(Blame::Tensor),
            Item::Pair(_) if has_effect => Ruling::TooLarge(Blame::Tensor, Cause::OtherMathematics),
            Item::Pair(_) => Ruling::TooLarge(Blame::Tensor, Cause::WithoutEffect),
            _ => Ruling::Fault(plain::of_structure(item)),
        };
        sizes.iter().map(rule).collect()
    }

    fn count_verified(&mut self, step: &PairedStep) {
        self.largest = self.largest.max(self.latest);
        for (name, values) in step.pairs().filter_map(weight) {
            self.first_weights.entry(name.into()).or_insert(values);
        }
        self.not_a_number = self.not_a_number.take().or_else(|| step.logged[0].iter().find_map(not_a_number));
    }

    fn report(&self, comparison: &mut Comparison, gaps: &mut Vec<Gap>) {
        comparison.agreement = Some(Agreement { steps_verified: 0, largest: self.largest, limit: LIMIT });
        gaps.splice(0..0, self.not_a_number.clone());
    }
}

impl Widened {
    /// The share of a weight's size by which training has moved it. At a low rate, that size would hide a wrong update.
    fn movement(&self, item: &Item) -> f64 {
        let moved = |(name, now): (&str, Band)| Some(distance(&now, self.first_weights.get(name)?));
        item.as_pair().and_then(weight).and_then(moved).map_or(1.0, |share| share.clamp(LEAST_MOVEMENT, 1.0))
    }
}

fn weight<'a>(pair: &'a Pair) -> Option<(&'a str, Band)> {
    let own = pair.sides[0].own.as_ref().filter(|_| pair.slot().role == Role::Parameter)?;
    Some((&pair.slot().name, joined(&own.values)))
}

/// The relative size of a difference. What must be exact is infinitely far.
fn size(item: &Item, step: &PairedStep) -> f64 {
    match item {
        Item::Pair(pair) if pair.is_float() => of_tensor(pair),
        Item::Setting { values, .. } => {
            let [old, new] =
                values.each_ref().map(|text| text.as_ref().and_then(|text| text.parse::<f64>().ok()));
            old.zip(new).map_or(f64::INFINITY, |(old, new)| ratio(new - old, old.abs()))
        }
        _ if step.is_reshaped_output(item) => 0.0,
        _ => f64::INFINITY,
    }
}

fn of_tensor(pair: &Pair) -> f64 {
    let counts =
        pair.sides.each_ref().map(|side| side.own.as_ref().map(|own| (own.values.nan, own.values.infinite)));
    match &pair.known {
        _ if counts[0] != counts[1] => f64::INFINITY,
        Known::Distance(own) => {
            let (old, new) = (&own.reference, &own.run);
            // A mask's huge values must not hide the others. The bands hold the same elements if the large ones agree.
            let has_same_bands = distance(&old.large, &new.large) <= LIMIT;
            let of_ordinary = if has_same_bands { distance(&old.ordinary, &new.ordinary) } else { 0.0 };
            distance(&joined(old), &joined(new)).max(of_ordinary)
        }
        Known::Norms([old, new]) => ratio(new - old, *old),
        _ => f64::INFINITY,
    }
}

fn joined(values: &Values) -> Band {
    let mut values = *values;
    values.divide(1.0);
    values.ordinary
}

fn distance(old: &Band, new: &Band) -> f64 {
    let sketched = old.sketch.iter().zip(new.sketch).map(|(old, new)| new - old).fold(0.0, libm::hypot);
    ratio(sketched, old.norm).max(ratio(new.norm - old.norm, old.norm))
}

/// A sum that has overflowed must never read as close.
fn ratio(change: f64, size: f64) -> f64 {
    match change.abs() / size {
        _ if change == 0.0 => 0.0,
        ratio if ratio.is_nan() => f64::INFINITY,
        ratio => ratio,
    }
}

fn not_a_number(step: &Step) -> Option<Gap> {
    let is_result = |slot: &&Slot| match slot.role {
        Role::Loss | Role::ReceivedGradient | Role::Parameter => !step.was_skipped(),
        Role::Activation => step.find_role(&Role::Loss).is_none(),
        _ => false,
    };
    let spoilt = step.roles.iter().filter(|role| role.fingerprint.values.nan > 0);
    let slot = spoilt.map(|role| &step.layout.slots[role.peak]).find(is_result)?;
    Some(Gap::BothNotANumber { step: step.number, tensor: slot.name.clone() })
}
