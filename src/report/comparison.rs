//! The report on a comparison of two runs.

use super::wording::{self, Remedies, listing, place, steps};
use super::{Report, View};
use crate::compare::{Agreement, Comparison, Sensitivity};
use crate::log::Number;
use crate::verdict::{Gap, Verdict};

impl Report {
    pub fn of_comparison(comparison: &Comparison) -> Self {
        let mut report = Self::start_comparison(comparison, Remedies { can_choose_steps: true });
        report.add_warnings(&comparison.warnings);
        report.add_context();
        report
    }

    /// The headline and the summary, after which other commands put lines of their own.
    pub(super) fn start_comparison(comparison: &Comparison, remedies: Remedies) -> Self {
        let mut report = Self::new(&comparison.outcome, remedies);
        match headline(comparison) {
            Some(headline) => report.headline = headline,
            None => {
                let agreeing = comparison.identical_steps.map(identical);
                report
                    .summary
                    .extend(agreeing.map(|steps| format!("As far as they were compared, {steps}.")));
            }
        }
        let skips_steps = |gap: &Gap| matches!(gap, Gap::Sampled(own) if own.skips_steps());
        if comparison.outcome.passed() && comparison.outcome.evidence().gaps.iter().any(skips_steps) {
            report
                .summary
                .push(format!("Of those, both sides have recorded {}.", steps(comparison.steps_compared)));
        }
        report.summary.extend(comparison.tokens.map(wording::tokens::paired));
        report.summary.extend(course(comparison));
        report.summary.extend(worth(comparison));
        report.summary.extend(
            comparison.has_same_samples.map(|_| "Each step saw the same samples on both sides.".into()),
        );
        report.summary.extend(wording::pairing(&comparison.pairing));
        if comparison.outcome.is(Verdict::Rounding) {
            let small = "The bits differ, by no more than rounding does.".to_owned();
            let tokens = comparison.tokens.map(wording::tokens::paired);
            report.essentials =
                Some([Some(small), worth(comparison), tokens].into_iter().flatten().collect());
        }
        report.trace = comparison.trace.clone();
        report.view = View {
            ranks: comparison.ranks,
            steps_compared: comparison.steps_compared,
            steps_differing: comparison.steps_differing,
            identical_steps: comparison.identical_steps,
            metrics: comparison.metrics.clone(),
            pairing: comparison.pairing.clone(),
            same_samples: comparison.has_same_samples,
            drift: comparison.drift.as_ref().map(Into::into),
            tokens: comparison.tokens,
            agreement: comparison.agreement,
            differences: comparison.differences.clone(),
            ..report.view
        };
        report
    }
}

/// `None` if there is no verdict.
fn headline(comparison: &Comparison) -> Option<String> {
    let outcome = &comparison.outcome;
    let before = match comparison.agreement {
        Some(Agreement { steps_verified: 0, .. }) => None,
        Some(Agreement { steps_verified, .. }) => {
            Some(format!("equivalent over {} before", steps(steps_verified)))
        }
        None => comparison.identical_steps.map(identical),
    };
    let before = before.map(|before| format!(" ({before})")).unwrap_or_default();
    let place = outcome.location().map(|first| place(first, comparison.ranks)).unwrap_or_default();
    let metrics = listing(&comparison.metrics);
    let over = match comparison.steps_compared {
        0 => String::new(),
        count => format!(" over {}", steps(count)),
    };
    Some(match outcome.verdict()? {
        Verdict::Identical if !metrics.is_empty() => format!(" as printed{over}: {metrics}"),
        Verdict::WithinTolerance if !metrics.is_empty() => format!("{over}: {metrics}"),
        Verdict::Identical => {
            let ranks = comparison.ranks.filter(|&ranks| ranks > 1).map(|ranks| format!(" ({ranks} ranks)"));
            format!(
                ": {}{}",
                comparison.identical_steps.map(identical).unwrap_or_default(),
                ranks.unwrap_or_default()
            )
        }
        Verdict::Equivalent => {
            let Agreement { steps_verified, largest, .. } = comparison.agreement?;
            let within = if largest > 0.0 {
                format!("within {:.1}", Number(largest))
            } else {
                "to the last bit".into()
            };
            format!(": the same mathematics over {}, {within} in float64", steps(steps_verified))
        }
        Verdict::WithinTolerance => format!("{over}{before}"),
        Verdict::Rounding if outcome.passed() => format!(" (allowed) from {place}{before}"),
        Verdict::Rounding => format!(" from {place}{before}"),
        Verdict::Diverged => format!(" at {place}{before}"),
        Verdict::Healthy | Verdict::Faulty | Verdict::Incomplete => return None,
    })
}

/// How the runs went on from their first difference.
fn course(comparison: &Comparison) -> Option<String> {
    let compared = steps(comparison.steps_compared);
    match (&comparison.drift, comparison.outcome.verdict()?) {
        (Some(drift), Verdict::Rounding | Verdict::WithinTolerance) => (drift.largest > 0.0).then(|| {
            format!(
                "Over {compared}, all outputs, gradients or weights taken together drifted apart by a relative L2 of {:.2}{}.",
                Number(drift.largest),
                if drift.too_large_from.is_some() { ", and then further" } else { "" }
            )
        }),
        (Some(drift), _) => Some(format!(
            "Smaller differences began at {}: {}",
            place(&drift.onset, comparison.ranks),
            wording::location(&drift.onset)
        )),
        (None, Verdict::Diverged) if comparison.steps_differing > 1 => Some(format!(
            "Of {compared} compared, {} differ.",
            comparison.steps_differing.min(comparison.steps_compared)
        )),
        (None, _) => None,
    }
}

/// What it is worth that no fault was found.
fn worth(comparison: &Comparison) -> Option<String> {
    let drift = comparison.drift.as_ref().filter(|_| comparison.outcome.is(Verdict::Rounding))?;
    let Sensitivity { gradient, other, has_only_norms, .. } = drift.sensitivity?;
    let size = match [gradient, other].map(|limit| wording::percent(rounded_up(limit))) {
        [_, any] if gradient == 0.0 => format!("a tensor by up to {any}"),
        [any, _] if gradient >= other => format!("a tensor by up to {any}"),
        [gradient, other] => format!("a gradient by up to {gradient} or another tensor by up to {other}"),
    };
    let unseen = if has_only_norms {
        ", or by more if it keeps a small tensor's norm and lasts only between check steps"
    } else {
        ""
    };
    let steps = drift.too_large_from.map(|step| format!(" before step {step}")).unwrap_or_default();
    Some(format!("A fault could have hidden{steps} if it changes {size}{unseen}."))
}

/// To two digits. A pass must not claim more than it has shown.
fn rounded_up(limit: f64) -> f64 {
    let unit = 10f64.powf(limit.log10().floor() - 1.0);
    (limit / unit - 1e-9).ceil() * unit
}

fn identical([first, last]: [u64; 2]) -> String {
    if first == last {
        format!("step {first} is bit-identical")
    } else {
        format!("steps {first}-{last} are bit-identical")
    }
}
