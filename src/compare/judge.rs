//! Decides, step by step, whether a difference is rounding or a divergence.

use std::collections::HashMap;

use super::align::Alignment;
use super::cause::{self, Reason};
use super::differences::{Changed, Difference, Measure};
use super::element::Element;
use super::noise::{self, Noise, Suspicion};
use super::setup::Setup;
use super::widened::Widened;
use super::{Drift, Tolerance, limits, locate, onset};
use crate::fingerprint::{Distance, Dtype};
use crate::log::{NORM_BEFORE_CLIPPING, Phase, Role, Step, Unseen};
use crate::verdict::{Cause, Detail, Finding, Gap, Location, Observed};

/// Reordered arithmetic shows at once. After so many bit-identical steps, a first difference has another cause.
const MANY_STEPS: u64 = 4;
/// The logarithm of a ratio of norms that drift does not reach.
const OTHER_SCALE: f64 = 0.2;

pub struct Judge {
    pub setup: Setup,
    pub noise: Noise,
    tolerance: Option<Tolerance>,
    /// It takes every step of runs in float64, until something of them stays narrow.
    pub widened: Option<Widened>,
    /// The first thing that has stayed narrow in a widened run, and where that showed.
    narrow: Option<Location>,
    onset: Option<Onset>,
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
    /// Whether it has the size of rounding, as far as that is known.
    is_small: bool,
}

impl Judge {
    pub fn new(setup: Setup, tolerance: Option<Tolerance>) -> Self {
        Self {
            widened: (setup.is_widened && tolerance.is_none()).then(Widened::default),
            narrow: None,
            setup,
            noise: Noise::default(),
            tolerance,
            onset: None,
            identical_steps: 0,
            added_norms: HashMap::new(),
            unsized_change: None,
            divergence: None,
        }
    }

    /// Takes over the noise of the steps before the range, since their drift is no fault of the steps in it.
    pub fn go_on_from(&mut self, earlier: Self) {
        self.noise = earlier.noise;
        self.noise.forget_findings();
        self.widened = earlier.widened.map(Widened::after);
    }

    /// Takes what a recorder has noted in or before this step.
    pub fn see_unseen(&mut self, step: u64, unseen: &Unseen) {
        if let Some(epsilon) = unseen.narrow_dtype().and_then(Dtype::epsilon) {
            self.setup.epsilon = Some(self.setup.epsilon.unwrap_or(0.0).max(epsilon));
            let detail = Detail::StayedNarrow(unseen.clone());
            self.narrow.get_or_insert(Location::new(step, self.setup.rank, None, detail));
        }
    }

    /// Whether the one fixed limit of float64 holds.
    pub fn is_widened(&self) -> bool {
        self.widened.is_some() && self.narrow.is_none()
    }

    pub fn step(&mut self, alignment: &Alignment, steps: [&Step; 2], differences: &[Difference]) {
        if let (Some(widened), None, None) = (&mut self.widened, &self.narrow, &self.divergence) {
            self.divergence = widened.judge(self.setup.rank, alignment, steps, differences);
        } else if self.divergence.is_none() {
            self.judge(alignment, steps, differences);
            self.noise.remember(steps, differences.is_empty() && alignment.is_one_to_one);
        }
    }

    fn judge(&mut self, alignment: &Alignment, steps: [&Step; 2], differences: &[Difference]) {
        let reference = steps[0];
        for (fingerprint, slot) in reference.detail.iter().flatten().zip(&reference.layout.slots) {
            if slot.role == Role::Custom {
                self.added_norms.insert(slot.name.clone(), fingerprint.values.norm());
            }
        }
        if differences.is_empty() && alignment.splits.is_none() {
            self.identical_steps += u64::from(reference.number > 0);
            return;
        }
        let suspicions = self.noise.weigh(&self.setup, alignment, steps, differences);
        let rulings: Vec<_> = (0..)
            .zip(differences.iter().zip(&suspicions))
            .map(|(index, (difference, suspicion))| self.rule(difference, index == 0, alignment, suspicion))
            .collect();
        // A split may scale its gradients after accumulating them, so what the optimizer got decides.
        let may_scale_later = alignment.splits.is_some() && !clips_at_another_scale(steps);
        let counts = |difference: &Difference| {
            !may_scale_later
                || !matches!(difference, Difference::Bits(changed) if changed.slot.role == Role::Gradient)
        };
        let mut faults = (0..).zip(&rulings).filter_map(|(index, ruling)| match ruling {
            Ruling::Fault(reason) => Some((index, *reason)),
            _ => None,
        });
        let is_diverged = faults.clone().any(|(index, _)| counts(&differences[index]));
        let fault = faults.next().filter(|_| is_diverged);

        let culprit = fault.map(|(index, reason)| match reason {
            Reason::TooLarge { .. } => noise::culprit(index, differences, &suspicions),
            _ => noise::Culprit { index, is_singled_out: false, cause: None, since: None },
        });
        if self.onset.is_none() && culprit.as_ref().is_none_or(|culprit| culprit.index > 0) {
            let first = differences.first().zip(suspicions.first());
            self.onset = Some(self.onset_at(reference.number, first, alignment));
        }
        if let Some((culprit, (_, reason))) = culprit.zip(fault) {
            return self.diverge(reference.number, &differences[culprit.index], reason, culprit, &suspicions);
        }
        let is_unsized = |(difference, ruling): &(&Difference, Ruling)| {
            matches!(ruling, Ruling::Unsized) && counts(difference)
        };
        if let Some(slot) =
            differences.iter().zip(rulings).find(is_unsized).and_then(|(difference, _)| difference.slot())
        {
            self.unsized_change
                .get_or_insert_with(|| Gap::Unsized { step: reference.number, tensor: slot.name.clone() });
        }
    }

    /// The worst that the steps so far have shown.
    pub fn observed(&self, allows_rounding: bool) -> Observed {
        match (&self.divergence, &self.onset) {
            (Some(finding), _) => Observed::Fault(finding.clone()),
            _ if let (Some(_), Some(location)) = (&self.widened, self.narrow.clone()) => Observed::Rounding {
                onset: Finding { location, cause: Cause::StayedNarrow },
                is_allowed: allows_rounding,
            },
            _ if self.widened.is_some() => Observed::Equivalent,
            (None, Some(_)) if self.tolerance.is_some() => Observed::WithinTolerance,
            (None, Some(onset)) => {
                Observed::Rounding { onset: onset.finding.clone(), is_allowed: allows_rounding }
            }
            (None, None) => Observed::Nothing,
        }
    }

    pub fn drift(&self) -> Option<Drift> {
        let onset = self.onset.as_ref()?.finding.location.clone();
        let noise = Some(&self.noise).filter(|_| self.tolerance.is_none());
        Some(Drift {
            onset,
            largest: self.noise.drift(),
            too_large_from: noise.and_then(|noise| noise.blind_from),
            sensitivity: noise.and_then(|noise| noise.sensitivity),
            is_calibrated: noise.is_some_and(|noise| noise.is_calibrated),
        })
    }

    fn rule(
        &self,
        difference: &Difference,
        opens_step: bool,
        alignment: &Alignment,
        suspicion: &Suspicion,
    ) -> Ruling {
        let is_first = opens_step && self.onset.is_none() && alignment.splits.is_none();
        if suspicion.is_excused && !is_first && self.tolerance.is_none() {
            return Ruling::Rounding;
        }
        let Difference::Bits(changed) = difference else { return Ruling::Fault(Reason::Discrete) };
        let after_drift = self.onset.is_some();
        let (is_too_large, excess) = match self.tolerance {
            Some(tolerance) => {
                (limits::exceeds_tolerance(changed, tolerance), Reason::BeyondTolerance { after_drift })
            }
            None => (suspicion.is_fault(), Reason::TooLarge { after_drift }),
        };
        let has_culprit = (self.tolerance.is_none() && suspicion.own > 1.0)
            || (changed.peak.is_some() && changed.role.as_ref().is_some_and(locate::has_outlier));
        let is_unexplained = is_first && self.is_unexplained(changed, alignment, suspicion.epsilon);
        let is_lone = || Element::of(changed).is_some_and(|element| element.is_telling);
        let may_be_corrupt = opens_step && !after_drift && (self.tolerance.is_none() || is_too_large);
        // A widened run's inputs may inherit the rounding of its weights.
        let is_inherited = self.widened.is_some() && changed.slot.dtype.epsilon().is_some();
        if must_be_exact(changed, is_first) && !is_inherited {
            Ruling::Fault(Reason::Discrete)
        } else if may_be_corrupt
            && is_lone()
            && (is_unexplained || self.is_corrupt(changed, alignment, suspicion.epsilon))
        {
            Ruling::Fault(Reason::LoneElement)
        } else if is_too_large && (!changed.includes_ignored || has_culprit) {
            Ruling::Fault(excess)
        } else if is_unexplained {
            Ruling::Fault(Reason::Unexplained)
        } else if is_first && self.is_too_late(changed, alignment, suspicion.epsilon) {
            Ruling::Fault(Reason::Late(self.identical_steps))
        } else if is_too_large || !self.is_sized(changed, suspicion) {
            Ruling::Unsized
        } else {
            Ruling::Rounding
        }
    }

    /// A lone element is corruption if its change is large, or has no reason and is beyond its last place.
    fn is_corrupt(&self, changed: &Changed, alignment: &Alignment, epsilon: f64) -> bool {
        onset::is_large_lone_element(changed, epsilon)
            || (self.is_same_arithmetic(alignment) && !onset::is_in_last_places(changed, epsilon))
    }

    /// Only a rare tie can take many steps to show. Another machine may also pick another kernel for a new shape.
    fn is_too_late(&self, changed: &Changed, alignment: &Alignment, epsilon: f64) -> bool {
        let is_excused = onset::is_in_last_places(changed, epsilon)
            || (!self.is_same_arithmetic(alignment) && onset::keeps_its_norm(changed, epsilon));
        self.identical_steps >= MANY_STEPS && self.tolerance.is_none() && !is_excused
    }

    /// Added values have nothing to do with each other, so a large one could hide any change of a small one.
    /// Format 1 measures them together between check steps. That does if all of the change would be allowed in this one.
    fn is_sized(&self, changed: &Changed, suspicion: &Suspicion) -> bool {
        let Some(together) = changed.measure() else {
            // One kernel may return its attention map and another not. The gradients then show what norms do not.
            let is_flowing = matches!(changed.slot.role, Role::Activation | Role::ActivationGradient);
            return (is_flowing || suspicion.is_rerouted)
                && self.tolerance.is_none()
                && changed.norms.is_some();
        };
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
            None => {
                alone.distance.relative() <= limits::rounding_limit(suspicion.epsilon, self.noise.drift())
            }
        }
    }

    /// Whether even the smallest difference is suspect. The user's tolerance overrules that.
    fn is_same_arithmetic(&self, alignment: &Alignment) -> bool {
        self.setup.environments_match && alignment.splits.is_none() && self.tolerance.is_none()
    }

    /// Whether the same code ran on both sides. A script can change in ways that its header does
    /// not show, but that would have shown in its first steps, unless it is a tie in the optimizer.
    fn is_unexplained(&self, changed: &Changed, alignment: &Alignment, epsilon: f64) -> bool {
        let may_be_fused = self.identical_steps < MANY_STEPS
            && changed.slot.phase == Phase::Optimizer
            && onset::is_in_last_places(changed, epsilon)
            && Element::of(changed).is_none();
        let is_same_code = self.setup.config_is_complete || (self.is_late() && !may_be_fused);
        self.is_same_arithmetic(alignment)
            && (changed.slot.phase == Phase::Init || (self.setup.programs_match && is_same_code))
    }

    /// An optimizer's first step runs other code than the later ones, so two steps must have agreed.
    fn is_late(&self) -> bool {
        self.identical_steps >= 2
    }

    fn onset_at(&self, step: u64, first: Option<(&Difference, &Suspicion)>, alignment: &Alignment) -> Onset {
        let is_tie = matches!(first, Some((Difference::Bits(changed), suspicion)) if onset::is_in_last_places(changed, suspicion.epsilon));
        let is_suspect = self.is_same_arithmetic(alignment) && self.is_late() && !is_tie;
        let difference = first.map(|(difference, _)| difference);
        let location = match difference {
            Some(difference) => locate::location(step, self.setup.rank, difference, false),
            None => Location::new(step, self.setup.rank, Phase::Data, Detail::SplitOnly),
        };
        let cause = cause::of_rounding(difference, &self.setup, alignment.splits);
        let is_large =
            |(size, (_, suspicion)): (f64, (_, &Suspicion))| size > limits::at_onset(suspicion.epsilon);
        let is_small = !location.relative_l2.zip(first).is_some_and(is_large);
        Onset { finding: Finding { location, cause }, is_suspect, is_small }
    }

    fn diverge(
        &mut self,
        step: u64,
        difference: &Difference,
        reason: Reason,
        culprit: noise::Culprit,
        suspicions: &[Suspicion],
    ) {
        let after_drift = matches!(
            reason,
            Reason::TooLarge { after_drift: true } | Reason::BeyondTolerance { after_drift: true }
        );
        let step = culprit.since.unwrap_or(step);
        let mut location =
            locate::location(step, self.setup.rank, difference, after_drift && !culprit.is_singled_out);
        if suspicions[culprit.index].is_of_group && location.tensor.is_none() {
            location.group = difference.slot().map(|slot| slot.group.clone());
        }
        self.divergence = Some(match self.onset.take_if(|onset| onset.is_suspect) {
            Some(onset) if !onset.is_small => Finding { cause: Cause::BeyondRounding, ..onset.finding },
            Some(onset) => Finding { cause: Cause::SmallBeginning(location.into()), ..onset.finding },
            None => Finding { location, cause: cause::of_divergence(difference, reason, culprit.cause) },
        });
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

/// Rounding cannot change data, random state or a counter. It can change an index that was
/// computed, but only after it has changed a float.
fn must_be_exact(changed: &Changed, is_first: bool) -> bool {
    let slot = changed.slot;
    let is_integer = slot.dtype.epsilon().is_none();
    match &slot.role {
        _ if matches!(slot.phase, Phase::Data | Phase::Rng) => true,
        Role::State { state } => is_integer || state == "step",
        // A script may round its weights to integers for an export.
        _ if slot.phase == Phase::Final => is_integer && is_first,
        Role::Buffer | Role::Parameter | Role::Frozen | Role::Companion { .. } => is_integer,
        _ => is_integer && is_first,
    }
}
