//! Judges two real runs whose bits differ. `docs/rounding.md` gives the rules.
//!
//! A tensor passes only within `limits`, which the reference alone has fixed. The distances that the comparison itself
//! has shown may convict a tensor, and never acquit it. Whatever is neither is unverified.

mod factors;
mod first;
mod history;
mod layers;
mod limits;
mod sizes;
mod weights;

use std::collections::HashMap;

use super::{Blame, Judge, Past, Ruling, exact};
use crate::compare::evidence::{Item, Pair, PairedStep};
use crate::compare::setup::Setup;
use crate::compare::{Comparison, Sensitivity};
use crate::log::{Phase, Role};
use crate::verdict::{Cause, Gap};
use factors::Factors;
pub use first::is_suspect;
use history::History;
use limits::Moved;
pub use limits::{first_limit, rounding_limit};
use sizes::{SKETCH_MARGIN, Size, Sizer, is_mere_multiple};
use weights::Weights;

/// A jump is this many times the largest size so far.
const JUMP: f64 = 10.0;
/// In so many steps, rounding has reached every tensor.
const STEPS_TO_SPREAD: u64 = 3;
/// Until then, a fault is this many times its limit. After that, a jump need only reach that share of it.
const FAR_OVER: f64 = 2.0;
const NOT_NEGLIGIBLE: f64 = 0.25;
/// In its first steps, Adam may take a part of a weight this far along a gradient that is nothing but rounding.
const BY_ADAM: f64 = 0.01;
/// A flip turns a tensor, and changes its norm by less than this.
const NORM_BY_FLIPS: f64 = 0.75;

#[derive(Default)]
pub struct Rounding {
    sizer: Sizer,
    history: History,
    factors: Factors,
    weights: Weights,
    /// Whether a route may have flipped: an output has had another shape, or an expert no gradient.
    has_rerouted: bool,
    /// The widest limits among the steps that have passed.
    passed: Option<Sensitivity>,
}

impl Judge for Rounding {
    fn weigh(&mut self, step: &PairedStep, setup: &Setup, past: &Past) -> Vec<Ruling> {
        let sizes = self.sizer.measure(step, setup);
        let is_idle_expert = |item: &Item| {
            setup.has_routers && matches!(item, Item::Lone(_, own) if own.slot.role == Role::Gradient)
        };
        self.has_rerouted |=
            step.differences().any(|item| step.is_reshaped_output(item) || is_idle_expert(item));
        let odd_ones = self.odd_ones(step, setup, past);
        let (mut rulings, mut outputs) = (Vec::new(), 0.0f64);
        for (item, size) in step.differences().zip(&sizes) {
            let follows_rounding = past.has_differed || !rulings.is_empty() || step.is_forward_unseen;
            let ruling = self.by_kind(item, step, setup, follows_rounding).unwrap_or_else(|| match size {
                Some(Size { pair, .. }) if let Some(cause) = odd_ones.get(&key(pair)) => {
                    Ruling::TooLarge(Blame::Tensor, cause.clone())
                }
                Some(size) if !past.is_unverified => {
                    let by_flips = if follows_rounding { self.by_flips(size, setup, outputs) } else { 0.0 };
                    self.by_size(size, by_flips)
                }
                _ => Ruling::Passed,
            });
            let is_first = !past.has_differed && rulings.is_empty() && step.splits.is_none();
            let epsilon = size.map_or(self.sizer.computed, |size| size.epsilon);
            rulings.push(if is_first {
                first::rule(ruling, item, step, setup, past, epsilon)
            } else {
                ruling
            });
            if let Some(size) =
                size.filter(|own| own.pair.slot().phase == Phase::Forward && own.moved == Moved::Not)
            {
                outputs = outputs.max(size.distance.or(size.role).unwrap_or(0.0).min(size.limits.distance));
            }
        }
        self.history.add(sizes.iter().flatten());
        rulings
    }

    fn count_verified(&mut self, _: &PairedStep) {
        self.passed = self.passed.into_iter().chain(self.sizer.latest).reduce(Sensitivity::merge);
    }

    fn report(&self, comparison: &mut Comparison, gaps: &mut Vec<Gap>) {
        if let Some(drift) = &mut comparison.drift {
            (drift.sensitivity, drift.is_calibrated) = (self.passed, self.sizer.is_calibrated());
        }
        gaps.extend(self.sizer.against_layer.clone().into_gap(Gap::AgainstLayer));
    }

    fn gradient_limit(&self) -> Option<f64> {
        self.sizer.latest.map(|limits| limits.gradient / SKETCH_MARGIN)
    }
}

impl Rounding {
    /// The faults that show within each run, and so however far the two have drifted apart.
    fn odd_ones<'a>(
        &mut self,
        step: &'a PairedStep,
        setup: &Setup,
        past: &Past,
    ) -> HashMap<(&'a Role, &'a str), Cause> {
        let mut odd_ones = HashMap::new();
        if !setup.is_distributed {
            let scaled = self.factors.odd_ones(step).into_iter();
            odd_ones.extend(
                scaled.map(|(name, own)| ((&Role::ReceivedGradient, name), Cause::ScaledAfterBackward(own))),
            );
        }
        // An expert that gets no token stands still, and a flip may change any update.
        if !self.has_rerouted {
            let may_jump = !(past.is_unverified || setup.has_routers || setup.is_recurrent);
            let causes = step
                .pairs()
                .filter_map(|pair| Some((key(pair), self.weights.fault(pair, step.number, may_jump)?)));
            odd_ones.extend(causes);
        }
        odd_ones
    }

    /// The ruling on a difference that has no size, or that no size can excuse.
    fn by_kind(
        &self,
        item: &Item,
        step: &PairedStep,
        setup: &Setup,
        follows_rounding: bool,
    ) -> Option<Ruling> {
        let may_reroute = follows_rounding && (setup.has_routers || self.has_rerouted);
        let may_be_flip = match item {
            _ if step.is_reshaped_output(item) => return Some(Ruling::Passed),
            // An expert that gets no token has no gradient, and its optimizer counts no step.
            Item::Lone(_, tensor) => may_reroute && tensor.slot.phase >= Phase::Backward,
            Item::Pair(pair) if exact::is_step_count(pair) => may_reroute,
            Item::Pair(pair) => follows_rounding && exact::is_computed_index(pair),
            _ => false,
        };
        if may_be_flip {
            Some(Ruling::Unverified(Blame::Tensor))
        } else {
            exact::discrete(item, follows_rounding)
        }
    }

    /// The relative size up to which a flipped decision, a recurrence or the script's own code could have moved this tensor.
    fn by_flips(&self, Size { pair, moved, .. }: &Size, setup: &Setup, outputs: f64) -> f64 {
        let phase = pair.slot().phase;
        let has_flowed_back = self.history.steps > 0 || (phase >= Phase::Backward && phase != Phase::Buffers);
        let may_flip =
            setup.has_routers || setup.is_recurrent || (setup.has_discrete_choices && has_flowed_back);
        // Where inputs differ by d, a flip changes its layer by more than e with a chance of about d / e².
        let before =
            outputs.max(self.history.of_role(&Role::ReceivedGradient)).max(16.0 * self.sizer.coarsest);
        match may_flip {
            // The script may have made it of what the model has computed, in a coarser dtype than its own.
            _ if pair.slot().role == Role::Input => FAR_OVER * first_limit(self.sizer.coarsest),
            _ if self.has_rerouted => f64::INFINITY,
            // An average follows weights that have passed already.
            _ if phase == Phase::State => 0.0,
            true => 100.0 * before.sqrt(),
            false if pair.slot().role == Role::Parameter && *moved != Moved::Not && !self.has_spread() => {
                BY_ADAM
            }
            false if pair.slot().role == Role::Custom => FAR_OVER * first_limit(self.sizer.coarsest),
            false => 0.0,
        }
    }

    fn has_spread(&self) -> bool {
        self.history.steps >= STEPS_TO_SPREAD
    }

    fn by_size(&self, size: &Size, by_flips: f64) -> Ruling {
        let Size { pair, limits, moved, norm, distance, role, .. } = *size;
        let share = if self.has_spread() { NOT_NEGLIGIBLE } else { FAR_OVER };
        let [own_excuse, role_excuse] = size.by_cancelling.map(|excuse| excuse.max(by_flips));
        let norm_excuse = if self.has_rerouted {
            own_excuse
        } else {
            // Where one element is most of a tensor, its noise moves the norm as far as the distance.
            let peak =
                pair.own_measure().map_or(0.0, |own| own.reference.max_abs() / own.distance.reference_norm);
            size.by_cancelling[0].max(by_flips.min(NORM_BY_FLIPS)).max(share * limits.distance * peak)
        };
        let rule = |size: Option<f64>, [limit, usual, excuse]: [f64; 3], blame: Blame, cause: &Cause| {
            let size = size?;
            match size > (JUMP * usual).max(share * limit).max(excuse) {
                true => Some(Ruling::TooLarge(blame, cause.clone())),
                false => (size > limit || size.is_nan()).then_some(Ruling::Unverified(blame)),
            }
        };
        let beyond = if self.history.steps == 0 { Cause::BeyondRounding } else { Cause::BeyondDrift };
        let by_factor = pair
            .norms()
            .filter(|_| norm > Some(limits.norm) && (distance.is_none() || is_mere_multiple(pair)));
        let own_cause = by_factor
            .map_or(beyond.clone(), |[old, new]| Cause::OtherNorm { factor: new / old, limit: limits.norm });
        // A tensor's own distance is known on check steps only, so it may have climbed unseen.
        let usual_own = if self.history.steps == 0 && moved == Moved::Not { 0.0 } else { f64::INFINITY };
        let by_itself = [
            rule(distance, [limits.distance, usual_own, own_excuse], Blame::Tensor, &own_cause),
            rule(
                norm,
                [limits.norm, self.history.usual_change_of_norm(pair), norm_excuse],
                Blame::Tensor,
                &own_cause,
            ),
        ];
        let by_itself = by_itself.into_iter().flatten().max_by_key(Ruling::convicts);
        match (
            by_itself,
            rule(role, [limits.role, self.history.usual_distance(pair), role_excuse], Blame::Role, &beyond),
        ) {
            (Some(own), None | Some(Ruling::Unverified(_))) => own,
            (own, Some(_)) if pair.role.includes_ignored => own.unwrap_or(Ruling::Unsized),
            (Some(_), Some(_)) => Ruling::TooLarge(Blame::Tensor, own_cause),
            (None, Some(of_role)) => of_role,
            (None, None) if norm.is_none() => Ruling::Unsized,
            (None, None) => Ruling::Passed,
        }
    }
}

fn key<'a>(pair: &'a Pair) -> (&'a Role, &'a str) {
    (&pair.slot().role, &pair.slot().name)
}
