//! What a comparison found.

use serde::Serialize;
use serde_json::Value;

use crate::log::import::UNDATED;
use crate::log::{Number, Phase};
use crate::trace::Trace;

/// The answer in one word.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    /// Every bit agrees.
    Identical,
    /// The runs differ as reordered floating-point arithmetic does.
    Rounding,
    /// The runs differ by no more than the user's tolerance.
    WithinTolerance,
    /// The runs differ by more, or in something discrete.
    Diverged,
    /// Of one run alone: nothing is wrong.
    Healthy,
    /// Of one run alone: something is wrong.
    Faulty,
    /// Something could not be compared.
    #[default]
    Incomplete,
}

/// The result of a comparison. Serialised, it is the JSON report.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Findings {
    /// The answer.
    pub verdict: Verdict,
    /// Whether the answer is a pass.
    pub passed: bool,
    /// How many processes the run had.
    pub ranks: Option<u32>,
    /// Not counting step 0.
    pub steps_compared: u64,
    /// Of those compared, step 0 included.
    pub steps_differing: u64,
    /// The first and last of the leading steps in which every bit agrees.
    pub identical_steps: Option<[u64; 2]>,
    /// Of a run checked alone: where to roll back to.
    pub last_healthy_step: Option<u64>,
    /// Weak evidence, which does not fail.
    pub warnings: Vec<Warning>,
    /// Of checkpoints: how many tensors they hold.
    pub tensors_compared: Option<usize>,
    /// Of checkpoints: the tensors that differ, or are not finite.
    pub tensors: Vec<String>,
    /// Of other tools' logs: the metrics that were compared or checked.
    pub metrics: Vec<String>,
    /// What was left out, and why.
    pub not_compared: Vec<String>,
    /// Where the runs diverged, or else where rounding began.
    pub first: Option<Location>,
    /// The likely reason for `first`.
    pub cause: Option<Cause>,
    /// How far the runs moved apart by rounding, before any divergence.
    pub drift: Option<Drift>,
    /// What differs in configuration and environment.
    pub differences: Vec<SettingDifference>,
    /// Why there is no verdict, or what broke off after one was reached.
    pub error: Option<String>,
    /// What the HTML page draws.
    #[serde(skip)]
    pub trace: Option<Box<Trace>>,
}

impl Findings {
    /// 0 for a pass, 1 for a difference, 2 for no verdict.
    pub fn exit_code(&self) -> u8 {
        match self.verdict {
            _ if self.passed => 0,
            Verdict::Incomplete => 2,
            _ => 1,
        }
    }

    /// Says of which node of a file these findings are.
    pub fn name_node(&mut self, host: Option<&str>) {
        let texts = self.first.iter_mut().map(|first| &mut first.text).chain(&mut self.error);
        texts.zip(host.into_iter().cycle()).for_each(|(text, host)| *text = format!("on {host}, {text}"));
    }

    /// No verdict, because of `error`.
    pub fn failed(error: &anyhow::Error) -> Self {
        Self { error: Some(format!("{error:#}")), ..Self::default() }
    }
}

/// The first of `count` warnings of one kind.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Warning {
    pub kind: &'static str,
    pub step: Option<u64>,
    pub text: String,
    pub count: u64,
}

impl Warning {
    /// Follows the name in the only warning that a comparison gives.
    pub const ON_BOTH_SIDES: &str = " is NaN or infinite on both sides: the runs agree, but both are broken";

    /// Keeps the first warning of each kind, and counts the rest.
    pub fn add(warnings: &mut Vec<Self>, kind: &'static str, step: u64, text: String) {
        let step = dated(step);
        match warnings.iter_mut().find(|warning| warning.kind == kind) {
            Some(first) if step < first.step => *first = Self { kind, step, text, count: first.count + 1 },
            Some(first) => first.count += 1,
            None => warnings.push(Self { kind, step, text, count: 1 }),
        }
    }

    pub(super) fn non_finite_on_both_sides(warnings: &mut Vec<Self>, step: u64, name: &str) {
        let text = format!("{name}{}", Self::ON_BOTH_SIDES);
        Self::add(warnings, "non-finite", step, text);
    }
}

fn dated(step: u64) -> Option<u64> {
    (step != UNDATED).then_some(step)
}

fn serialize_step<S: serde::Serializer>(step: &u64, serializer: S) -> Result<S::Ok, S::Error> {
    dated(*step).serialize(serializer)
}

/// One difference between two runs.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Location {
    /// [`UNDATED`], and null in JSON, for a mean over the whole run.
    #[serde(serialize_with = "serialize_step")]
    pub step: u64,
    pub rank: u32,
    pub microbatch: Option<u32>,
    /// Most other tools' logs do not tell.
    pub phase: Option<Phase>,
    pub group: Option<String>,
    /// Unknown only when every tensor of a role had already drifted.
    pub tensor: Option<String>,
    /// The index of the only element that changed.
    pub element: Option<Vec<u64>>,
    /// The only bit of that element that changed, counting from the least significant.
    pub bit: Option<u32>,
    pub old: Option<Number>,
    pub new: Option<Number>,
    /// An estimate of ‖run − reference‖ / ‖reference‖, if that is finite.
    pub relative_l2: Option<f64>,
    /// Whether `relative_l2` describes this tensor or, between check steps, its whole role.
    pub measured_over: Option<Scope>,
    /// Whether `relative_l2` is too small for the sketch to measure.
    pub below_resolution: bool,
    pub operator: Option<String>,
    /// The difference in words.
    pub text: String,
}

impl Location {
    /// A place in a phase, with nothing else known.
    pub fn new(step: u64, rank: u32, phase: impl Into<Option<Phase>>, text: String) -> Self {
        Self {
            step,
            rank,
            microbatch: None,
            phase: phase.into(),
            group: None,
            tensor: None,
            element: None,
            bit: None,
            old: None,
            new: None,
            relative_l2: None,
            measured_over: None,
            below_resolution: false,
            operator: None,
            text,
        }
    }

    /// Sorts locations of different ranks by when they happened.
    pub fn moment(&self) -> impl Ord + use<> {
        (self.step, self.microbatch.unwrap_or(u32::MAX), self.phase)
    }
}

/// What a distance was measured over.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Scope {
    Tensor,
    Role,
}

/// The likely reason for a difference.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Cause {
    pub kind: CauseKind,
    pub text: String,
}

/// The kinds of reason.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum CauseKind {
    Corruption,
    Rounding,
    Init,
    Data,
    Rng,
    Hyperparameter,
    LossWeighting,
    BatchStatistics,
    NonFinite,
    Unknown,
}

/// The course of a rounding difference.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Drift {
    /// Where it began.
    pub onset: Location,
    /// The largest relative L2 distance of any role that was accepted as rounding.
    pub largest: f64,
    /// From this step on, only gross faults stand out above the drift.
    pub too_large_from: Option<u64>,
}

/// A setting that differs between the two headers. A side that lacks it has null.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct SettingDifference {
    /// `config` or `environment`.
    pub section: &'static str,
    pub name: String,
    pub reference: Value,
    pub run: Value,
}
