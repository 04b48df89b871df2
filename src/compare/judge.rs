//! Decides, step by step, whether a difference is rounding or a divergence.

use std::collections::HashMap;

use super::align::Alignment;
use super::cause::{self, Reason};
use super::differences::{Changed, Difference, Measure};
use super::element::Element;
use super::limits::{self, Circumstances, Limits};
use super::setup::Setup;
use super::{Drift, Tolerance, locate};
use crate::fingerprint::Distance;
use crate::log::{Phase, Role, Step};
use crate::verdict::{Cause, Detail, Finding, Gap, Location, Observed};

pub struct Judge {
    pub setup: Setup,
    pub limits: Limits,
    tolerance: Option<Tolerance>,
    onset: Option<Onset>,
    too_large_from: Option<u64>,
    /// Training steps in which every bit agreed, before the onset.
    identical_steps: u64,
    /// The norm of each added value at the latest check step.
    added_norms: HashMap<String, f64>,
    /// The first change that could not be sized.
    pub unsized_change: Option<Gap>,
    pub divergence: Option<Finding>,
}

enum Ruling {
    Rounding,
    /// The size is unknown, or may be that of a tensor that the user left out.
    Unsized,
    Fault(Reason),
}

struct Onset {
    finding: Finding,
    /// It came late, in matching environments: whatever diverges later, it began here.
    is_suspect: bool,
}

impl Judge {
    pub fn new(setup: Setup, tolerance: Option<Tolerance>) -> Self {
        Self {
            setup,
            limits: Limits::default(),
            tolerance,
            onset: None,
            too_large_from: None,
            identical_steps: 0,
            added_norms: HashMap::new(),
            unsized_change: None,
            divergence: None,
        }
    }

    pub fn step(&mut self, alignment: &Alignment, reference: &Step, differences: &[Difference]) {
        if self.divergence.is_some() {
            return;
        }
        for (fingerprint, slot) in reference.detail.iter().flatten().zip(&reference.layout.slots) {
            if slot.role == Role::Custom {
                self.added_norms.insert(slot.name.clone(), fingerprint.values.norm());
            }
        }
        if differences.is_empty() && alignment.splits.is_none() {
            self.identical_steps += u64::from(reference.number > 0);
            return;
        }
        let epsilon = [self.setup.epsilon, alignment.epsilon].into_iter().flatten().reduce(f64::max);
        let epsilon = epsilon.unwrap_or(f32::EPSILON.into());
        if self.tolerance.is_none() && self.limits.is_blind(self.setup.has_discrete_choices) {
            self.too_large_from.get_or_insert(reference.number);
        }
        self.limits.before_step(reference);

        let distance = |role: Role| {
            let measures = changes(differences)
                .filter(|changed| changed.slot.role == role)
                .filter_map(|changed| changed.role);
            measures.map(|measure| limits::of_changed_bits(&measure, epsilon)).fold(0.0, f64::max)
        };
        // Across splits the activations are not compared, and differ by about one ε.
        let forward_distance = if alignment.splits.is_some() { epsilon } else { distance(Role::Activation) };
        let circumstances = Circumstances {
            epsilon,
            gradient_distance: distance(Role::ReceivedGradient),
            forward_distance: self.setup.has_discrete_choices.then_some(forward_distance),
        };
        let rulings: Vec<_> = (0..)
            .zip(differences)
            .map(|(index, difference)| self.rule(difference, index == 0, alignment, circumstances))
            .collect();
        // A split may scale its gradients after accumulating them, so what the optimizer got decides.
        let counts = |difference: &Difference| {
            alignment.splits.is_none()
                || !matches!(difference, Difference::Bits(changed) if changed.slot.role == Role::Gradient)
        };
        let mut faults = (0..).zip(&rulings).filter_map(|(index, ruling)| match ruling {
            Ruling::Fault(reason) => Some((index, *reason)),
            _ => None,
        });
        let is_diverged = faults.clone().any(|(index, _)| counts(&differences[index]));
        let fault = faults.next().filter(|_| is_diverged);

        if self.onset.is_none() && fault.is_none_or(|(index, _)| index > 0) {
            self.onset = Some(self.onset_at(reference.number, differences.first(), alignment));
        }
        if let Some((index, reason)) = fault {
            return self.diverge(reference.number, &differences[index], reason);
        }
        for (difference, ruling) in
            differences.iter().zip(rulings).filter(|(difference, _)| counts(difference))
        {
            match (difference, ruling) {
                (Difference::Bits(changed), Ruling::Rounding) => self.limits.accept(changed),
                (Difference::Bits(changed), _) if self.unsized_change.is_none() => {
                    let tensor = changed.slot.name.clone();
                    self.unsized_change = Some(Gap::Unsized { step: reference.number, tensor });
                }
                _ => {}
            }
        }
    }

    /// The worst that the steps so far have shown.
    pub fn observed(&self, allows_rounding: bool) -> Observed {
        match (&self.divergence, &self.onset) {
            (Some(finding), _) => Observed::Fault(finding.clone()),
            (None, Some(_)) if self.tolerance.is_some() => Observed::WithinTolerance,
            (None, Some(onset)) => {
                Observed::Rounding { onset: onset.finding.clone(), is_allowed: allows_rounding }
            }
            (None, None) => Observed::Nothing,
        }
    }

    pub fn drift(&self) -> Option<Drift> {
        let onset = self.onset.as_ref()?.finding.location.clone();
        Some(Drift { onset, largest: self.limits.drift, too_large_from: self.too_large_from })
    }

    fn rule(
        &self,
        difference: &Difference,
        opens_step: bool,
        alignment: &Alignment,
        circumstances: Circumstances,
    ) -> Ruling {
        let Difference::Bits(changed) = difference else { return Ruling::Fault(Reason::Discrete) };
        let is_first = opens_step && self.onset.is_none();
        let same_arithmetic = self.is_same_arithmetic(alignment);
        let after_drift = self.onset.is_some();
        let (is_too_large, excess) = match self.tolerance {
            Some(tolerance) => {
                (limits::exceeds_tolerance(changed, tolerance), Reason::BeyondTolerance { after_drift })
            }
            None => (self.limits.exceeded_by(changed, circumstances), Reason::TooLarge { after_drift }),
        };
        let has_culprit = changed.peak.is_some() && changed.role.as_ref().is_some_and(locate::has_outlier);
        if must_be_exact(changed, is_first) {
            Ruling::Fault(Reason::Discrete)
        } else if is_first
            && (self.tolerance.is_none() || is_too_large)
            && is_corrupt_element(changed, circumstances.epsilon, same_arithmetic)
        {
            Ruling::Fault(Reason::LoneElement)
        } else if is_too_large && (!changed.includes_ignored || has_culprit) {
            Ruling::Fault(excess)
        } else if is_first && same_arithmetic && self.nothing_was_reordered(changed) {
            Ruling::Fault(Reason::Unexplained)
        } else if is_too_large || !self.is_sized(changed, circumstances) {
            Ruling::Unsized
        } else {
            Ruling::Rounding
        }
    }

    /// Added values have nothing to do with each other, so a large one could hide any change of a small one.
    /// Format 1 measures them together between check steps. That does if all of the change would be allowed in this one.
    fn is_sized(&self, changed: &Changed, circumstances: Circumstances) -> bool {
        let Some(together) = changed.measure() else { return false };
        if changed.slot.role != Role::Custom || changed.is_measured_alone() {
            return true;
        }
        let Some(&norm) = self.added_norms.get(&changed.slot.name) else { return false };
        let alone = Measure {
            distance: Distance { reference_norm: norm, ..together.distance },
            value_count: changed.slot.value_count(changed.shape),
            ..*together
        };
        let at_worst = Changed { role: Some(alone), ..*changed };
        match self.tolerance {
            Some(tolerance) => !limits::exceeds_tolerance(&at_worst, tolerance),
            None => !self.limits.exceeded_by(&at_worst, circumstances),
        }
    }

    /// Whether even the smallest difference is suspect. The user's tolerance overrules that.
    fn is_same_arithmetic(&self, alignment: &Alignment) -> bool {
        self.setup.environments_match && alignment.splits.is_none() && self.tolerance.is_none()
    }

    /// Whether the same code ran on both sides. A script can change in ways that its header does
    /// not show, but that would have shown in its first steps.
    fn nothing_was_reordered(&self, changed: &Changed) -> bool {
        changed.slot.phase == Phase::Init
            || (self.setup.programs_match && (self.setup.config_is_complete || self.is_late()))
    }

    /// An optimizer's first step runs other code than the later ones, so two steps must have agreed.
    fn is_late(&self) -> bool {
        self.identical_steps >= 2
    }

    fn onset_at(&self, step: u64, difference: Option<&Difference>, alignment: &Alignment) -> Onset {
        let is_suspect = self.is_same_arithmetic(alignment) && self.is_late();
        let location = match difference {
            Some(difference) => locate::location(step, self.setup.rank, difference, false),
            None => Location::new(step, self.setup.rank, Phase::Data, Detail::SplitOnly),
        };
        let cause = cause::of_rounding(difference, &self.setup, alignment.splits);
        Onset { finding: Finding { location, cause }, is_suspect }
    }

    fn diverge(&mut self, step: u64, difference: &Difference, reason: Reason) {
        let after_drift = matches!(
            reason,
            Reason::TooLarge { after_drift: true } | Reason::BeyondTolerance { after_drift: true }
        );
        let location = locate::location(step, self.setup.rank, difference, after_drift);
        self.divergence = Some(match self.onset.take_if(|onset| onset.is_suspect) {
            Some(onset) => Finding { cause: Cause::SmallBeginning(location.into()), ..onset.finding },
            None => Finding { location, cause: cause::of_divergence(difference, reason) },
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
