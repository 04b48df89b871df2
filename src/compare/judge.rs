//! Decides, step by step, whether a difference is rounding or a divergence.

use super::align::Alignment;
use super::cause::{self, Reason};
use super::differences::{Changed, Difference};
use super::element::Element;
use super::limits::{self, Limits};
use super::setup::Setup;
use super::{Cause, Drift, Location, describe};
use crate::log::{Phase, Role, Step};

pub struct Judge {
    pub setup: Setup,
    pub limits: Limits,
    onset: Option<Onset>,
    too_large_from: Option<u64>,
    /// Training steps in which every bit agreed, before the onset.
    identical_steps: u64,
    pub divergence: Option<(Location, Cause)>,
}

struct Onset {
    location: Location,
    cause: Cause,
    /// It came late, in matching environments: whatever diverges later, it began here.
    is_suspect: bool,
}

impl Judge {
    pub fn new(setup: Setup) -> Self {
        Self {
            setup,
            limits: Limits::default(),
            onset: None,
            too_large_from: None,
            identical_steps: 0,
            divergence: None,
        }
    }

    pub fn step(&mut self, alignment: &Alignment, reference: &Step, differences: &[Difference]) {
        if self.divergence.is_some() {
            return;
        }
        if differences.is_empty() && alignment.splits.is_none() {
            self.identical_steps += u64::from(reference.number > 0);
            return;
        }
        let epsilon = [self.setup.epsilon, alignment.epsilon].into_iter().flatten().reduce(f64::max);
        let epsilon = epsilon.unwrap_or(f32::EPSILON.into());
        if self.limits.is_blind() {
            self.too_large_from.get_or_insert(reference.number);
        }
        self.limits.before_step(reference);

        let first_fault =
            |judge: &Self, skip: Option<Role>| judge.first_fault(differences, epsilon, alignment, skip);
        // A split may scale its gradients after accumulating them, so what the optimizer got decides.
        let decisive = first_fault(self, alignment.splits.map(|_| Role::Gradient));
        let fault = decisive
            .map(|decisive| alignment.splits.and_then(|_| first_fault(self, None)).unwrap_or(decisive));

        if self.onset.is_none() && fault.is_none_or(|(index, _)| index > 0) {
            self.onset = Some(self.onset_at(reference.number, differences.first(), alignment));
        }
        match fault {
            Some((index, reason)) => self.diverge(reference.number, &differences[index], reason),
            None => {
                let judged =
                    |changed: &&Changed| alignment.splits.is_none() || changed.slot.role != Role::Gradient;
                let accepted =
                    changes(differences).filter(judged).filter_map(|changed| changed.role.as_ref());
                let distances =
                    accepted.map(|role| role.distance.relative()).filter(|distance| distance.is_finite());
                self.limits.drift = distances.fold(self.limits.drift, f64::max);
            }
        }
    }

    /// Where rounding began, and its cause.
    pub fn rounding(&self) -> Option<(Drift, Cause)> {
        let Onset { location, cause, .. } = self.onset.as_ref()?;
        let drift = Drift {
            onset: location.clone(),
            largest: self.limits.drift,
            too_large_from: self.too_large_from,
        };
        Some((drift, cause.clone()))
    }

    fn first_fault(
        &self,
        differences: &[Difference],
        epsilon: f64,
        alignment: &Alignment,
        skip: Option<Role>,
    ) -> Option<(usize, Reason)> {
        let gradient = changes(differences).find(|changed| changed.slot.role == Role::ReceivedGradient);
        let gradient_measure = gradient.and_then(|changed| changed.role.or(changed.own));
        let gradient_distance = gradient_measure.map_or(0.0, |measure| measure.distance.relative());
        differences.iter().enumerate().find_map(|(index, difference)| {
            let Difference::Bits(changed) = difference else { return Some((index, Reason::Discrete)) };
            if Some(&changed.slot.role) == skip.as_ref() {
                return None;
            }
            let is_first = index == 0 && self.onset.is_none();
            let same_arithmetic = self.setup.environments_match && alignment.splits.is_none();
            let reason = if must_be_exact(changed, is_first) {
                Reason::Discrete
            } else if is_first && is_corrupt_element(changed, epsilon, same_arithmetic) {
                Reason::LoneElement
            } else if self.limits.exceeded_by(changed, epsilon, gradient_distance) {
                Reason::TooLarge { after_drift: !is_first && self.onset.is_some() }
            } else if is_first && same_arithmetic && self.nothing_was_reordered(changed) {
                Reason::Unexplained
            } else {
                return None;
            };
            Some((index, reason))
        })
    }

    /// Whether the same code ran on both sides. A script can change in ways that its header does
    /// not show, but that would have shown in its first steps.
    fn nothing_was_reordered(&self, changed: &Changed) -> bool {
        changed.slot.phase == Phase::Init
            || (self.setup.programs_match && (self.setup.config_is_complete || self.is_late()))
    }

    /// Two steps, since an optimizer's first differs from all later ones.
    fn is_late(&self) -> bool {
        self.identical_steps >= 2
    }

    fn onset_at(&self, step: u64, difference: Option<&Difference>, alignment: &Alignment) -> Onset {
        let is_suspect = self.setup.environments_match && alignment.splits.is_none() && self.is_late();
        let location = match difference {
            Some(difference) => describe::location(step, self.setup.rank, difference, false),
            None => describe::split_only(step, self.setup.rank),
        };
        Onset { location, cause: cause::of_rounding(difference, &self.setup, alignment.splits), is_suspect }
    }

    fn diverge(&mut self, step: u64, difference: &Difference, reason: Reason) {
        let after_drift = matches!(reason, Reason::TooLarge { after_drift: true });
        let location = describe::location(step, self.setup.rank, difference, after_drift);
        self.divergence = Some(match self.onset.take_if(|onset| onset.is_suspect) {
            Some(onset) => (onset.location, cause::of_small_beginning(&location)),
            None => (location, cause::of_divergence(difference, reason)),
        });
    }
}

fn changes<'a>(differences: &'a [Difference<'a>]) -> impl Iterator<Item = &'a Changed<'a>> {
    differences.iter().filter_map(|difference| match difference {
        Difference::Bits(changed) => Some(&**changed),
        _ => None,
    })
}

/// Rounding cannot change data, random state or a counter. It can change an index that was
/// computed, but only after it has changed a float.
fn must_be_exact(changed: &Changed, is_first: bool) -> bool {
    let slot = changed.slot;
    let is_integer = slot.dtype.epsilon().is_none();
    match &slot.role {
        _ if matches!(slot.phase, Phase::Data | Phase::Rng) => true,
        Role::State { state } => is_integer || state == "step",
        Role::Buffer | Role::Parameter => is_integer,
        _ => is_integer && is_first,
    }
}

fn is_corrupt_element(changed: &Changed, epsilon: f64, same_arithmetic: bool) -> bool {
    let Some(element) = Element::of(changed).filter(|element| element.is_telling) else { return false };
    let is_large = element.values.is_some_and(|(old, new)| {
        let scale = old.abs().max(changed.measure().map_or(0.0, |measure| measure.typical_magnitude()));
        !new.is_finite() || (new - old).abs() > limits::at_onset(epsilon) * scale
    });
    same_arithmetic || is_large
}
