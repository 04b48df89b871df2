//! The JSON report, which is one flat view of every command's result.
//!
//! Programs depend on it: fields and values may be added, and are never removed.

use serde::Serialize;
use serde_json::Value;

use super::wording::{self, Remedies};
use crate::compare::{Agreement, Drift, Sensitivity};
use crate::log::import::UNDATED;
use crate::log::tokens::{Token, TokenCount};
use crate::log::{Number, Phase, Settings, to_settings};
use crate::verdict::{
    Cause, CauseKind, Detail, Location, Outcome, Paired, Scope, SettingDifference, Size, Verdict, Warnings,
};

const SCHEMA: u32 = 1;

/// `docs/verdicts.md` explains each field. A field that does not apply to a command is null or empty.
#[derive(Clone, Debug, Default, Serialize)]
pub struct View {
    pub verdict: Option<Verdict>,
    pub passed: bool,
    pub ranks: Option<u32>,
    pub steps_compared: u64,
    pub steps_differing: u64,
    pub identical_steps: Option<[u64; 2]>,
    pub last_healthy_step: Option<u64>,
    pub warnings: Vec<WarningView>,
    pub tensors_compared: Option<usize>,
    pub tensors: Vec<String>,
    pub rows: Vec<Value>,
    pub metrics: Vec<String>,
    pub pairing: Vec<Paired>,
    pub same_samples: Option<bool>,
    pub tokens: Option<TokenCount>,
    pub not_compared: Vec<String>,
    pub first: Option<LocationView>,
    pub cause: Option<CauseView>,
    pub drift: Option<DriftView>,
    pub agreement: Option<Agreement>,
    pub differences: Vec<SettingDifference>,
    pub error: Option<String>,
    pub run: Value,
    pub verify: Value,
    pub bisect: Value,
    pub range: Value,
    pub guard: Value,
    pub sampler: Value,
    pub next: Option<String>,
    pub outliers: Value,
    pub camps: Value,
    pub incomplete: Value,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct LocationView {
    /// It is null for a mean over the whole run.
    pub step: Option<u64>,
    pub rank: Option<u32>,
    pub microbatch: Option<u32>,
    pub phase: Option<Phase>,
    pub group: Option<String>,
    pub tensor: Option<String>,
    pub tensor_in_run: Option<String>,
    pub module_class: Option<String>,
    pub token: Option<Token>,
    pub element: Option<Vec<u64>>,
    pub bit: Option<u32>,
    pub old: Option<Number>,
    pub new: Option<Number>,
    pub relative_l2: Option<f64>,
    pub measured_over: Option<Scope>,
    pub below_resolution: bool,
    pub operator: Option<String>,
    pub source: Option<String>,
    pub host: Option<String>,
    pub device: Option<String>,
    pub text: String,
}

#[derive(Clone, Debug, Serialize)]
pub struct CauseView {
    pub kind: CauseKind,
    pub text: String,
}

#[derive(Clone, Debug, Serialize)]
pub struct DriftView {
    pub onset: LocationView,
    pub largest: f64,
    pub too_large_from: Option<u64>,
    pub smallest_fault: Option<Sensitivity>,
    pub calibrated: bool,
}

#[derive(Clone, Debug, Serialize)]
pub struct WarningView {
    pub kind: &'static str,
    pub step: Option<u64>,
    pub text: String,
    pub count: u64,
}

impl View {
    /// The fields that follow from an outcome alone.
    pub(super) fn new(outcome: &Outcome, remedies: Remedies) -> Self {
        let evidence = outcome.evidence();
        let mut not_compared = Vec::new();
        for item in evidence.gaps.iter().filter_map(|gap| wording::left_out(gap, evidence.question)) {
            if !not_compared.contains(&item) {
                not_compared.push(item);
            }
        }
        Self {
            verdict: outcome.verdict(),
            passed: outcome.passed(),
            not_compared,
            first: outcome.location().map(LocationView::from),
            cause: outcome.finding().map(|finding| CauseView::from(&finding.cause)),
            error: wording::obstacle(outcome, remedies),
            ..Self::default()
        }
    }
}

impl From<&Location> for LocationView {
    fn from(location: &Location) -> Self {
        let operator = location.operator.as_ref();
        let mismatch = if let Detail::Mismatch(mismatch) = &location.detail { Some(mismatch) } else { None };
        Self {
            step: dated(location.step),
            rank: location.is_rank_known.then_some(location.rank),
            microbatch: location.microbatch,
            phase: location.phase,
            group: location.group.clone(),
            tensor: location.tensor.clone(),
            tensor_in_run: location.in_run.clone(),
            module_class: location.class.clone(),
            token: match &location.detail {
                Detail::Rows(difference) => difference.token,
                Detail::OtherTokens { token, .. } => *token,
                _ => None,
            },
            element: location.element.clone(),
            bit: location.bit,
            old: location.old,
            new: location.new,
            relative_l2: location.relative_l2,
            measured_over: location.measured_over,
            below_resolution: matches!(&location.detail, Detail::Values(change) if matches!(change.size, Size::BelowResolution(_))),
            operator: operator.map(|(name, node)| super::bisection::in_node(name, node.as_deref())),
            source: mismatch
                .and_then(|own| own.source.clone())
                .or(location.sources.first().map(|(_, line)| line.clone())),
            host: None,
            device: mismatch.map(|mismatch| mismatch.device.clone()),
            text: wording::location(location),
        }
    }
}

impl From<&Cause> for CauseView {
    fn from(cause: &Cause) -> Self {
        Self { kind: cause.kind(), text: wording::cause(cause) }
    }
}

impl From<&Drift> for DriftView {
    fn from(drift: &Drift) -> Self {
        Self {
            onset: (&drift.onset).into(),
            largest: drift.largest,
            too_large_from: drift.too_large_from,
            smallest_fault: drift.sensitivity,
            calibrated: drift.is_calibrated,
        }
    }
}

pub(super) fn warnings(warnings: &Warnings) -> Vec<WarningView> {
    let views = warnings.0.iter().map(|warning| WarningView {
        kind: warning.concern.kind(),
        step: dated(warning.step),
        text: wording::concern(&warning.concern),
        count: warning.count,
    });
    views.collect()
}

fn dated(step: u64) -> Option<u64> {
    (step != UNDATED).then_some(step)
}

/// One line: the schema's number, then these fields.
pub(super) fn to_json(fields: &impl Serialize) -> String {
    let mut object = Settings::from_iter([("schema".into(), SCHEMA.into())]);
    object.extend(to_settings(fields).unwrap_or_default());
    super::escape::json(&Value::Object(object).to_string()) + "\n"
}
