//! The JSON report. Programs depend on it: fields and values may be added, never removed.

use serde::Serialize;
use serde_json::{Value, json};

use super::Report;
use crate::compare::Findings;
use crate::log::{Number, Settings, to_settings};

const SCHEMA: u32 = 1;

pub fn fields(report: &Report) -> Settings {
    let nothing_compared = Findings { passed: true, ..Findings::default() };
    let mut fields = to_settings(report.findings.as_ref().unwrap_or(&nothing_compared)).unwrap_or_default();
    if report.findings.is_none() {
        fields.insert("verdict".into(), Value::Null);
    }
    let run = report.run.as_ref().map(|run| {
        let [first_loss, last_loss] = [0, 1].map(|end| run.losses.map(|losses| Number(losses[end])));
        let log = run.log.as_ref().map(|path| path.to_string_lossy());
        json!({"steps": run.steps, "first_loss": first_loss, "last_loss": last_loss, "log": log, "notes": run.notes,
            "warnings": run.warnings,
            "device": run.device,
            "step_ms": run.timing.map(|timing| timing.step_ms),
            "samples_per_second": run.timing.map(|timing| timing.samples_per_second)})
    });
    fields.insert("run".into(), json!(run));
    fields.insert("bisect".into(), serde_json::to_value(&report.bisection).unwrap_or_default());
    fields.insert("range".into(), json!(report.range));
    fields.insert("next".into(), json!(report.next.as_ref().map(|next| &next.command)));
    let vote = json!(report.vote);
    fields.extend(["outliers", "camps", "incomplete"].map(|field| (field.into(), vote[field].clone())));
    fields
}

/// One line: the schema's number, then these fields.
pub fn object(fields: &impl Serialize) -> String {
    let mut object = Settings::from_iter([("schema".into(), SCHEMA.into())]);
    object.extend(to_settings(fields).unwrap_or_default());
    super::escape::json(&Value::Object(object).to_string()) + "\n"
}
