//! Compares logs that hold only a few numbers for each step, as other tools' do.

mod agreement;
mod pairing;
mod steps;
mod tracer;

use std::borrow::Cow;
use std::collections::{BTreeSet, HashMap};

use anyhow::{Result, bail};

use super::setup::list_differences;
use super::{Cause, CauseKind, Findings, Location, Options, Verdict, Warning, merge};
use crate::log::Number;
use crate::log::import::{Format, Point, Scalars, Series, UNDATED, names};
use crate::text::listing;
use crate::trace::relative_difference;
use agreement::{Agreement, Resolution};
use steps::StepCoverage;
use tracer::Course;

/// What every report on such a log admits.
pub const SCALARS_ONLY: &str =
    "tensors: a few scalars can hide a fault, or show it only steps later; samerun record sees every tensor";

/// Each node of the run against the same node of the reference, or against what all its nodes agree on.
pub fn compare_nodes(reference: &[Scalars], run: &[Scalars], options: &Options) -> Result<Findings> {
    if let ([reference], [run]) = (reference, run) {
        return compare_scalars(reference, run, options);
    }
    let mut by_host = HashMap::<_, Vec<_>>::new();
    reference.iter().rev().for_each(|node| by_host.entry(&node.host).or_default().push(node));
    let is_unanimous = reference[1..]
        .iter()
        .all(|node| compare_scalars(&reference[0], node, options).is_ok_and(|found| found.passed));
    let (mut all, mut differing) = (Vec::new(), Vec::new());
    for node in run {
        let host = node.host.as_deref().unwrap_or("an unnamed node");
        let Some(partner) =
            by_host.get_mut(&node.host).and_then(Vec::pop).or(is_unanimous.then(|| &reference[0]))
        else {
            bail!(
                "{} lacks {host}, and its own nodes disagree; find the odd one with samerun vote",
                reference[0].name
            )
        };
        let mut findings = compare_scalars(partner, node, options)?;
        differing.extend((findings.verdict == Verdict::Diverged).then_some(host));
        findings.name_node(Some(host));
        all.push(findings);
    }
    let absent = reference.iter().filter(|node| by_host.get(&node.host).is_some_and(|left| !left.is_empty()));
    let absent: Vec<_> = absent.map(|node| node.host.as_deref().unwrap_or("an unnamed node")).collect();
    // With no name in common, the reference is another fleet's.
    if !absent.is_empty() && (absent.len() < reference.len() || !is_unanimous) {
        let error = format!(
            "the run lacks nodes of the reference ({}); compare with one node's results instead",
            listing(absent)
        );
        all.push(Findings { error: Some(error), ..Findings::default() });
    }
    let mut findings = merge(all);
    if let Some(cause) = &mut findings.cause {
        cause.text += &format!(" Nodes that differ, of {}: {}.", run.len(), listing(differing));
    }
    Ok(findings)
}

pub fn compare_scalars(reference: &Scalars, run: &Scalars, options: &Options) -> Result<Findings> {
    let [reference, run] = [renumbered(reference, run), renumbered(run, reference)];
    let pairing = pairing::pair(&reference, &run, options)?;
    let mut findings = Findings { not_compared: pairing.not_compared, ..Findings::default() };
    let (mut coverage, mut differing) = (StepCoverage::default(), BTreeSet::new());
    coverage.is_strict = reference.has_nulls || run.has_nulls;
    let (mut courses, mut rounded, mut needs_tolerance) = (Vec::new(), Vec::new(), false);
    for sides @ [old, new] in pairing.pairs {
        let resolution = Resolution::new(old, new);
        rounded.extend(resolution.rounded.map(|_| old.name.as_str()));
        let mut course = Course { sides, steps: Vec::new() };
        for points in coverage.pair(sides, options.steps) {
            let (step, values) = (points[0].step, points.map(|point| point.value));
            let agreement = resolution.judge(points, options.tolerance);
            needs_tolerance |= agreement == Agreement::WithinTolerance;
            if agreement == Agreement::Different {
                differing.insert(step);
                if findings.first.as_ref().is_none_or(|first| step < first.step) {
                    (findings.first, findings.cause) = Some(describe(old, points)).unzip();
                }
            } else if !values[0].is_finite() {
                Warning::non_finite_on_both_sides(&mut findings.warnings, step, &old.name);
            }
            course.steps.extend(options.trace.then_some((step, values, agreement == Agreement::Equal)));
        }
        courses.push(course);
    }

    let onset = findings.first.as_ref().map(|first| first.step);
    let last = onset.filter(|_| !options.keep_going).unwrap_or(UNDATED);
    findings.steps_compared =
        coverage.compared.range(..=last).filter(|step| (1..UNDATED).contains(step)).count() as u64;
    findings.steps_differing = differing.range(..=last).count() as u64;
    findings.metrics = courses.iter().map(|course| course.sides[0].name.clone()).collect();
    findings.trace = options.trace.then(|| Box::new(tracer::trace(&courses, onset)));
    if reference.format == run.format {
        list_differences("config", "", &reference.config, &run.config, &mut findings.differences);
    }

    let reached_the_end =
        options.steps.last.is_some() && options.steps.last == coverage.compared.last().copied();
    let failure = [&reference, &run]
        .into_iter()
        .find_map(|log| Some(format!("in {}, {}", log.name, log.failure.as_ref()?)));
    let gap = pairing.gap.or_else(|| coverage.gap(options.steps)).filter(|_| onset.is_none());
    findings.error = failure.filter(|_| !reached_the_end).or(gap);
    let remarks = [
        (!rounded.is_empty()).then(|| format!("digits of {} that only one side has", listing(rounded))),
        coverage
            .compared
            .contains(&UNDATED)
            .then(|| "single steps: SuperBench keeps only their mean, except in its console output".into()),
        options
            .allow_rounding
            .then(|| "whether it is rounding, which scalars cannot tell: use --rtol, not --allow".into()),
        Some(SCALARS_ONLY.into()),
    ];
    let notes = reference
        .notes
        .iter()
        .chain(run.notes.iter().filter(|note| !reference.notes.contains(note)))
        .cloned();
    findings
        .not_compared
        .extend(coverage.not_compared(options.steps).chain(notes).chain(remarks.into_iter().flatten()));
    findings.verdict = match (&findings.first, &findings.error) {
        (Some(_), _) => Verdict::Diverged,
        (None, Some(_)) => Verdict::Incomplete,
        (None, None) if needs_tolerance => Verdict::WithinTolerance,
        (None, None) => Verdict::Identical,
    };
    findings.passed = findings.first.is_none() && findings.error.is_none();
    Ok(findings)
}

/// Our steps count from 1. Beside a tool whose loss counts from 0, they take its numbers.
fn renumbered<'a>(log: &'a Scalars, other: &Scalars) -> Cow<'a, Scalars> {
    let counts_from_zero = other.loss().is_some_and(|loss| other.series[loss].points[0].step == 0);
    if log.format != Format::Samerun || !counts_from_zero {
        return Cow::Borrowed(log);
    }
    let mut log = log.clone();
    log.series
        .iter_mut()
        .flat_map(|series| &mut series.points)
        .for_each(|point| point.step = point.step.saturating_sub(1));
    log.notes.push(format!(
        "step numbers: {} counts from 0, so its step 0 was taken for step 1 of {}",
        other.name, log.name
    ));
    Cow::Owned(log)
}

fn describe(series: &Series, points: [Point; 2]) -> (Location, Cause) {
    let (step, [old, new]) = (points[0].step, points.map(|point| point.value));
    let relative = Some(relative_difference(old, new)).filter(|relative| relative.is_finite() && old != 0.0);
    let size =
        relative.map(|relative| format!("; relative difference {:.2}", Number(relative))).unwrap_or_default();
    let text = format!("{}: {} became {}{size}", series.name, points[0], points[1]);
    let location = Location {
        tensor: Some(series.name.clone()),
        old: Some(Number(old)),
        new: Some(Number(new)),
        relative_l2: relative,
        ..Location::new(step, 0, series.phase, text)
    };
    let (kind, text) = match () {
        _ if !old.is_finite() || !new.is_finite() => {
            (CauseKind::NonFinite, "NaN or infinity appears on one side only.")
        }
        _ if names::is_learning_rate(&series.name) => {
            (CauseKind::Hyperparameter, "The learning rates differ.")
        }
        _ if !names::is_loss(&series.name) => (
            CauseKind::Unknown,
            "Scalars cannot tell rounding from a bug. If this one is a timing, leave it out with --ignore.",
        ),
        _ => (CauseKind::Unknown, "Scalars cannot tell rounding from a bug, nor name a tensor."),
    };
    (location, Cause { kind, text: text.into() })
}
