//! Why do two runs of a script, or two versions of it, differ?

use std::path::Path;

use anyhow::{Context, Result};

use super::operators::{Trace, culprit};
use super::reruns::{Reruns, Runner, Traced, Trial, is_whole, read_step, steps_to};
use super::{Bisection, Culprit, DeadEnd, Operator, Repeatability, Search, draws};
use crate::verdict::{Cause, CauseKind, Finding, Location, Parting, Verdict};

/// A run that differs every time may do so at an earlier step when it is traced.
const TRACE_ATTEMPTS: usize = 3;

/// `reference` is `None` to compare the command with itself.
pub fn bisect_commands(
    reruns: &mut Reruns,
    reference: Option<&dyn Runner>,
    command: &dyn Runner,
) -> Result<Bisection> {
    reruns.options.stop_at_rounding = !reruns.options.allow_rounding;
    let (is_one_version, reference) = (reference.is_none(), reference.unwrap_or(command));
    let mut round = None;
    for horizon in reruns.horizons() {
        let first_log = reruns.run(reference, Trial::new("the reference", horizon))?;
        let second_log = reruns.run(command, Trial::new("the command", horizon).against(&first_log))?;
        let (comparison, ..) =
            round.insert((reruns.compare(&first_log, &second_log, None)?, first_log, second_log));
        if !comparison.outcome.passed() || is_whole(comparison, horizon) {
            break;
        }
    }
    let (mut comparison, first_log, second_log) = round.context("there is no step to look at")?;
    let Some(mut finding) = comparison.outcome.finding().filter(|_| comparison.outcome.failed()).cloned()
    else {
        return Ok(reruns.conclude(comparison, Search::NotNeeded));
    };
    let step = finding.location.step;

    let other_version = (!is_one_version).then_some(reference);
    let repeatability = match repeat(reruns, command, other_version, [&first_log, &second_log], step) {
        Ok(repeatability) => repeatability,
        Err(error) => {
            let culprit = Err(DeadEnd::RepeatFailed(error.into()));
            return Ok(reruns.conclude(comparison, Search::Commands { repeatability: None, culprit }));
        }
    };
    let has_drifted = comparison.drift.as_ref().is_some_and(|drift| drift.onset.step < step);
    let culprit = match repeatability {
        Repeatability::Transient => {
            finding.cause = Cause::Transient(finding.cause.kind());
            Err(DeadEnd::Transient)
        }
        _ => find_culprit(reruns, [reference, command], &first_log, &mut finding, has_drifted)
            .unwrap_or_else(|error| Err(DeadEnd::TraceFailed(error.into()))),
    };
    comparison.outcome.finding_mut().into_iter().for_each(|own| own.clone_from(&finding));
    Ok(reruns.conclude(comparison, Search::Commands { repeatability: Some(repeatability), culprit }))
}

/// The inner error says why nothing is to blame. An operator is also added to the `finding`.
fn find_culprit(
    reruns: &mut Reruns,
    runners: [&dyn Runner; 2],
    earlier_log: &Path,
    finding: &mut Finding,
    has_drifted: bool,
) -> Result<Result<Culprit, DeadEnd>> {
    let Location { step, rank, .. } = finding.location;
    let mut trace_draws = |Parting { generator, step }: &Parting| {
        let trial = |label| Trial::tracing(label, Traced::Draws, *step, earlier_log);
        let old = reruns.run(runners[0], trial("the reference's random draws")?)?;
        let new = reruns.run(runners[1], trial("the command's random draws")?)?;
        Ok(draws::culprit([&old, &new], rank, generator)?.map(Culprit::Draw).ok_or(DeadEnd::NoDrawToBlame))
    };
    match &finding.cause {
        Cause::StrayDraw(parting) | Cause::DataAfterDraw(parting) => return trace_draws(parting),
        Cause::OtherGeneratorState => {
            let name = finding.location.tensor.as_deref().unwrap_or_default();
            // A later pass of the step has a number behind the name.
            return trace_draws(&Parting { generator: name.split('#').next().unwrap_or(name).into(), step });
        }
        cause if cause.kind() == CauseKind::Restore => return Ok(Err(DeadEnd::BeforeFirstStep)),
        _ if has_drifted => return Ok(Err(DeadEnd::AfterDrift)),
        _ => {}
    }
    Ok(trace(reruns, runners, earlier_log, step)?.map(|(location, operator)| {
        if location.step < step {
            finding.location = location;
        }
        finding.location.operator = Some((operator.name.clone(), operator.backward_of.clone()));
        Culprit::Operator(operator)
    }))
}

/// Runs the command once more, and then the other version too if the command is not to blame.
fn repeat(
    reruns: &mut Reruns,
    command: &dyn Runner,
    other_version: Option<&dyn Runner>,
    [first, second]: [&Path; 2],
    step: u64,
) -> Result<Repeatability> {
    let mut again = |runner, label, [own, other]: [&Path; 2]| {
        let log = reruns.run(runner, Trial::new(label, steps_to(first, step)?))?;
        Ok::<_, anyhow::Error>(match reruns.compare(own, &log, Some(step))?.outcome.verdict() {
            Some(Verdict::Identical) => Repeatability::Repeatable,
            _ if reruns.compare(other, &log, Some(step))?.outcome.passed() => Repeatability::Transient,
            _ => Repeatability::DiffersEveryTime,
        })
    };
    match (again(command, "the command again", [second, first])?, other_version) {
        (Repeatability::Repeatable, Some(reference)) => {
            again(reference, "the reference again", [first, second])
        }
        // Two of three runs of one command agree, so the first had the fault.
        (Repeatability::Repeatable, None) => Ok(Repeatability::Transient),
        (found, _) => Ok(found),
    }
}

/// Reruns both sides with every operator of one step written down. The inner error says why none is to blame.
fn trace(
    reruns: &mut Reruns,
    runners: [&dyn Runner; 2],
    earlier_log: &Path,
    mut step: u64,
) -> Result<Result<(Location, Operator), DeadEnd>> {
    reruns.options.stop_at_rounding = true;
    for _ in 0..TRACE_ATTEMPTS {
        // The initial state is made on the way to step 1.
        let traced_step = step.max(1);
        let trial = |label| Trial::tracing(label, Traced::Operators, traced_step, earlier_log);
        let logs = [
            reruns.run(runners[0], trial("the reference's operators")?)?,
            reruns.run(runners[1], trial("the command's operators")?)?,
        ];
        let comparison = reruns.compare(&logs[0], &logs[1], None)?;
        let Some(first) = comparison.first_difference().cloned() else { continue };
        if first.step.max(1) < traced_step {
            step = first.step;
            continue;
        }
        let side = |log: &Path| {
            Ok::<_, anyhow::Error>(
                Trace::read(log, first.rank)?
                    .aimed_at(&read_step(log, first.rank, Some(first.step))?, &first),
            )
        };
        let found = culprit(&side(&logs[0])?, &side(&logs[1])?).map(|operator| (first, operator));
        return Ok(found.ok_or(DeadEnd::NoOperatorToBlame));
    }
    Ok(Err(DeadEnd::NotShownWhileTraced))
}
