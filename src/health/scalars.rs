//! `check` of another tool's log, which has only a few numbers for each step.

use super::loss::LossWatch;
use super::{Fault, Guards};
use crate::compare::{CauseKind, Findings, Location, SCALARS_ONLY, Warning};
use crate::log::Number;
use crate::log::import::{Kind, Point, Scalars, Series, UNDATED, names};
use crate::trace::{Chart, Trace};

pub fn check_scalars(log: &Scalars, guards: Guards, is_traced: bool) -> Findings {
    let results: Vec<_> = log.series.iter().filter(|series| series.kind == Kind::Result).collect();
    let loss = log.loss().map(|index| &log.series[index]);
    let mut findings = Findings { error: log.failure.clone(), ..Findings::default() };
    let watched = log.series.iter().filter(|series| series.kind != Kind::Cost);
    let mut faults: Vec<_> =
        watched.filter_map(|series| non_finite(series, loss.is_some(), &mut findings)).collect();

    for series in results.iter().filter(|series| names::is_gradient_norm(&series.name)) {
        for Point { step, value, .. } in series.latest().filter(|point| point.value > guards.max_grad_norm) {
            let text = format!("{} is {:.3}, above {}", series.name, Number(value), guards.max_grad_norm);
            Warning::add(&mut findings.warnings, "gradient-norm", step, text);
        }
    }
    if let Some(loss) = loss {
        let mut watch = LossWatch::default();
        let mut points = loss.latest().take_while(|point| point.value.is_finite());
        let shift =
            points.find_map(|point| watch.push(point.step, point.value, &guards, &mut findings.warnings));
        faults.extend(shift.map(|fault| Fault {
            location: Location { tensor: Some(loss.name.clone()), ..fault.location },
            ..fault
        }));
    }

    let fault = faults.into_iter().min_by_key(|fault| fault.location.step);
    (findings.first, findings.cause) = fault.map(|fault| (fault.location, fault.cause)).unzip();
    let onset = findings.first.as_ref().map_or(UNDATED, |first| first.step);
    let mut steps: Vec<_> =
        results.iter().flat_map(|series| series.latest()).map(|point| point.step).collect();
    steps.retain(|&step| step <= onset && step != UNDATED);
    steps.sort_unstable();
    steps.dedup();
    findings.steps_compared = steps.iter().filter(|&&step| step > 0).count() as u64;
    findings.last_healthy_step = steps.into_iter().rfind(|&step| step < onset);
    findings.metrics = results.iter().map(|series| series.name.clone()).collect();
    if results.is_empty() {
        findings
            .error
            .get_or_insert_with(|| "there is nothing to check: it holds only timings and counters".into());
    }
    findings.not_compared = log.notes.iter().cloned().chain([SCALARS_ONLY.into()]).collect();
    findings
        .not_compared
        .extend(loss.is_none().then(|| "the course of the loss: no metric clearly is it".into()));
    findings.trace = is_traced.then(|| Box::new(trace(&results, loss, findings.first.as_ref())));
    super::conclude(&mut findings);
    findings
}

fn non_finite(series: &Series, has_loss: bool, findings: &mut Findings) -> Option<Fault> {
    let name = &series.name;
    let any = series.points.iter().find(|point| !point.value.is_finite())?;
    let Some(Point { step, value, .. }) = series.latest().find(|point| !point.value.is_finite()) else {
        Warning::add(
            &mut findings.warnings,
            "non-finite",
            any.step,
            format!("{name} was {} before a restart", Number(any.value)),
        );
        return None;
    };
    // A loss scaler leaves an infinite gradient norm now and then, a score can be 0/0, and a best loss starts infinite.
    let is_initial = value.is_infinite() && names::normal(name).contains("best");
    let recovers = series.points.last().is_some_and(|last| last.value.is_finite());
    if recovers && has_loss && (!names::is_loss(name) || is_initial) {
        Warning::add(
            &mut findings.warnings,
            "non-finite",
            step,
            format!("{name} is {}, and later finite again", Number(value)),
        );
        return None;
    }
    let location = Location {
        tensor: Some(name.clone()),
        new: Some(Number(value)),
        ..Location::new(step, 0, series.phase, format!("{name} is {}", Number(value)))
    };
    let advice = "This is the first value in the log that is not finite. It may have begun earlier, in a tensor that is not logged.";
    Some(Fault::new(location, CauseKind::NonFinite, advice))
}

fn trace(results: &[&Series], loss: Option<&Series>, first: Option<&Location>) -> Trace {
    let is_alarm = |series: &Series| first.is_some_and(|first| first.tensor.as_ref() == Some(&series.name));
    let mut shown = results.to_vec();
    shown.sort_by_key(|series| (!is_alarm(series), loss.is_none_or(|loss| loss.name != series.name)));
    let chart = |series: &&Series| {
        let mut chart = Chart { raised_the_alarm: is_alarm(series), ..Chart::new(&series.name, false) };
        series
            .latest()
            .filter(|point| point.step != UNDATED)
            .for_each(|point| chart.push("run", point.step, point.value));
        chart
    };
    Trace { charts: shown.iter().take(4).map(chart).collect(), ..Trace::default() }
}
