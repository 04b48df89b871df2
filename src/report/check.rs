//! The report on a run that was checked alone.

use super::wording::{Remedies, listing, place, steps};
use super::{Report, View, indented, shortened};
use crate::health::{Check, Misfit, RangeCheck};
use crate::log::Number;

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
        if let Some(step) = check.last_healthy_step.filter(|_| !check.outcome.passed()) {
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
