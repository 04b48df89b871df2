//! The report for people.

use super::Report;
use crate::compare::{Findings, Location, Verdict};
use crate::log::Number;
use crate::session::RunSummary;

const MOST_DIFFERENCES: usize = 12;

pub fn lines(report: &Report) -> Vec<String> {
    let mut lines = report.findings.as_ref().map(verdict).unwrap_or_default();
    match (&report.findings, &report.bisection) {
        (Some(findings), Some(bisection)) => lines.extend(super::bisection::lines(bisection, findings)),
        (Some(findings), None) => lines.extend(context(findings)),
        _ => {}
    }
    if let Some(run) = &report.run {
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
    lines
}

/// What differs in the settings, and what was left out.
pub fn context(findings: &Findings) -> Vec<String> {
    let mut lines = Vec::new();
    if !findings.differences.is_empty() {
        lines.push("Settings that differ (reference → run):".into());
    }
    let differences = findings.differences.iter().take(MOST_DIFFERENCES);
    lines.extend(differences.map(|difference| format!("  {}: {}", difference.name, difference.change())));
    if findings.differences.len() > MOST_DIFFERENCES {
        lines.push(format!(
            "  and {} more, which --format json lists",
            findings.differences.len() - MOST_DIFFERENCES
        ));
    }
    if !findings.not_compared.is_empty() {
        lines.push("Not compared:".into());
    }
    lines.extend(findings.not_compared.iter().map(|item| format!("  {item}")));
    lines
}

fn headline(findings: &Findings) -> String {
    let before = findings.identical_steps.map(|span| format!(" ({})", identical(span))).unwrap_or_default();
    let place = findings.first.as_ref().map(|first| place(first, findings)).unwrap_or_default();
    match findings.verdict {
        Verdict::Identical => {
            let ranks = findings.ranks.filter(|&ranks| ranks > 1).map(|ranks| format!(" ({ranks} ranks)"));
            format!(
                "IDENTICAL: {}{}",
                findings.identical_steps.map(identical).unwrap_or_default(),
                ranks.unwrap_or_default()
            )
        }
        Verdict::Rounding if findings.passed => format!("ROUNDING (allowed) from {place}{before}"),
        Verdict::Rounding => format!("ROUNDING from {place}{before}"),
        Verdict::Healthy => {
            format!("HEALTHY: the replicas' parameters agree through {}", steps(findings.steps_compared))
        }
        Verdict::Faulty => format!("FAULTY at {place}"),
        Verdict::Diverged => format!("DIVERGED at {place}{before}"),
        Verdict::Incomplete => format!(
            "NO VERDICT: {}",
            findings.error.iter().flat_map(|error| error.lines()).next().unwrap_or_default()
        ),
    }
}

fn drift(findings: &Findings) -> Vec<String> {
    let mut lines = Vec::new();
    let is_diverged = findings.verdict == Verdict::Diverged;
    if let Some(drift) = &findings.drift {
        if findings.verdict == Verdict::Rounding {
            let compared = steps(findings.steps_compared);
            lines.push(format!(
                "  Over {compared} the runs drifted up to a relative L2 of {:.2}, with no jump.",
                Number(drift.largest)
            ));
        } else {
            lines.push(format!(
                "  Rounding differences began at {}: {}",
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

fn place(location: &Location, findings: &Findings) -> String {
    let mut place = format!("step {}", location.step);
    place.extend((findings.ranks > Some(1)).then(|| format!(", rank {}", location.rank)));
    place.extend(
        location
            .microbatch
            .filter(|&microbatch| microbatch > 0)
            .map(|microbatch| format!(", microbatch {microbatch}")),
    );
    place += &format!(", {}", location.phase);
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
