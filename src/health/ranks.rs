//! `check` of a distributed run: each rank by itself, and then the replicas against each other.

use std::path::Path;

use anyhow::Result;

use super::{Check, Guards, Replicas, check_log, result};
use crate::log::{Header, Reader, Step, UnseenKind, ranks};
use crate::verdict::{Gap, Outcome};

/// `first` is the open log at `set`. Only that of rank 0 stands for all ranks.
pub fn check_set(set: &Path, first: Reader, guards: Guards, is_traced: bool) -> Result<Check> {
    let Header { rank, world_size, .. } = *first.header();
    let mut first = check_log(first, guards, is_traced);
    if rank > 0 {
        first.outcome.add_gaps([Gap::OtherRanks(rank)]);
        return Ok(first);
    }
    let mut all = vec![first];
    for rank in 1..world_size {
        all.push(check_log(ranks::open(set, rank, world_size)?, guards, is_traced));
    }
    if world_size > 1 && !guards.local_updates {
        match check_replicas(set, world_size)? {
            Some(replicas) => all.push(replicas),
            None => all[0].outcome.add_gaps([Gap::NoReplicas]),
        }
    }
    Ok(Check::merge(all))
}

/// Looks for replicas whose parameters have drifted apart. `None` if there are no replicas.
pub fn check_replicas(set: &Path, world_size: u32) -> Result<Option<Check>> {
    let mut logs =
        (0..world_size).map(|rank| ranks::open(set, rank, world_size)).collect::<Result<Vec<_>>>()?;
    logs.iter_mut().for_each(Reader::skip_metrics);
    let headers: Vec<_> = logs.iter().map(|log| log.header().clone()).collect();
    let mut ahead: Vec<Option<Step>> = vec![None; logs.len()];
    let (mut replicas, mut fault, mut failure) = (Replicas::default(), None, None);
    let (mut last_alike, mut is_uneven) = (None, false);
    while fault.is_none() && failure.is_none() {
        for (log, next) in logs.iter_mut().zip(&mut ahead).filter(|(_, next)| next.is_none()) {
            *next = log.next_step().map_err(|error| failure = Some(error.into())).ok().flatten();
        }
        let Some(number) = ahead.iter().flatten().map(|step| step.number).min() else { break };
        let due = headers
            .iter()
            .zip(&mut ahead)
            .filter_map(|(header, next)| Some((header, next.take_if(|step| step.number == number)?)));
        let (present, steps): (Vec<_>, Vec<_>) = due.unzip();
        // What a script adds after its last step, it may add on one rank only.
        is_uneven |=
            failure.is_none() && present.len() < headers.len() && !steps.iter().all(Step::is_closing);
        fault = replicas.push(&present, &steps);
        if fault.is_none() && !steps[0].is_left_out() {
            last_alike = Some(number);
        }
    }
    if replicas.steps_compared == 0 {
        return Ok(None);
    }
    let is_elastic = logs.iter().any(|log| log.unseen().contains(&UnseenKind::WorldSizeChanged.into()));
    let last_healthy_step =
        last_alike.filter(|&step| fault.as_ref().is_none_or(|fault| step < fault.location.step));
    let mut evidence = result::evidence(replicas.steps_compared, fault, failure);
    evidence.gaps.extend((is_uneven && !is_elastic).then_some(Gap::ReplicasOfUnequalLength));
    Ok(Some(Check {
        ranks: Some(world_size),
        steps_checked: replicas.steps_compared,
        last_healthy_step,
        ..Check::new(Outcome::of(evidence))
    }))
}
