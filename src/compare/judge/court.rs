//! Keeps what the rulings on one step after another come to.

use super::exact::Exact;
use super::rounding::{self, Rounding};
use super::rulings::{Named, Rulings};
use super::widened::Widened;
use super::{Judge, Past};
use crate::compare::evidence::{Item, PairedStep};
use crate::compare::explain::plain;
use crate::compare::setup::{COMPUTE_DTYPE, Setup};
use crate::compare::tokens::{Compared, Limits};
use crate::compare::{Comparison, Drift, Options, Sensitivity};
use crate::fingerprint::Dtype;
use crate::log::{Phase, Unseen};
use crate::verdict::{Cause, Detail, Evidence, Finding, Gap, Location, Names, Observed};

/// All that has been ruled so far. Only it holds a comparison's fault.
pub struct Court {
    pub setup: Setup,
    options: Options,
    judge: Box<dyn Judge>,
    /// It has judged a widened run until this stayed narrow there.
    narrow: Option<(Location, Box<dyn Judge>)>,
    past: Past,
    /// The first difference, and whether whatever diverges later must have begun with it.
    onset: Option<(Finding, bool)>,
    fault: Option<Finding>,
    unverified: Option<Gap>,
    /// Whether a step with differences has passed.
    has_verified: bool,
    has_given_up: bool,
    steps_verified: u64,
    largest: f64,
    reshaped: Names,
    /// The limit under which the pooled tokens of an inference have passed.
    pool_limit: Option<Sensitivity>,
}

impl Court {
    pub fn new(setup: Setup, options: &Options) -> Self {
        Self {
            judge: match options.tolerance {
                Some(tolerance) => Box::new(tolerance),
                None if setup.is_widened => Box::<Widened>::default(),
                None => Box::<Rounding>::default(),
            },
            setup,
            options: options.clone(),
            narrow: None,
            past: Past::default(),
            onset: None,
            fault: None,
            unverified: None,
            has_verified: false,
            has_given_up: false,
            steps_verified: 0,
            largest: 0.0,
            reshaped: Names::default(),
            pool_limit: None,
        }
    }

    /// Drops what the steps before `--steps` have shown, but for how far rounding has grown in them.
    pub fn begin_range(&mut self) {
        let earlier = std::mem::replace(self, Self::new(self.setup.clone(), &self.options));
        if earlier.fault.is_none() || earlier.narrow.is_some() {
            let past = Past { has_differed: earlier.past.has_differed, ..Past::default() };
            (self.judge, self.narrow, self.past) = (earlier.judge, earlier.narrow, past);
        }
    }

    /// Takes what a recorder has noted in or before this step.
    pub fn see_unseen(&mut self, step: u64, unseen: &Unseen) {
        let Some(epsilon) = unseen.narrow_dtype().and_then(Dtype::epsilon) else { return };
        self.setup.epsilon = Some(self.setup.epsilon.unwrap_or(0.0).max(epsilon));
        if self.is_widened() {
            let location = Location::new(step, self.setup.rank, None, Detail::StayedNarrow(unseen.clone()));
            self.narrow = Some((location, std::mem::replace(&mut self.judge, Box::new(Rounding::default()))));
            self.past.identical_steps = 0;
        }
    }

    /// Whether the one fixed limit of float64 holds.
    pub fn is_widened(&self) -> bool {
        self.setup.is_widened && self.narrow.is_none() && self.options.tolerance.is_none()
    }

    /// Whether even rounding fails the run.
    pub fn is_strict(&self) -> bool {
        !self.options.allow_rounding && self.options.tolerance.is_none() && !self.is_widened()
    }

    pub fn fault(&self) -> Option<&Finding> {
        self.fault.as_ref()
    }

    /// Takes a better account of why the run has failed.
    pub fn restate(&mut self, finding: Finding) {
        self.fault = Some(finding);
    }

    pub fn steps_verified(&self) -> u64 {
        self.steps_verified
    }

    /// The largest relative distance of any role in the steps that have passed.
    pub fn drift(&self) -> f64 {
        self.largest
    }

    pub fn gradient_limit(&self) -> Option<f64> {
        self.judge.gradient_limit()
    }

    pub fn limits_of_rows(&self) -> Limits {
        match self.options.tolerance {
            Some(tolerance) => Limits::exact(tolerance.relative),
            None if self.is_widened() => Limits::WIDENED,
            None => {
                Limits::of_dtype(self.setup.epsilon.unwrap_or(f32::EPSILON.into())).after_drift(self.largest)
            }
        }
    }

    /// Until training has moved the weights apart, a token's rows can convict by themselves.
    pub fn has_same_weights(&self) -> bool {
        !self.past.has_differed
    }

    /// Takes what the tokens of an inference have shown, over so many `steps` of the reference, `from` this one on.
    pub fn rule_on_pool(&mut self, from: u64, steps: u64, compared: Result<&Compared, Finding>) {
        if self.fault.is_some() {
            return;
        }
        let compared = match compared {
            Ok(compared) => compared,
            Err(other_data) => return self.fault = Some(other_data),
        };
        match (self.lower_precision(from), compared.difference.clone()) {
            (Some(lower), _) => return self.fault = Some(lower),
            (_, Some(difference)) if difference.is_certain => return self.fault = Some(difference.into()),
            (_, Some(doubt)) => {
                let first = Finding::from(doubt).location.into();
                self.unverified.get_or_insert(Gap::Unverified { first, is_allowed: false });
            }
            _ => self.steps_verified += steps,
        }
        self.largest = self.largest.max(compared.largest);
        self.pool_limit = Some(Sensitivity::of(from, false, 0.0, self.limits_of_rows().single, false));
        if !self.is_widened() {
            let location = Location::new(from, self.setup.rank, Phase::Data, Detail::Rearranged);
            self.onset.get_or_insert((
                Finding { location, cause: plain::of_rounding(None, &self.setup, None) },
                false,
            ));
        }
    }

    /// `first_left_out` is the first of the steps just before this one that a log has left out.
    pub fn rule(&mut self, step: &PairedStep, first_left_out: Option<u64>) {
        let first = step.differences().next();
        if self.fault.is_some() {
            return;
        } else if first.is_none() && step.splits.is_none() {
            self.past.identical_steps += u64::from(step.number > 0 && !self.past.has_differed);
            return self.count_verified(step);
        }
        let is_too_thin = matches!(first, Some(Item::Sum(..)))
            || (first_left_out.is_some() && self.options.tolerance.is_none());
        let judge: &mut dyn Judge =
            if is_too_thin { &mut Exact { first_left_out } } else { &mut *self.judge };
        let rulings = Rulings::new(step, judge.weigh(step, &self.setup, &self.past));
        // Other bits fail a strict run, and until a step has passed nothing speaks for rounding.
        let named = rulings.name(self.is_strict() && !self.has_verified && !self.past.is_unverified);
        if self.onset.is_none()
            && !self.is_widened()
            && !named.as_ref().is_some_and(Named::is_first_and_fault)
        {
            self.onset = Some(self.onset_of(step, first));
        }
        rulings.reshaped().for_each(|name| self.reshaped.add(name));
        self.past.has_differed = true;
        match named {
            Some(Named { location, cause: Some(cause), .. }) => {
                self.convict(step, Finding { location, cause })
            }
            _ if let Some(finding) = self.lower_precision(step.number) => self.fault = Some(finding),
            // Sizes are no longer judged, so the step has neither passed nor a doubt of its own.
            _ if self.past.is_unverified => {}
            Some(named) => self.doubt(named),
            None => {
                self.has_verified = true;
                self.largest = self.largest.max(rulings.largest_distance());
                self.count_verified(step);
            }
        }
    }

    fn count_verified(&mut self, step: &PairedStep) {
        if !self.past.is_unverified {
            self.steps_verified += u64::from(step.number > 0 && !step.steps()[0].is_final());
            self.judge.count_verified(step);
        }
    }

    fn onset_of(&self, step: &PairedStep, first: Option<&Item>) -> (Finding, bool) {
        let is_rearranged = step.is_forward_unseen && step.steps().iter().all(|own| own.tokens.is_some());
        let of_data = if is_rearranged { Detail::Rearranged } else { Detail::SplitOnly };
        let location = first
            .filter(|_| !is_rearranged)
            .map_or(Location::new(step.number, step.rank, Phase::Data, of_data), |item| {
                step.locate(item, true)
            });
        let is_suspect = self.options.tolerance.is_none()
            && first.is_some_and(|item| rounding::is_suspect(item, step, &self.setup, &self.past));
        (
            Finding {
                location: Location { is_rank_known: step.logged[1].len() == 1, ..location },
                cause: plain::of_rounding(first, &self.setup, step.splits.filter(|_| !is_rearranged)),
            },
            is_suspect,
        )
    }

    fn convict(&mut self, step: &PairedStep, Finding { location, cause }: Finding) {
        if matches!(cause, Cause::NotRecorded { .. }) && !self.is_strict() {
            self.give_up(Gap::TooThinToSize { step: step.number });
        } else if self.setup.has_older_recorder && may_be_seen_otherwise(step, &location) {
            self.give_up(Gap::OlderRecorder { step: step.number, tensor: location.tensor });
        } else if let Some(lower) = self.lower_precision(step.number).filter(|_| {
            matches!(location.detail, Detail::Values(_) | Detail::Rows(_))
                && location.phase > Some(Phase::Rng)
        }) {
            self.fault = Some(lower);
        } else if let Some(rows) =
            step.first_by_token.as_ref().filter(|rows| says_more(&rows.location, &location, step))
        {
            self.fault = Some(rows.clone());
        } else {
            self.fault = Some(match self.onset.take_if(|(_, is_suspect)| *is_suspect) {
                Some((onset, _)) => Finding { cause: Cause::SmallBeginning(location.into()), ..onset },
                None => Finding { location, cause },
            });
        }
    }

    /// The logs cannot be compared from here on, so what has differed is no rounding either.
    fn give_up(&mut self, gap: Gap) {
        (self.onset, self.past.is_unverified, self.has_given_up) = (None, true, true);
        self.unverified.get_or_insert(gap);
    }

    pub fn has_given_up(&self) -> bool {
        self.has_given_up
    }

    /// A coarser dtype is a difference, whether or not the logs hold a tensor that has it.
    fn lower_precision(&self, step: u64) -> Option<Finding> {
        let dtypes =
            self.setup.lower_precision.clone().filter(|_| step > 0 && self.options.tolerance.is_none())?;
        let location =
            Location::new(step, self.setup.rank, Phase::Forward, Detail::Setting(dtypes.map(Some)));
        Some(Finding {
            location: Location { tensor: Some(COMPUTE_DTYPE.into()), ..location },
            cause: Cause::LowerPrecision,
        })
    }

    fn doubt(&mut self, Named { location, is_unsized, .. }: Named) {
        let (step, steps_verified) = (location.step, self.steps_verified);
        let is_allowed = self.options.allow_drift && self.has_verified;
        let tensor = location.tensor.clone().unwrap_or_default();
        let gap = if is_unsized && self.setup.lacks_norms {
            Gap::OlderRecorder { step, tensor: Some(tensor) }
        } else if is_unsized {
            Gap::Unsized { step, tensor }
        } else if self.is_widened() {
            Gap::Chaotic { step, tensor, steps_verified, is_allowed }
        } else {
            Gap::Unverified { first: location.into(), is_allowed }
        };
        self.past.is_unverified |= !is_unsized;
        self.unverified.get_or_insert(gap);
    }

    /// Adds what has been ruled to the `evidence`, and what has been measured to the `comparison`.
    pub fn conclude(self, evidence: &mut Evidence, comparison: &mut Comparison) {
        let (onset, is_allowed) =
            (self.onset.as_ref().map(|(onset, _)| onset.clone()), self.options.allow_rounding);
        comparison.drift = onset.as_ref().map(|onset| Drift {
            onset: onset.location.clone(),
            largest: self.largest,
            too_large_from: if let Some(Gap::Unverified { first, .. }) = &self.unverified {
                Some(first.step)
            } else {
                None
            },
            sensitivity: None,
            is_calibrated: false,
        });
        evidence.observed = match (&self.fault, &self.narrow, onset) {
            (Some(fault), ..) => Observed::Fault(fault.clone()),
            _ if self.has_given_up() => Observed::Nothing,
            (_, Some((location, _)), _) => Observed::Rounding {
                onset: Finding { location: location.clone(), cause: Cause::StayedNarrow },
                is_allowed,
            },
            _ if self.is_widened() => Observed::Equivalent,
            (.., Some(_)) if self.options.tolerance.is_some() => Observed::WithinTolerance,
            (.., Some(onset)) => Observed::Rounding { onset, is_allowed },
            (.., None) => Observed::Nothing,
        };
        let mut gaps = Vec::from_iter(self.unverified);
        for judge in self.narrow.iter().map(|(_, judge)| judge).chain([&self.judge]) {
            judge.report(comparison, &mut gaps);
        }
        if let Some(agreement) = &mut comparison.agreement {
            agreement.steps_verified = self.steps_verified;
            agreement.largest = agreement.largest.max(self.pool_limit.map_or(0.0, |_| self.largest));
        }
        comparison
            .drift
            .iter_mut()
            .for_each(|drift| drift.sensitivity = self.pool_limit.or(drift.sensitivity));
        gaps.extend(self.reshaped.into_gap(Gap::Reshaped));
        let (blocking, listed) = gaps.into_iter().partition::<Vec<_>, _>(Gap::withholds_pass);
        evidence.gaps.splice(0..0, blocking);
        evidence.gaps.extend(listed);
        comparison.differences = self.setup.differences;
    }
}

/// An older recorder saw other tensors, other microbatches and other shards, but the same values in what it saw alike.
fn may_be_seen_otherwise(step: &PairedStep, location: &Location) -> bool {
    let is_of_values =
        matches!(location.detail, Detail::Values(_) | Detail::Sum(..) | Detail::Setting([Some(_), Some(_)]));
    !is_of_values || step.splits.is_some() || !step.steps()[1].layout.parts.is_empty()
}

/// Whether the rows tell where a gradient's fault began, or which tokens of an output have it.
fn says_more(rows: &Location, named: &Location, step: &PairedStep) -> bool {
    let is_earlier = step.is_forward_unseen && named.phase >= Some(Phase::Backward);
    matches!(named.detail, Detail::Values(_))
        && (is_earlier || (named.tensor == rows.tensor && named.element.is_none()))
}
