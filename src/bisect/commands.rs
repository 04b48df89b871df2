//! Why do two runs of a script, or two versions of it, differ?

use std::path::Path;

use anyhow::{Context, Result};

use super::lab::{Lab, Runner, Trial, is_whole, read_step, steps_to};
use super::operators::{Trace, culprit};
use super::{Bisection, Operator, Repeatability};
use crate::compare::{Cause, CauseKind, Findings, Location, Verdict};

/// A run that differs every time may do so at an earlier step when it is traced.
const TRACE_ATTEMPTS: usize = 3;

/// `reference` is `None` to compare the command with itself.
pub fn bisect_commands(
    lab: &mut Lab,
    reference: Option<&dyn Runner>,
    command: &dyn Runner,
) -> Result<(Findings, Bisection)> {
    lab.options.stop_at_rounding = !lab.options.allow_rounding;
    let (is_one_version, reference) = (reference.is_none(), reference.unwrap_or(command));
    let mut round = None;
    for horizon in lab.horizons() {
        let first_log = lab.run(reference, Trial::new("the reference", horizon))?;
        let second_log = lab.run(command, Trial::new("the command", horizon).against(&first_log))?;
        let (findings, ..) =
            round.insert((lab.compare(&first_log, &second_log, None)?, first_log, second_log));
        if !findings.passed || is_whole(findings, horizon) {
            break;
        }
    }
    let (mut findings, first_log, second_log) = round.context("there is no step to look at")?;
    let Some(step) = findings.first.as_ref().filter(|_| findings.exit_code() == 1).map(|first| first.step)
    else {
        return Ok((findings, lab.bisection()));
    };

    let other_version = (!is_one_version).then_some(reference);
    let repeatability = match repeat(lab, command, other_version, [&first_log, &second_log], step) {
        Ok(repeatability) => repeatability,
        Err(error) => {
            return Ok((
                findings,
                Bisection { remark: Some(format!("The search ended here: {error:#}")), ..lab.bisection() },
            ));
        }
    };
    let has_drifted = findings.drift.as_ref().is_some_and(|drift| drift.onset.step < step);
    let traced = match repeatability {
        Repeatability::Transient => {
            Err("A fault that does not repeat cannot be traced to its operator.".into())
        }
        _ if has_drifted => {
            Err("After rounding drift no operator has equal inputs; bisect in one environment to name it."
                .into())
        }
        _ => trace(lab, [reference, command], &first_log, step)
            .unwrap_or_else(|error| Err(format!("No operator is named: {error:#}"))),
    };

    if let (Repeatability::Transient, Some(cause)) = (repeatability, &mut findings.cause) {
        let kind = if cause.kind == CauseKind::Rounding { CauseKind::Unknown } else { cause.kind };
        *cause = Cause {
            kind,
            text: "It happened in one run of three: suspect the machine, or a rare race.".into(),
        };
    }
    let (operator, remark) = match traced {
        Ok((location, operator)) => {
            let name = operator
                .backward_of
                .as_ref()
                .map_or(operator.name.clone(), |node| format!("{} in {node}", operator.name));
            let earlier =
                findings.first.take().filter(|first| first.step <= location.step).unwrap_or(location);
            findings.first = Some(Location { operator: Some(name), ..earlier });
            (Some(operator), None)
        }
        Err(remark) => (None, Some(remark)),
    };
    Ok((findings, Bisection { repeatability: Some(repeatability), operator, remark, ..lab.bisection() }))
}

/// Runs the command once more, and then the other version too if the command is not to blame.
fn repeat(
    lab: &mut Lab,
    command: &dyn Runner,
    other_version: Option<&dyn Runner>,
    [first, second]: [&Path; 2],
    step: u64,
) -> Result<Repeatability> {
    let mut again = |runner, label, [own, other]: [&Path; 2]| {
        let log = lab.run(runner, Trial::new(label, steps_to(first, step)?))?;
        Ok::<_, anyhow::Error>(match lab.compare(own, &log, Some(step))?.verdict {
            Verdict::Identical => Repeatability::Repeatable,
            _ if lab.compare(other, &log, Some(step))?.passed => Repeatability::Transient,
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
    lab: &mut Lab,
    runners: [&dyn Runner; 2],
    earlier_log: &Path,
    mut step: u64,
) -> Result<Result<(Location, Operator), String>> {
    lab.options.stop_at_rounding = true;
    for _ in 0..TRACE_ATTEMPTS {
        // The initial state is made on the way to step 1.
        let traced_step = step.max(1);
        let trial = |label| {
            Ok::<_, anyhow::Error>(Trial {
                trace_step: Some(traced_step),
                ..Trial::new(label, steps_to(earlier_log, traced_step)?)
            })
        };
        let logs = [
            lab.run(runners[0], trial("the reference's operators")?)?,
            lab.run(runners[1], trial("the command's operators")?)?,
        ];
        let findings = lab.compare(&logs[0], &logs[1], None)?;
        let Some(first) = findings.drift.map(|drift| drift.onset).or(findings.first) else { continue };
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
        return Ok(found.ok_or_else(|| "No operator of PyTorch made the difference: it comes from the data, a generator or a setting.".into()));
    }
    Ok(Err("The difference did not show while operators were traced.".into()))
}
