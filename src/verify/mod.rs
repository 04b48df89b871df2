//! Says whether a change is safe, by three questions: the same bits, the same mathematics, and as accurate.

mod accuracy;
mod checkout;
mod runs;

use std::path::{Path, PathBuf};

use anyhow::Result;

pub use checkout::Checkout;
pub use runs::{Command, Runs};

use crate::compare::{Comparison, Errors, Options, compare_sets};
use crate::failure::Failure;
use crate::log::Reader;
use crate::verdict::{Cause, Evidence, Finding, Gap, Location, Observed, Outcome, Question, Verdict};
use accuracy::{Accuracy, Loss};

/// The logs of one command.
#[derive(Clone)]
pub struct Logs {
    pub real: PathBuf,
    pub widened: Result<PathBuf, Failure>,
    /// The widened run with the real run's masks of dropout.
    pub truth: Result<PathBuf, Failure>,
}

pub struct Verification {
    pub outcome: Outcome,
    /// The two real runs, as any comparison of them goes. There is none for one command.
    pub bits: Option<Comparison>,
    /// The two widened runs. There is none for one command, or if the bits are the same.
    pub mathematics: Option<Comparison>,
    pub accuracy: Option<Result<Measured, Failure>>,
    pub is_inference: bool,
}

/// What the errors against float64 have shown. Pairs hold the old command first.
pub struct Measured {
    /// A tensor that has lost precision.
    pub loss: Option<Finding>,
    /// A tensor that has done so, unless rounding has flipped a decision.
    pub doubt: Option<Location>,
    /// From this step on, weights and optimizer state carry the error of a flipped decision.
    pub flipped_at: Option<u64>,
    pub is_lower_precision: bool,
    /// The largest ratio of the new error to the old, in the first step.
    pub ratio: Option<f64>,
    pub typical: [Option<f64>; 2],
    /// The error of each output along the model.
    pub outputs: [Vec<(String, f64)>; 2],
    /// The new run's modules by the error that each adds, and its weights by the share of their change that is lost.
    pub modules: Vec<(String, f64)>,
    pub weights: Vec<(String, f64)>,
    pub steps: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Answer {
    Yes,
    No,
    Unknown,
}

impl Verification {
    /// For two real runs that need no others: they have the same bits, or give no verdict.
    pub fn of_bits(bits: Comparison) -> Self {
        Self {
            outcome: bits.outcome.clone(),
            bits: Some(bits),
            mathematics: None,
            accuracy: None,
            is_inference: false,
        }
    }

    pub fn of_one(logs: &Logs, options: &Options) -> Self {
        let accuracy = errors(logs, logs, options).map(|errors| measure(None, &errors, None));
        let mut evidence = Evidence::none(Question::IsHealthy);
        match &accuracy {
            Ok(measured) => {
                evidence.examined = measured.steps;
                evidence.observed = measured.loss.clone().map_or(Observed::Nothing, Observed::Fault);
                evidence.gaps = unseen(logs);
            }
            Err(failure) => evidence.failure = Some(failure.clone()),
        }
        let accuracy = Some(accuracy);
        Self { outcome: Outcome::of(evidence), bits: None, mathematics: None, accuracy, is_inference: false }
            .with_origin(logs)
    }

    pub fn of_two([old, new]: [&Logs; 2], options: &Options) -> Result<Self> {
        let bits = compare_real(&old.real, &new.real, options)?;
        if bits.outcome.is(Verdict::Identical) {
            return Ok(Self::of_bits(bits));
        }
        let strict = Options { allow_rounding: false, ..options.clone() };
        let mathematics = match (&old.widened, &new.widened) {
            (Ok(old), Ok(new)) => compare(old, new, &strict)?,
            (Err(failure), _) | (_, Err(failure)) => Comparison::failed(anyhow::anyhow!("{failure}")),
        };
        let accuracy = errors(old, new, options).and_then(|of_old| {
            let of_new = errors(new, old, options)?;
            Ok(measure(Some(&of_old), &of_new, Some(&mathematics)))
        });
        let outcome =
            decide(&bits.outcome, &mathematics.outcome, accuracy.as_ref().ok(), options.allow_rounding);
        let (bits, mathematics, accuracy) = (Some(bits), Some(mathematics), Some(accuracy));
        Ok(Self { outcome, bits, mathematics, accuracy, is_inference: false }.with_origin(new))
    }

    /// To the same bits, the same mathematics, and as accurate.
    pub fn answers(&self) -> [Answer; 3] {
        let is_identical = self.bits.as_ref().is_some_and(|bits| bits.outcome.is(Verdict::Identical));
        let bits = match &self.bits {
            _ if is_identical => return [Answer::Yes; 3],
            Some(bits) if bits.first_difference().is_some() => Answer::No,
            _ => Answer::Unknown,
        };
        let mathematics = match self.mathematics.as_ref().and_then(|own| own.outcome.verdict()) {
            Some(Verdict::Equivalent) => Answer::Yes,
            Some(Verdict::Diverged) => Answer::No,
            _ => Answer::Unknown,
        };
        let accuracy = match &self.accuracy {
            Some(Ok(measured)) if measured.loss.is_some() || measured.is_lower_precision => Answer::No,
            Some(Ok(Measured { doubt: None, .. })) => Answer::Yes,
            _ => Answer::Unknown,
        };
        [bits, mathematics, accuracy]
    }

    fn with_origin(mut self, logs: &Logs) -> Self {
        if self.outcome.location().is_some_and(|first| first.sources.is_empty())
            && let Ok(log) = Reader::open(&logs.real)
        {
            self.outcome.name_class(&log.header().code);
        }
        self
    }
}

/// Takes the outcomes of the real and of the widened runs.
fn decide(real: &Outcome, widened: &Outcome, accuracy: Option<&Measured>, allow_rounding: bool) -> Outcome {
    let revised = |outcome: &Outcome, observed: Observed| {
        Outcome::of(Evidence { observed, ..outcome.evidence().clone() })
    };
    match (accuracy, real.location()) {
        _ if widened.is(Verdict::Diverged) => widened.clone(),
        (Some(Measured { loss: Some(loss), .. }), _) => revised(real, Observed::Fault(loss.clone())),
        (Some(Measured { doubt: None, is_lower_precision: false, flipped_at, .. }), _)
            if widened.passed() =>
        {
            let mut outcome = widened.clone();
            outcome.add_gaps(flipped_at.map(Gap::AccuracyAfterFlip));
            outcome
        }
        (Some(Measured { is_lower_precision: true, .. }), Some(first)) if widened.passed() => {
            let onset = Finding { location: first.clone(), cause: Cause::LowerDtype };
            revised(widened, Observed::Rounding { onset, is_allowed: allow_rounding })
        }
        // An answer is unknown, so the real runs are all the evidence that there is.
        _ => {
            // Runs that are the same in float64 are no fault by what rounding has made of them.
            let is_excused = widened.passed() && accuracy.is_some() && !real.passed();
            let mut outcome = if is_excused { widened } else { real }.clone();
            let gap =
                Gap::Unanswered { is_allowed: allow_rounding && !is_excused, would_pass: real.passed() };
            outcome.revise(|evidence| evidence.gaps.insert(0, gap));
            outcome
        }
    }
}

fn compare(old: &Path, new: &Path, options: &Options) -> Result<Comparison> {
    compare_sets((old, Reader::open(old)?), (new, Reader::open(new)?), options)
}

/// Their bits may differ, so rounding is allowed.
fn compare_real(old: &Path, new: &Path, options: &Options) -> Result<Comparison> {
    compare(old, new, &Options { allow_rounding: true, ..options.clone() })
}

/// Against the command's own truth, or against the other's if that is the only one that is all float64.
fn errors(own: &Logs, other: &Logs, options: &Options) -> Result<Errors, Failure> {
    let is_wide = |logs: &&Logs| {
        let is_narrow = |gap: &Gap| matches!(gap, Gap::Unseen(unseen) if unseen.narrow_dtype().is_some());
        logs.truth.is_ok() && !unseen(logs).iter().any(is_narrow)
    };
    let truth =
        [own, other].into_iter().find(is_wide).or([own, other].into_iter().find(|logs| logs.truth.is_ok()));
    Ok(Errors::measure(&truth.unwrap_or(own).truth.clone()?, &own.real, &options.ignore)?)
}

/// What the recorder could not see of the truth, or could not widen.
fn unseen(logs: &Logs) -> Vec<Gap> {
    let Some(mut log) = logs.truth.as_ref().ok().and_then(|truth| Reader::open(truth).ok()) else {
        return Vec::new();
    };
    while let Ok(Some(_)) = log.next_step() {}
    log.unseen().iter().cloned().map(Gap::Unseen).collect()
}

fn measure(old: Option<&Errors>, new: &Errors, mathematics: Option<&Comparison>) -> Measured {
    let (old, new) = (old.map(Accuracy::new), Accuracy::new(new));
    let is_lower_precision = old.as_ref().is_some_and(|old| new.errors.epsilon > old.errors.epsilon);
    let (loss, ratio, flipped_at) = match old.as_ref().filter(|_| !is_lower_precision) {
        Some(old) => {
            let beside = new.against(old, mathematics.map_or(&[], |own| &own.pairing));
            (beside.loss, Some(beside.ratio), beside.flipped_at)
        }
        None => (new.clear_loss(), None, None),
    };
    let is_of_compiler =
        old.as_ref().is_some_and(|old| new.errors.real.compiled && !old.errors.real.compiled);
    let cause = if is_of_compiler { Cause::Compiler } else { Cause::LostPrecision };
    let (loss, doubt) = match loss {
        Some(Loss { location, is_certain: true }) => (Some(Finding { location, cause }), None),
        doubt => (None, doubt.map(|loss| loss.location)),
    };
    let outputs = |own: &Accuracy| own.outputs().map(|(name, error)| (name.into(), error)).collect();
    let steps = new.errors.tensors.chunk_by(|one, other| one.step == other.step).count() as u64;
    Measured {
        loss,
        doubt,
        flipped_at,
        is_lower_precision,
        ratio,
        typical: [old.as_ref().and_then(Accuracy::typical), new.typical()],
        outputs: [old.as_ref().map(outputs).unwrap_or_default(), outputs(&new)],
        modules: new.ranked_modules(),
        weights: new.ranked_weights(),
        steps,
    }
}
