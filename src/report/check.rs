//! The report on a run that was checked alone.

use super::wording::{self, Remedies, listing, place, steps};
use super::{Report, View, indented, shortened};
use crate::health::{Check, Misfit, RangeCheck, Tally};
use crate::log::Number;
use crate::verdict::Finding;

impl Report {
    pub fn of_check(check: &Check) -> Self {
        let mut report = Self::new(&check.outcome, Remedies { can_choose_steps: false });
        if let Some(first) = check.outcome.location() {
            report.headline = format!(" at {}", place(first, check.ranks));
        } else if check.outcome.passed() {
            report.headline = match (check.steps_checked, listing(&check.metrics)) {
                (count, metrics) if metrics.is_empty() => format!(": no fault in {}", steps(count)),
                (0, metrics) => format!(": no fault in {metrics}"),
                (count, metrics) => format!(": no fault over {} in {metrics}", steps(count)),
            };
        }
        if let Some(first) = &mut report.view.first {
            first.host.clone_from(&check.host);
            if let Some(host) = check.host.as_ref().filter(|_| check.guard.is_some()) {
                let device = first.device.as_ref().map(|device| format!(", device {device}"));
                report.summary.push(format!("It ran on the host {host}{}.", device.unwrap_or_default()));
            }
        }
        if let Some(tally) = &check.guard {
            report.summary.extend(check.outcome.passed().then(|| share_checked(tally, check.steps_checked)));
            report.view.guard = serde_json::json!(tally);
            report.view.guard["audited_share"] = tally.audited_share(check.steps_checked).into();
        }
        if let Some(tally) = &check.sampler {
            report.summary.extend(wording::tokens::sampler(tally, check.steps_checked));
            report.view.sampler = serde_json::json!(tally);
        }
        if let Some(step) = check
            .last_healthy_step
            .filter(|_| !check.outcome.passed() && (check.sampler.is_none() || check.outcome.failed()))
        {
            report.summary.push(format!("The last healthy step is {step}."));
        }
        report.trace = check.trace.clone();
        report.view = View {
            ranks: check.ranks,
            steps_compared: check.steps_checked,
            last_healthy_step: check.last_healthy_step,
            metrics: check.metrics.clone(),
            ..report.view
        };
        report.add_warnings(&check.warnings);
        report.add_context();
        report
    }

    /// One line on a fault of a run that goes on.
    pub fn notice(fault: &Finding) -> String {
        let (place, what) = (place(&fault.location, Some(2)), wording::location(&fault.location));
        super::escape::lines_to_text([format!("FAULTY at {place}: {what}. The job goes on.")])
            .trim_end()
            .into()
    }

    pub fn of_range(range: &RangeCheck) -> Self {
        let mut report = Self::of_check(&Check {
            steps_checked: range.steps_checked,
            ..Check::new(range.outcome.clone())
        });
        report.view.range = serde_json::json!(range);
        report.body.push(format!(
            "{} holds magnitudes from {:.3} to {:.5}. The run needs {} integer bits, with the sign.",
            range.format,
            Number(range.smallest),
            Number(range.largest),
            range.integer_bits_needed
        ));
        for (fate, measure, misfits) in
            [("overflow", "up to", &range.overflow), ("vanish", "typically", &range.vanish)]
        {
            report.body.push(format!(
                "{} tensors would {fate}{}",
                misfits.len(),
                if misfits.is_empty() { "." } else { ":" }
            ));
            let line = |Misfit { tensor, step, magnitude }: &Misfit| {
                format!("{tensor}: {measure} {:.3}, from step {step}", Number(*magnitude))
            };
            report.body.extend(indented(shortened(misfits.iter().map(line))));
        }
        report
    }
}

fn share_checked(tally: &Tally, all_steps: u64) -> String {
    let share = wording::percent(tally.audited_share(all_steps));
    let parts = [
        (
            tally.audited_steps,
            format!(
                "{} operators (about {share} of forward, backward and optimizer)",
                tally.audited_operators
            ),
        ),
        (tally.recomputed_steps, wording::counted(tally.recomputed_tensors, "recomputed tensor")),
        (tally.replica_steps, "the replicas' parameters".into()),
    ];
    let listed = parts
        .iter()
        .filter(|(count, _)| *count > 0)
        .map(|(count, what)| format!("{what} in {}", steps(*count)));
    let no_audit = if tally.audited_steps == 0 { " No step was audited." } else { "" };
    format!("Held to a second computation: {}.{no_audit}", listed.collect::<Vec<_>>().join("; "))
}
