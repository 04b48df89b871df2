//! `check` of a distributed run: each rank by itself, and then the replicas against each other.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;

use super::{Check, Guards, check_log};
use crate::compare::{Comparison, Options, compare_logs};
use crate::log::{Header, Reader, UnseenKind, ranks};
use crate::verdict::{Cause, CauseKind, Finding, Gap, Location, Observed, Question, ReplicaDrift};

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
    if world_size > 1 {
        match check_replicas(set, world_size)? {
            Some(replicas) => all.push(replicas),
            None => all[0].outcome.add_gaps([Gap::NoReplicas]),
        }
    }
    Ok(Check::merge(all))
}

/// Looks for replicas whose parameters have drifted apart. `None` if there are no replicas.
pub fn check_replicas(set: &Path, world_size: u32) -> Result<Option<Check>> {
    let open = |rank| ranks::open(set, rank, world_size);
    let mut replicas: BTreeMap<Option<String>, Vec<u32>> = BTreeMap::new();
    for rank in 0..world_size {
        replicas.entry(open(rank)?.header().shard.clone()).or_default().push(rank);
    }
    replicas.retain(|_, ranks| ranks.len() > 1);

    let options = Options { only_parameters: true, ..Options::default() };
    let against =
        |base: u32, rank: u32| Ok(as_replicas(compare_logs(open(base)?, open(rank)?, options.clone()), base));
    let moment = |check: &Check| check.outcome.location().map(Location::moment);
    let mut all = Vec::new();
    for ranks in replicas.values() {
        let mut found = ranks[1..].iter().map(|&rank| against(ranks[0], rank)).collect::<Result<Vec<_>>>()?;
        // If all others part from the first rank at once, and not from each other, it is the odd one.
        let first = moment(&found[0]);
        let all_part_at_once =
            found.len() > 1 && first.is_some() && found.iter().all(|check| moment(check) == first);
        if all_part_at_once && moment(&against(ranks[1], ranks[2])?) != first {
            found.insert(0, against(ranks[1], ranks[0])?);
        }
        all.extend(found);
    }
    Ok((!all.is_empty()).then(|| Check::merge(all)))
}

/// Replicas share their arithmetic, so even a difference of rounding is a fault.
fn as_replicas(comparison: Comparison, base: u32) -> Check {
    let is_corruption =
        comparison.outcome.finding().is_some_and(|found| found.cause.kind() == CauseKind::Corruption);
    let fault = comparison.first_difference().cloned().map(|location| {
        let drift = match location.step {
            0 => ReplicaDrift::NeverAlike,
            _ if is_corruption => ReplicaDrift::Corruption,
            _ => ReplicaDrift::Unknown,
        };
        Finding { cause: Cause::Replicas { rank: location.rank, base, drift }, location }
    });
    let mut outcome = comparison.outcome;
    outcome.revise(|evidence| {
        evidence.question = Question::IsHealthy;
        if let Some(fault) = fault {
            evidence.observed = Observed::Fault(fault);
        }
        if evidence.gaps.contains(&Gap::Unseen(UnseenKind::WorldSizeChanged.into())) {
            evidence.gaps.retain(|gap| !matches!(gap, Gap::StepsOnlyIn { .. }));
        }
        // Each rank's own check lists what its recorder could not see.
        evidence.gaps.retain(Gap::withholds_pass);
        for gap in &mut evidence.gaps {
            if matches!(gap, Gap::StepsOnlyIn { .. }) {
                *gap = Gap::ReplicasOfUnequalLength;
            }
        }
    });
    Check {
        ranks: comparison.ranks,
        steps_checked: comparison.steps_compared,
        last_healthy_step: comparison.identical_steps.map(|[_, last]| last),
        ..Check::new(outcome)
    }
}
