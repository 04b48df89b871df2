//! Compares logs that hold only a few numbers for each step, as other tools' do.

mod agreement;
mod nodes;
mod pairing;
mod steps;
mod tracer;

use std::borrow::Cow;

use anyhow::Result;
use roaring::RoaringTreemap;

pub use nodes::compare_nodes;

use super::setup::list_differences;
use super::{Comparison, Options};
use crate::log::Number;
use crate::log::import::{Format, Point, Scalars, Series, StepSource, UNDATED, names};
use crate::trace::{Chart, Label, Subject, relative_difference};
use crate::verdict::{Cause, Concern, Coverage, Detail, Finding, Gap, Location, Observed, Outcome, Warnings};
use agreement::{Agreement, Resolution};
use steps::StepPairing;

pub fn compare_scalars(reference: &Scalars, run: &Scalars, options: &Options) -> Result<Comparison> {
    let mut remarks = Vec::new();
    let [reference, run] =
        [renumbered(reference, run, &mut remarks), renumbered(run, reference, &mut remarks)];
    let mut coverage = Coverage::new(options.steps, &options.ignore);
    let pairing = pairing::pair(&reference, &run, options, &mut coverage)?;
    let mut steps = StepPairing::new(options.steps, reference.has_nulls || run.has_nulls);
    let (mut observed, mut differing, mut warnings) =
        (Observed::Nothing, RoaringTreemap::new(), Warnings::default());
    let (mut heat, mut rounded) = (Chart::new(Subject::DifferenceOfMetrics), Vec::new());
    for pair in &pairing.pairs {
        let old = pair.sides[0];
        let resolution = Resolution::new(pair.sides, options.tolerance);
        rounded.extend(resolution.is_rounded().then(|| old.name.clone()));
        steps.pair(pair, |points| {
            let (step, agreement) = (points[0].step, resolution.judge(points));
            if agreement == Agreement::Different {
                if differing.min().is_none_or(|first| step < first) {
                    observed = Observed::Fault(finding(old, points, [&reference, &run]));
                }
                differing.insert(step);
            } else if agreement == Agreement::WithinTolerance && differing.is_empty() {
                observed = Observed::WithinTolerance;
            } else if !points[0].value.is_finite() {
                warnings.add(step, Concern::NonFiniteOnBothSides { metric: Some(old.name.clone()) });
            }
            if options.trace && step != UNDATED {
                let [old_value, new_value] = points.map(|point| point.value);
                let difference = if agreement == Agreement::Equal {
                    0.0
                } else {
                    relative_difference(old_value, new_value)
                };
                heat.push(Label::Name(old.name.clone()), step, difference);
            }
        });
    }

    let onset = differing.min();
    let last = onset.filter(|_| !options.keep_going).unwrap_or(UNDATED);
    let steps_compared = steps.compared().filter(|&step| step > 0 && step <= last && step != UNDATED).count();
    remarks.extend((!rounded.is_empty()).then_some(Gap::Digits(rounded)));
    remarks.extend(steps.compared().any(|step| step == UNDATED).then_some(Gap::OnlyMeans));
    remarks.extend(options.allow_rounding.then_some(Gap::RoundingOfScalars));
    remarks.extend([&reference, &run].into_iter().filter_map(|log| Gap::of_numbering(log)));
    remarks.push(Gap::ScalarsOnly);
    let step_gaps = steps.finish(&mut coverage);
    let reached_the_end = options.steps.last.is_some() && options.steps.last == coverage.last_step();

    let mut evidence = coverage.of_steps();
    evidence.observed = observed;
    evidence.gaps.splice(0..0, pairing.gaps);
    if !reached_the_end {
        let failure_of = |log: &Scalars| Some(log.failure.as_ref()?.context(format_args!("in {}", log.name)));
        evidence.failure = failure_of(&reference).or_else(|| failure_of(&run));
    }
    let unread = reference.unread.iter().chain(&run.unread).cloned().map(Gap::UnreadInLog);
    let mut outcome = Outcome::of(evidence);
    outcome.add_gaps(step_gaps.into_iter().chain(unread).chain(remarks));

    let mut differences = Vec::new();
    if reference.format == run.format {
        list_differences("config", "", &reference.config, &run.config, &mut differences);
    }
    Ok(Comparison {
        steps_compared: steps_compared as u64,
        steps_differing: differing.rank(last),
        metrics: pairing.pairs.iter().map(|pair| pair.sides[0].name.clone()).collect(),
        differences,
        warnings,
        trace: options.trace.then(|| Box::new(tracer::trace(&pairing.pairs, heat, onset))),
        ..Comparison::new(outcome)
    })
}

/// Our steps count from 1. Beside a tool whose loss counts from 0, they take its numbers.
fn renumbered<'a>(log: &'a Scalars, other: &Scalars, gaps: &mut Vec<Gap>) -> Cow<'a, Scalars> {
    if let Some(log) = with_steps_of(log, other) {
        return Cow::Owned(log);
    }
    let counts_from_zero = other.loss().is_some_and(|loss| other.series[loss].steps().next() == Some(0));
    if log.format != Format::Samerun || !counts_from_zero {
        return Cow::Borrowed(log);
    }
    let mut log = log.clone();
    log.series.iter_mut().for_each(|series| series.points.renumber(|step| step.saturating_sub(1)));
    gaps.push(Gap::Renumbered { log: log.name.clone(), other: other.name.clone() });
    Cow::Owned(log)
}

/// Lines that have no steps take, in order, those at which the other log has its loss.
fn with_steps_of(log: &Scalars, other: &Scalars) -> Option<Scalars> {
    let is_in_order =
        |log: &Scalars| log.numbering.as_ref().is_some_and(|own| own.source == StepSource::Order);
    let loss = &other.series[other.loss().filter(|_| is_in_order(log) && !is_in_order(other))?];
    let steps: Vec<_> = loss.steps().filter(|&step| step != UNDATED).collect();
    let (&last, mut log) = (steps.last()?, log.clone());
    let step_of = |position: u64| match position.checked_sub(1).map(|index| steps.get(index as usize)) {
        None => 0,
        Some(Some(&step)) => step,
        Some(None) => last.saturating_add(position - steps.len() as u64),
    };
    log.series.iter_mut().for_each(|series| series.points.renumber(step_of));
    Some(log)
}

fn finding(series: &Series, points: [Point; 2], logs: [&Scalars; 2]) -> Finding {
    let hashes = [0, 1].map(|side| logs[side].hash(points[side]));
    if hashes.iter().any(Option::is_some) {
        let texts = [0, 1].map(|side| hashes[side].map_or_else(|| points[side].to_string(), String::from));
        let location = Location::new(points[0].step, 0, series.phase, Detail::Hash(texts));
        return Finding {
            location: Location { tensor: Some(series.name.clone()), ..location },
            cause: Cause::OtherMetric,
        };
    }
    let [old, new] = points.map(|point| point.value);
    let location = Location {
        tensor: Some(series.name.clone()),
        old: Some(Number(old)),
        new: Some(Number(new)),
        relative_l2: Some(relative_difference(old, new))
            .filter(|relative| relative.is_finite() && old != 0.0),
        ..Location::new(points[0].step, 0, series.phase, Detail::Metric(points))
    };
    let cause = if !old.is_finite() || !new.is_finite() {
        Cause::NonFiniteMetricOnOneSide
    } else if names::is_learning_rate(&series.name) {
        Cause::OtherLearningRate
    } else if names::is_loss(&series.name) {
        Cause::OtherLoss
    } else {
        Cause::OtherMetric
    };
    Finding { location, cause }
}
