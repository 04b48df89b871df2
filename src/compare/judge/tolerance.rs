//! Holds each tensor to the user's own `--rtol` and `--atol`.

use super::{Blame, Judge, Past, Ruling, exact};
use crate::compare::Tolerance;
use crate::compare::evidence::{Element, Item, Measure, Pair, PairedStep, RESOLUTION};
use crate::compare::setup::Setup;
use crate::verdict::Cause;

impl Judge for Tolerance {
    fn weigh(&mut self, step: &PairedStep, _: &Setup, past: &Past) -> Vec<Ruling> {
        let rule = |(index, item): (usize, &Item)| {
            let follows_rounding = past.has_differed || index > 0;
            let by_size = || item.as_pair().map_or(Ruling::Passed, |pair| self.rule(pair, follows_rounding));
            exact::discrete(item, follows_rounding).unwrap_or_else(by_size)
        };
        step.differences().enumerate().map(rule).collect()
    }
}

impl Tolerance {
    fn rule(self, pair: &Pair, follows_rounding: bool) -> Ruling {
        let holds =
            |own: &Measure| self.allows(own.distance.absolute, own.distance.reference_norm, own.value_count);
        // A tensor is at least as far from its reference as their norms are.
        let keeps_norm = pair.norms().is_none_or(|[old, new]| {
            self.allows(((new - old).abs() - RESOLUTION * old).max(0.0), old, pair.value_count())
        });
        let is_lone = !follows_rounding && Element::of(pair).is_some_and(|element| element.is_telling);
        match (pair.own_measure(), &pair.role.measure) {
            (Some(own), _) if holds(own) => Ruling::Passed,
            (None, Some(role)) if keeps_norm && holds(role) => Ruling::Passed,
            _ if is_lone => Ruling::Fault(Cause::OneElement),
            (None, Some(_)) if keeps_norm && !pair.role.includes_ignored => {
                Ruling::TooLarge(Blame::Role, Cause::BeyondTolerance)
            }
            (None, _) if keeps_norm => Ruling::Unsized,
            _ => Ruling::TooLarge(Blame::Tensor, Cause::BeyondTolerance),
        }
    }
}
