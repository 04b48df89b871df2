//! Picks, from the rulings on one step, the difference that a report names.

use super::{Blame, Ruling};
use crate::compare::evidence::{Item, PairedStep};
use crate::compare::explain::plain;
use crate::log::{NORM_BEFORE_CLIPPING, Phase, Role, Step};
use crate::verdict::{Cause, Location};

/// The logarithm of a ratio of norms that drift does not reach.
const OTHER_SCALE: f64 = 0.2;

/// Each difference of a step with its ruling, in the order of execution.
pub struct Rulings<'a> {
    step: &'a PairedStep<'a>,
    all: Vec<(&'a Item<'a>, Ruling)>,
    /// A split may scale its gradients after accumulating them, so what the optimizer got decides.
    may_scale_later: bool,
}

/// Where a step first fails to pass.
pub struct Named {
    pub location: Location,
    /// It is there if the step has a fault.
    pub cause: Option<Cause>,
    pub is_unsized: bool,
    is_first_difference: bool,
}

impl Named {
    pub fn is_first_and_fault(&self) -> bool {
        self.is_first_difference && self.cause.is_some()
    }
}

impl<'a> Rulings<'a> {
    pub fn new(step: &'a PairedStep<'a>, rulings: Vec<Ruling>) -> Self {
        let may_scale_later = step.splits.is_some() && !clips_at_another_scale(step.steps());
        Self { step, all: step.differences().zip(rulings).collect(), may_scale_later }
    }

    /// `None` if the step passes. With `doubt_convicts`, what is unverified is a fault too.
    pub fn name(&self, doubt_convicts: bool) -> Option<Named> {
        let deciding = self.find(Ruling::convicts).or(self.find(|ruling| !ruling.passes()))?;
        let named = self.stopped_weight(deciding).unwrap_or_else(|| self.beginning_of(deciding));
        let (item, ruling) = &self.all[named];
        let cause = match (ruling, &self.all[deciding].1) {
            (Ruling::Fault(cause), _) => Some(cause.clone()),
            (Ruling::TooLarge(_, cause), _) => Some(plain::of_size(item, cause.clone())),
            (_, Ruling::TooLarge(_, cause)) => Some(plain::of_size(item, of_earlier_tensor(cause))),
            (Ruling::Unverified(_), _) if doubt_convicts => Some(plain::of_size(item, Cause::Undecided)),
            _ => None,
        };
        Some(Named {
            location: self.step.locate(item, self.blame(named) != Some(Blame::Role)),
            cause,
            is_unsized: matches!(ruling, Ruling::Unsized),
            is_first_difference: named == 0,
        })
    }

    /// The outputs of another shape that have passed.
    pub fn reshaped(&self) -> impl Iterator<Item = &str> {
        self.all.iter().filter_map(|(item, ruling)| match item {
            Item::Form([tensor, _]) if ruling.passes() => Some(tensor.slot.name.as_str()),
            _ => None,
        })
    }

    /// The largest relative distance of any role.
    pub fn largest_distance(&self) -> f64 {
        let pairs =
            self.all.iter().filter(|(item, _)| self.decides(item)).filter_map(|(item, _)| item.as_pair());
        let roles =
            pairs.filter(|pair| !pair.role.includes_ignored).filter_map(|pair| pair.role.measure.as_ref());
        roles.map(|role| role.distance.relative()).filter(|size| size.is_finite()).fold(0.0, f64::max)
    }

    fn decides(&self, item: &Item) -> bool {
        !self.may_scale_later || item.as_pair().is_none_or(|pair| pair.slot().role != Role::Gradient)
    }

    fn find(&self, is_it: fn(&Ruling) -> bool) -> Option<usize> {
        self.all.iter().position(|(item, ruling)| self.decides(item) && is_it(ruling))
    }

    fn blame(&self, index: usize) -> Option<Blame> {
        match self.all[index].1 {
            Ruling::Unverified(blame) | Ruling::TooLarge(blame, _) => Some(blame),
            _ => None,
        }
    }

    /// What is too large may have begun in an earlier tensor that has not passed.
    fn beginning_of(&self, deciding: usize) -> usize {
        let is_sized = |&index: &usize| self.blame(index).is_some();
        let Some(earliest) = (0..=deciding).find(is_sized).filter(|_| is_sized(&deciding)) else {
            return deciding;
        };
        // A tensor that stands out by itself speaks for its role.
        let role =
            |index: usize| self.all[index].0.slot().map(|slot| (slot.phase, slot.microbatch, &slot.role));
        let stands_out =
            |&index: &usize| self.blame(index) == Some(Blame::Tensor) && role(index) == role(earliest);
        (earliest..self.all.len()).find(stands_out).unwrap_or(earliest)
    }

    /// A script that undoes an update does so between two steps, so the outputs show it before the weight does.
    fn stopped_weight(&self, deciding: usize) -> Option<usize> {
        self.all[deciding].0.slot().filter(|slot| slot.phase == Phase::Forward)?;
        let mut stopped = self.all.iter().zip(0..).filter_map(|((_, ruling), index)| match ruling {
            Ruling::TooLarge(_, Cause::Standstill(_)) => Some(Some(index)),
            Ruling::TooLarge(_, Cause::OtherUpdate) => Some(None),
            _ => None,
        });
        stopped.next()?.filter(|_| stopped.next().is_none())
    }
}

/// A cause that tells of one tensor does not hold for the earlier one in which the fault began.
fn of_earlier_tensor(cause: &Cause) -> Cause {
    match cause {
        Cause::BeyondTolerance | Cause::OtherMathematics | Cause::BeyondDrift => cause.clone(),
        _ => Cause::BeyondRounding,
    }
}

/// Whether the gradients still had another scale when they were clipped, which then hides it from the optimizer.
fn clips_at_another_scale(steps: [&Step; 2]) -> bool {
    let log_ratio = |norm: fn(&Step) -> Option<f64>| Some((norm(steps[1])? / norm(steps[0])?).ln());
    let in_backward =
        log_ratio(|step| Some(step.roles[step.find_last_role(&Role::Gradient)?].fingerprint.norm()));
    let at_clipping = log_ratio(|step| step.metric(NORM_BEFORE_CLIPPING));
    in_backward.zip(at_clipping).is_some_and(|(in_backward, at_clipping)| {
        in_backward.abs() > OTHER_SCALE && (at_clipping - in_backward).abs() < at_clipping.abs()
    })
}
