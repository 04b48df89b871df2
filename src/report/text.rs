//! The report for people.

use super::Report;
use crate::compare::{Findings, Location, Verdict, Warning};
use crate::health::RangeFindings;
use crate::log::Number;
use crate::log::import::UNDATED;
use crate::session::RunSummary;
use crate::text::listing;

const MOST_LISTED: usize = 12;

pub fn lines(report: &Report) -> Vec<String> {
    if let Some((vote, findings)) = report.vote.as_ref().zip(report.findings.as_ref()) {
        return super::vote::lines(vote, findings);
    }
    let mut lines = report.findings.as_ref().map(verdict).unwrap_or_default();
    match (&report.findings, &report.bisection) {
        (Some(findings), Some(bisection)) => lines.extend(super::bisection::lines(bisection, findings)),
        (Some(findings), None) => lines.extend(context(findings)),
        _ => {}
    }
    lines.extend(report.range.iter().flat_map(range));
    if let Some(run) = &report.run {
        lines.extend(run.warnings.iter().map(|warning| format!("Warning: {warning}")));
        lines.extend(run_line(run, report.findings.is_some()));
        lines.extend(run.timing.zip(run.device.as_ref()).map(|(timing, device)| {
            format!(
                "{:.3} ms a step and {:.3} samples a second on {device}",
                Number(timing.step_ms),
                Number(timing.samples_per_second)
            )
        }));
        if report.findings.is_none() {
            lines.extend(
                run.first_non_finite_step
                    .map(|step| format!("  Warning: the run has NaN or infinity at step {step}.")),
            );
            lines.extend(run.notes.iter().map(|note| format!("  Not recorded: {note}")));
        }
    }
    if let Some(next) = &report.next {
        lines.push(format!("Next, {}:", next.purpose));
        lines.push(format!("  {}", next.command));
    }
    lines
}

fn run_line(run: &RunSummary, was_compared: bool) -> Option<String> {
    let loss = run.losses.map(|[first, last]| format!(", loss {:.4} → {:.4}", Number(first), Number(last)));
    let summary = format!("{}{}", steps(run.steps), loss.unwrap_or_default());
    match &run.log {
        Some(path) => Some(format!("Wrote {}: {summary}", path.display())),
        None => (!was_compared).then(|| {
            format!("Ran {summary}. No log was kept or compared: see --generate-log and --compare-log.")
        }),
    }
}

fn verdict(findings: &Findings) -> Vec<String> {
    let mut lines = vec![headline(findings)];
    if findings.verdict == Verdict::Incomplete {
        lines.extend(
            findings.error.iter().flat_map(|error| error.lines().skip(1)).map(|line| format!("  {line}")),
        );
        lines.extend(
            findings
                .identical_steps
                .map(|span| format!("  As far as they were compared, {}.", identical(span))),
        );
    } else {
        lines.extend(findings.first.iter().map(|first| format!("  {}", first.text)));
        lines.extend(findings.cause.iter().map(|cause| format!("  {}", cause.text)));
        lines.extend(findings.error.iter().map(|error| format!("  Also: {error}")));
    }
    lines.extend(drift(findings));
    lines.extend(
        findings
            .last_healthy_step
            .filter(|_| !findings.passed)
            .map(|step| format!("  The last healthy step is {step}.")),
    );
    if let Some(count) = findings.tensors_compared.filter(|_| !findings.tensors.is_empty()) {
        lines.push(format!("{} of {count} tensors:", findings.tensors.len()));
        lines.extend(shortened(findings.tensors.iter().map(|name| format!("  {name}"))));
    }
    lines.extend(findings.warnings.iter().map(warning));
    lines
}

pub fn warning(Warning { step, text, count, .. }: &Warning) -> String {
    let step = step.map(|step| format!(" at step {step}")).unwrap_or_default();
    let more = if *count > 1 { format!(" (and {} more times)", count - 1) } else { String::new() };
    format!("Warning{step}: {text}{more}")
}

/// What differs in the settings, and what was left out.
pub fn context(findings: &Findings) -> Vec<String> {
    let mut lines = Vec::new();
    if !findings.differences.is_empty() {
        lines.push("Settings that differ (reference → run):".into());
    }
    lines.extend(shortened(
        findings
            .differences
            .iter()
            .map(|difference| format!("  {}: {}", difference.name, difference.change())),
    ));
    if !findings.not_compared.is_empty() {
        let is_check = matches!(findings.verdict, Verdict::Healthy | Verdict::Faulty);
        lines.push(if is_check { "Not checked:" } else { "Not compared:" }.into());
    }
    lines.extend(findings.not_compared.iter().map(|item| format!("  {item}")));
    lines
}

pub fn verdict_word(verdict: Verdict) -> &'static str {
    match verdict {
        Verdict::Identical => "IDENTICAL",
        Verdict::Rounding => "ROUNDING",
        Verdict::WithinTolerance => "WITHIN TOLERANCE",
        Verdict::Diverged => "DIVERGED",
        Verdict::Healthy => "HEALTHY",
        Verdict::Faulty => "FAULTY",
        Verdict::Incomplete => "NO VERDICT",
    }
}

fn headline(findings: &Findings) -> String {
    let before = findings.identical_steps.map(|span| format!(" ({})", identical(span))).unwrap_or_default();
    let place = findings.first.as_ref().map(|first| place(first, findings)).unwrap_or_default();
    let metrics = listing(findings.metrics.iter().map(String::as_str).collect());
    let compared = steps(findings.steps_compared);
    let over = if findings.steps_compared > 0 { format!(" over {compared}") } else { String::new() };
    let rest = match (findings.verdict, findings.tensors_compared) {
        (Verdict::Identical, Some(count)) => format!(": all {count} tensors are bit-identical"),
        (Verdict::Healthy, Some(count)) => format!(": all {count} tensors are finite"),
        (Verdict::Diverged, Some(_)) => ": the checkpoints differ".into(),
        (Verdict::Faulty, Some(_)) => ": the checkpoint is not finite".into(),
        (Verdict::Identical, _) if !metrics.is_empty() => format!(" as printed{over}: {metrics}"),
        (Verdict::WithinTolerance, _) if !metrics.is_empty() => format!("{over}: {metrics}"),
        (Verdict::Healthy, _) if !metrics.is_empty() => format!(": no fault{over} in {metrics}"),
        (Verdict::Identical, _) => {
            let ranks = findings.ranks.filter(|&ranks| ranks > 1).map(|ranks| format!(" ({ranks} ranks)"));
            format!(
                ": {}{}",
                findings.identical_steps.map(identical).unwrap_or_default(),
                ranks.unwrap_or_default()
            )
        }
        (Verdict::WithinTolerance, _) => format!("{over}{before}"),
        (Verdict::Rounding, _) if findings.passed => format!(" (allowed) from {place}{before}"),
        (Verdict::Rounding, _) => format!(" from {place}{before}"),
        (Verdict::Healthy, _) => format!(": no fault in {compared}"),
        (Verdict::Faulty, _) => format!(" at {place}"),
        (Verdict::Diverged, _) => format!(" at {place}{before}"),
        (Verdict::Incomplete, _) => {
            format!(": {}", findings.error.iter().flat_map(|error| error.lines()).next().unwrap_or_default())
        }
    };
    format!("{}{rest}", verdict_word(findings.verdict))
}

fn range(range: &RangeFindings) -> Vec<String> {
    let RangeFindings { format, largest, smallest, integer_bits_needed, overflow, vanish } = range;
    let holds = format!("{format} holds magnitudes from {:.3} to {:.5}", Number(*smallest), Number(*largest));
    let mut lines =
        vec![format!("{holds}. The run needs {integer_bits_needed} integer bits, with the sign.")];
    for (fate, measure, misfits) in [("overflow", "up to", overflow), ("vanish", "typically", vanish)] {
        lines.push(format!(
            "{} tensors would {fate}{}",
            misfits.len(),
            if misfits.is_empty() { "." } else { ":" }
        ));
        lines.extend(shortened(misfits.iter().map(|misfit| {
            format!(
                "  {}: {measure} {:.3}, from step {}",
                misfit.tensor,
                Number(misfit.magnitude),
                misfit.step
            )
        })));
    }
    lines
}

pub fn shortened(lines: impl ExactSizeIterator<Item = String>) -> impl Iterator<Item = String> {
    let rest = lines.len().checked_sub(MOST_LISTED).filter(|&rest| rest > 0);
    lines.take(MOST_LISTED).chain(rest.map(|rest| format!("  and {rest} more, which --format json lists")))
}

fn drift(findings: &Findings) -> Vec<String> {
    let mut lines = Vec::new();
    let is_diverged = findings.verdict == Verdict::Diverged;
    if let Some(drift) = &findings.drift {
        if matches!(findings.verdict, Verdict::Rounding | Verdict::WithinTolerance) {
            let compared = steps(findings.steps_compared);
            lines.push(format!(
                "  Over {compared} the runs drifted up to a relative L2 of {:.2}{}.",
                Number(drift.largest),
                if findings.verdict == Verdict::Rounding { ", with no jump" } else { "" }
            ));
        } else {
            lines.push(format!(
                "  Smaller differences began at {}: {}",
                place(&drift.onset, findings),
                drift.onset.text
            ));
        }
    } else if is_diverged && findings.steps_differing > 1 {
        lines.push(format!(
            "  Of {} compared, {} differ.",
            steps(findings.steps_compared),
            findings.steps_differing.min(findings.steps_compared)
        ));
    }
    lines
}

pub fn place(location: &Location, findings: &Findings) -> String {
    let mut place = match location.step {
        UNDATED => "the mean over the run".into(),
        step => format!("step {step}"),
    };
    place.extend((findings.ranks > Some(1)).then(|| format!(", rank {}", location.rank)));
    place.extend(
        location
            .microbatch
            .filter(|&microbatch| microbatch > 0)
            .map(|microbatch| format!(", microbatch {microbatch}")),
    );
    place.extend(location.phase.map(|phase| format!(", {phase}")));
    place.extend(
        location.group.iter().filter(|group| *group != "other").map(|group| format!(", group {group}")),
    );
    place
}

fn identical([first, last]: [u64; 2]) -> String {
    if first == last {
        format!("step {first} is bit-identical")
    } else {
        format!("steps {first}-{last} are bit-identical")
    }
}

fn steps(count: u64) -> String {
    format!("{count} step{}", if count == 1 { "" } else { "s" })
}
