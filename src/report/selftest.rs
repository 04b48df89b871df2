//! The report on a machine's own test.

use serde_json::{Value, json};

use super::wording::{self, Remedies};
use super::{Case, Document, Report, View, view};
use crate::compare::Comparison;
use crate::verdict::{Evidence, Outcome, Question};

/// One model's run on one device.
pub struct MachineCheck {
    pub device: String,
    pub model: &'static str,
    pub against: Against,
    pub comparison: Comparison,
    /// The `run` field of that run's own JSON report.
    pub run: Value,
}

/// What a run was held to.
#[derive(Clone, Copy)]
pub enum Against {
    Golden,
    GoldenOfCpu,
    FirstRun,
}

impl Document {
    pub fn of_selftest(checks: &[MachineCheck]) -> Self {
        let outcomes = checks.iter().map(|check| check.comparison.outcome.clone());
        let merged = outcomes.reduce(|mut all, other| {
            all.merge(other);
            all
        });
        let mut outcome = merged.unwrap_or_else(|| Outcome::of(Evidence::none(Question::IsHealthy)));
        outcome.revise(|evidence| evidence.question = Question::IsHealthy);
        let mut report = Report::new(&outcome, Remedies { can_choose_steps: false });
        report.headline = format!(": {} checks", checks.len());
        report.summary.clear();

        let mut listed = Vec::new();
        for MachineCheck { device, model, against, comparison, run } in checks {
            let against = match against {
                Against::Golden => "the golden log",
                Against::GoldenOfCpu => "the CPU's golden log",
                Against::FirstRun => "its own first run",
            };
            let view = View { run: run.clone(), ..Report::of_comparison(comparison).view };
            let (name, exit_code) =
                (format!("{model} on {device} against {against}"), comparison.outcome.exit_code());
            let text = line(&name, &comparison.outcome, &view);
            report.summary.push(text.clone());
            report.cases.push(Case { name, exit_code, text });
            let view: Value = view::to_json(&view).parse().unwrap_or_default();
            listed.push(json!({"device": device, "model": model, "against": against, "exit_code": exit_code, "report": view}));
        }
        if outcome.passed() {
            (report.view.first, report.view.cause) = (None, None);
        }
        let View { verdict, passed, first, cause, error, .. } = &report.view;
        let fields = json!({"verdict": verdict, "passed": passed, "first": first, "cause": cause, "error": error, "checks": listed});
        Self::of_report(report, view::to_json(&fields))
    }
}

fn line(name: &str, outcome: &Outcome, view: &View) -> String {
    let detail = match (outcome.location(), &view.error) {
        (Some(first), _) if outcome.failed() => {
            format!(" at step {}: {}", first.step, wording::location(first))
        }
        (_, Some(error)) => format!(": {error}"),
        _ => String::new(),
    };
    let mark = if outcome.passed() { "ok    " } else { "FAILED" };
    let verdict = outcome.verdict().map_or("", wording::verdict).to_lowercase();
    format!("{mark} {name}: {verdict}{detail}")
}
