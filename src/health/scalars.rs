//! `check` of another tool's log, which has only a few numbers for each step.

use roaring::RoaringTreemap;

use super::loss::LossWatch;
use super::{Check, Guards};
use crate::log::Number;
use crate::log::import::{Kind, Point, Scalars, Series, UNDATED, names};
use crate::trace::{Chart, Label, Subject, Trace};
use crate::verdict::{
    Cause, Concern, Detail, Evidence, Finding, Gap, Location, Observed, Outcome, Question, Side, Warnings,
};

/// Checks each node of a file.
pub fn check_nodes(nodes: &[Scalars], guards: Guards, is_traced: bool) -> Check {
    Check::merge(nodes.iter().map(|node| {
        let mut check = check_scalars(node, guards, is_traced);
        if let Some(host) = node.host.as_ref().filter(|_| nodes.len() > 1) {
            check.outcome.name_node(host);
        }
        check
    }))
}

fn check_scalars(log: &Scalars, guards: Guards, is_traced: bool) -> Check {
    let results: Vec<_> = log.series.iter().filter(|series| series.kind == Kind::Result).collect();
    let loss = log.loss().map(|index| &log.series[index]);
    let mut warnings = Warnings::default();
    let watched = log.series.iter().filter(|series| series.kind != Kind::Cost);
    let mut faults: Vec<_> =
        watched.filter_map(|series| non_finite(series, loss.is_some(), &mut warnings)).collect();

    let limit = guards.max_grad_norm;
    for series in results.iter().filter(|series| names::is_gradient_norm(&series.name)) {
        for Point { step, value, .. } in series.latest().filter(|point| point.value > limit) {
            warnings
                .add(step, Concern::GradientNorm { metric: Some(series.name.clone()), norm: value, limit });
        }
    }
    if let Some(loss) = loss {
        let mut watch = LossWatch::default();
        let mut points = loss.latest().take_while(|point| point.value.is_finite());
        if let Some(mut shift) =
            points.find_map(|point| watch.push(point.step, point.value, &guards, &mut warnings))
        {
            shift.location.tensor = Some(loss.name.clone());
            faults.push(shift);
        }
    }

    let fault = faults.into_iter().min_by_key(|fault| fault.location.step);
    let onset = fault.as_ref().map_or(UNDATED, |fault| fault.location.step);
    let steps = results.iter().flat_map(|series| series.steps());
    let steps: RoaringTreemap = steps.filter(|&step| step <= onset && step != UNDATED).collect();

    let mut gaps = Vec::from_iter(results.is_empty().then_some(Gap::NoMetricToCheck));
    gaps.extend(log.unread.iter().cloned().map(Gap::UnreadInLog));
    gaps.extend(Gap::of_numbering(log));
    gaps.push(Gap::ScalarsOnly);
    gaps.extend(loss.is_none().then_some(Gap::CourseOfLoss));
    let outcome = Outcome::of(Evidence {
        question: Question::IsHealthy,
        examined: results.len() as u64,
        observed: fault.map_or(Observed::Nothing, Observed::Fault),
        gaps,
        failure: log.failure.clone(),
    });
    Check {
        steps_checked: steps.iter().filter(|&step| step > 0).count() as u64,
        last_healthy_step: steps.iter().rfind(|&step| step < onset),
        metrics: results.iter().map(|series| series.name.clone()).collect(),
        warnings,
        trace: is_traced.then(|| Box::new(trace(&results, loss, outcome.location()))),
        ..Check::new(outcome)
    }
}

fn non_finite(series: &Series, has_loss: bool, warnings: &mut Warnings) -> Option<Finding> {
    let metric = series.name.clone();
    let any = series.points.iter().find(|point| !point.value.is_finite())?;
    let Some(Point { step, value, .. }) = series.latest().find(|point| !point.value.is_finite()) else {
        warnings.add(any.step, Concern::NonFiniteBeforeRestart { metric, value: any.value });
        return None;
    };
    // A loss scaler leaves an infinite gradient norm now and then, a score can be 0/0, and a best loss starts infinite.
    let is_initial = value.is_infinite() && names::normal(&metric).contains("best");
    let recovers = series.points.last().is_some_and(|last| last.value.is_finite());
    if recovers && has_loss && (!names::is_loss(&metric) || is_initial) {
        warnings.add(step, Concern::NonFiniteForAWhile { metric, value });
        return None;
    }
    let location = Location {
        tensor: Some(metric),
        new: Some(Number(value)),
        ..Location::new(step, 0, series.phase, Detail::NonFiniteMetric)
    };
    Some(Finding { location, cause: Cause::NonFiniteInLog })
}

fn trace(results: &[&Series], loss: Option<&Series>, first: Option<&Location>) -> Trace {
    let is_alarm = |series: &Series| first.is_some_and(|first| first.tensor.as_ref() == Some(&series.name));
    let mut shown = results.to_vec();
    shown.sort_by_key(|series| (!is_alarm(series), loss.is_none_or(|loss| loss.name != series.name)));
    let chart = |series: &&Series| {
        let mut chart =
            Chart { raised_the_alarm: is_alarm(series), ..Chart::new(Subject::Metric(series.name.clone())) };
        for point in series.latest().filter(|point| point.step != UNDATED) {
            chart.push(Label::Side(Side::Run), point.step, point.value);
        }
        chart
    };
    Trace { charts: shown.iter().take(4).map(chart).collect(), heat: None, layers: Vec::new() }
}
