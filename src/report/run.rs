//! The report on a live run.

use serde_json::json;

use super::wording::{self, Remedies, steps};
use super::{Document, Report, indented};
use crate::compare::Comparison;
use crate::log::{Attempt, Number, Width};
use crate::session::{Judgement, Kept, Replacement, Run, RunFacts};

impl Report {
    pub fn outcome_as_json(outcome: &crate::verdict::Outcome) -> String {
        super::view::to_json(&super::View::new(outcome, Remedies { can_choose_steps: true }))
    }

    pub fn of_run(Run { facts, judgement }: &Run) -> Self {
        let mut report = match judgement {
            Judgement::Compared(comparison) => Self::of_comparison(comparison),
            Judgement::Checked(check) => Self::of_check(check),
            Judgement::Recorded(outcome) => {
                let mut report = Self::new(outcome, Remedies { can_choose_steps: false });
                report.view.not_compared.clear();
                report
            }
        };
        let unseen: Vec<_> = facts.unseen.iter().map(wording::unseen).collect();
        let [first_loss, last_loss] = [0, 1].map(|end| facts.losses.map(|losses| Number(losses[end])));
        let against_old = match &facts.replacement {
            Some(Replacement::Done(comparison)) => Some(Self::of_replacement(comparison)),
            _ => None,
        };
        report.view.run = json!({
            "steps": facts.steps,
            "first_loss": first_loss,
            "last_loss": last_loss,
            "log": facts.log.as_ref().map(|path| path.to_string_lossy()),
            "unchanged": matches!(facts.replacement, Some(Replacement::Needless)),
            "replaced": against_old.as_ref().map(|report| &report.view),
            "restarts": facts.attempts.iter().map(|attempt| attempt.resumed_from).collect::<Vec<_>>(),
            "notes": unseen,
            "warnings": facts.warnings,
            "device": facts.device,
            "step_ms": facts.timing.map(|timing| timing.step_ms),
            "samples_per_second": facts.timing.map(|timing| timing.samples_per_second),
        });

        let has_verdict = judgement.outcome().verdict().is_some();
        report.body.extend(facts.warnings.iter().map(|warning| format!("Warning: {warning}")));
        report.body.extend(what_ran(facts, has_verdict));
        report.warnings.extend(facts.warnings.iter().map(|warning| format!("Warning: {warning}")));
        if let Some(against_old) = against_old {
            report.body.push("With the old log as the reference:".into());
            report.body.extend(indented(Document::from(against_old).lines));
        }
        if let Some(Attempt { number, resumed_from, .. }) = facts.attempts.last() {
            report.body.push(format!(
                "  The run took {number} attempts, and the last resumed from step {resumed_from}."
            ));
        }
        if facts.kept == Some(Kept::Faulty) {
            report.body.push("  The old log stays as it was, since the run is faulty.".into());
        }
        if facts.awaits_other_ranks {
            report
                .body
                .push("  It replaces the old log once the ranks of all launchers have finished well.".into());
        }
        if let Some((timing, device)) = facts.timing.zip(facts.device.as_ref()) {
            let [step_ms, speed] = [timing.step_ms, timing.samples_per_second].map(Number);
            report.body.push(format!("{step_ms:.3} ms a step and {speed:.3} samples a second on {device}"));
        }
        if !has_verdict {
            if let Some(step) = facts.first_non_finite_step {
                report.body.push(format!("  Warning: the run has NaN or infinity at step {step}."));
            }
            report.body.extend(unseen.iter().map(|unseen| format!("  Not recorded: {unseen}")));
        }
        report
    }

    /// What is said before a widened run starts.
    pub fn widening_notice(width: Width) -> String {
        format!(
            "the script runs in {width}, so the checkpoints and other files that it saves will hold {width} too; do not let \
             it overwrite those of a real run"
        )
    }

    /// A few lines, for the pull request that holds the new log.
    fn of_replacement(comparison: &Comparison) -> Self {
        let mut report = Self::start_comparison(comparison, Remedies { can_choose_steps: false });
        report.add_differences();
        report
    }
}

fn what_ran(facts: &RunFacts, has_verdict: bool) -> Option<String> {
    let loss = facts.losses.map(|[first, last]| format!(", loss {:.4} → {:.4}", Number(first), Number(last)));
    let summary = format!("{}{}", steps(facts.steps), loss.unwrap_or_default());
    match &facts.log {
        Some(path) if matches!(facts.replacement, Some(Replacement::Needless)) => {
            Some(format!("Left {} as it is, since the new log holds nothing new: {summary}", path.display()))
        }
        Some(path) => Some(format!("Wrote {}: {summary}", path.display())),
        None if has_verdict => None,
        None => {
            Some(format!("Ran {summary}. No log was kept or compared: see --generate-log and --compare-log."))
        }
    }
}
