//! What the first difference of two runs must look like to be rounding, beside being small.

use super::limits::{COARSE, first_limit};
use crate::compare::evidence::{Element, Item, Measure, Pair, PairedStep};
use crate::compare::explain::plain;
use crate::compare::judge::{Blame, Past, Ruling};
use crate::compare::setup::Setup;
use crate::log::Phase;
use crate::verdict::Cause;

const FLOAT32: f64 = f32::EPSILON as f64;
/// An optimizer's first step runs other code than the later ones, so two steps must agree to show the same code.
const STEPS_OF_SAME_CODE: u64 = 2;
/// Reordered arithmetic shows at once. After so many bit-identical steps, a first difference has another cause.
const MANY_STEPS: u64 = 4;

/// Revises the ruling on the first difference. A lone element is corruption at any size.
pub fn rule(
    by_size: Ruling,
    item: &Item,
    step: &PairedStep,
    setup: &Setup,
    past: &Past,
    epsilon: f64,
) -> Ruling {
    let is_measured = item.as_pair().is_some_and(|pair| pair.own_measure().is_some());
    match (by_size, fault(item, step, setup, past, epsilon)) {
        (ruling @ Ruling::Fault(_), _) => ruling,
        (_, Some(cause @ (Cause::OneElement | Cause::OtherStart))) => Ruling::Fault(cause),
        // Where only its role is measured, the first tensor to differ is the best guess.
        (Ruling::TooLarge(_, cause), _) if !is_measured => Ruling::TooLarge(Blame::Tensor, cause),
        (ruling @ Ruling::TooLarge(..), None) | (ruling @ Ruling::TooLarge(Blame::Tensor, _), _) => ruling,
        (Ruling::Passed | Ruling::Unsized, Some(cause)) => Ruling::Fault(plain::of_size(item, cause)),
        (_, Some(_)) => Ruling::Fault(plain::of_size(item, Cause::BeyondRounding)),
        (ruling, None) => ruling,
    }
}

/// Why this first difference is no rounding, whatever its size.
fn fault(item: &Item, step: &PairedStep, setup: &Setup, past: &Past, epsilon: f64) -> Option<Cause> {
    let pair = item.as_pair();
    let is_same_arithmetic = is_same_arithmetic(step, setup);
    let is_last_place = pair.is_some_and(|pair| is_in_last_places(pair, epsilon));
    let (phase, element) = (item.slot()?.phase, pair.and_then(Element::of));
    // A script can change in ways that its header does not show. That shows in its first steps, but for a rare tie.
    let may_be_fused =
        past.identical_steps < MANY_STEPS && phase == Phase::Optimizer && is_last_place && element.is_none();
    let is_same_code =
        setup.config_is_complete || (past.identical_steps >= STEPS_OF_SAME_CODE && !may_be_fused);
    let has_no_reason =
        is_same_arithmetic && (phase == Phase::Init || (setup.programs_match && is_same_code));

    let is_large = pair.and_then(change_of_element).is_some_and(|change| change > first_limit(epsilon));
    if element.as_ref().is_some_and(|element| element.is_telling)
        && (has_no_reason || is_large || (is_same_arithmetic && !is_last_place))
    {
        let is_one_bit = element.is_some_and(|element| element.bit.is_some());
        return Some(if is_one_bit || phase != Phase::Init { Cause::OneElement } else { Cause::OtherStart });
    }
    // Another machine may also pick another kernel for a new shape.
    let may_be_late =
        is_last_place || (!is_same_arithmetic && pair.is_some_and(|pair| keeps_its_norm(pair, epsilon)));
    let is_late = past.identical_steps >= MANY_STEPS && !may_be_late;
    let late = is_late.then_some(Cause::LateOnset { identical_steps: past.identical_steps });
    has_no_reason.then_some(Cause::RoundingWithoutReason).or(late)
}

/// Whether it comes late in the same environment, so that whatever diverges later has begun here.
pub fn is_suspect(item: &Item, step: &PairedStep, setup: &Setup, past: &Past) -> bool {
    let is_tie = item.as_pair().is_some_and(|pair| is_in_last_places(pair, setup.epsilon.unwrap_or(FLOAT32)));
    is_same_arithmetic(step, setup) && past.identical_steps >= STEPS_OF_SAME_CODE && !is_tie
}

fn is_same_arithmetic(step: &PairedStep, setup: &Setup) -> bool {
    setup.environments_match && step.splits.is_none() && !setup.is_widened
}

/// That of the only element that has changed, relative to it or to a typical one.
fn change_of_element(pair: &Pair) -> Option<f64> {
    let (old, new) = Element::of(pair)?.values?;
    let change = (new - old).abs() / old.abs().max(pair.measure().map_or(0.0, Measure::typical_magnitude));
    Some(if change.is_nan() { f64::INFINITY } else { change })
}

/// Whether only last places have changed, as a fused optimizer or a rare tie changes them.
fn is_in_last_places(pair: &Pair, epsilon: f64) -> bool {
    if let Some(change) = change_of_element(pair) {
        return change <= 4.0 * epsilon;
    }
    let distance = pair.measure().map_or(f64::INFINITY, |measure| measure.distance.relative());
    match pair.slot().phase {
        Phase::Optimizer | Phase::State | Phase::Final => {
            distance <= (epsilon / 2.0).max(8.0 * epsilon.min(FLOAT32))
        }
        _ => {
            epsilon > COARSE
                && distance <= epsilon / 8.0
                && change_of_norm(pair) <= (32.0 * epsilon / count(pair)).max(4.0 * FLOAT32)
        }
    }
}

/// Whether its norm has moved as little as another kernel for the same operator would move it.
fn keeps_its_norm(pair: &Pair, epsilon: f64) -> bool {
    change_of_norm(pair) <= (epsilon * (0.125 + 1.0 / count(pair).sqrt())).max(64.0 * FLOAT32)
}

fn change_of_norm(pair: &Pair) -> f64 {
    pair.norms().map_or(0.0, |[old, new]| (new - old).abs() / old.max(f64::MIN_POSITIVE))
}

fn count(pair: &Pair) -> f64 {
    pair.value_count().max(1) as f64
}
