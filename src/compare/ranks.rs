//! Comparisons over the ranks of distributed runs.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;

use super::{Cause, CauseKind, Findings, Options, Verdict, compare_logs};
use crate::log::{Header, Reader, ranks};

/// Compares two logs, or, if they name sets, every rank of one with the same rank of the other.
pub fn compare_sets(reference: (&Path, Reader), run: (&Path, Reader), options: &Options) -> Result<Findings> {
    let Header { rank, world_size, .. } = *reference.1.header();
    ranks::require(&run.1, rank, world_size)?;
    let are_files = reference.0.is_file() && run.0.is_file();
    let compare = |mut reference: Reader, mut run: Reader| {
        if are_files {
            reference.read_ahead();
            run.read_ahead();
        }
        compare_logs(reference, run, options.clone())
    };
    let mut first = compare(reference.1, run.1);
    if rank > 0 {
        first
            .not_compared
            .push(format!("all ranks but {rank}: name the log of rank 0 to compare the whole set"));
        return Ok(first);
    }
    let mut all = vec![first];
    for rank in 1..world_size {
        let open = |set| ranks::open(set, rank, world_size);
        match open(reference.0).and_then(|reference| Ok((reference, open(run.0)?))) {
            Ok((reference, run)) => all.push(compare(reference, run)),
            Err(error) => {
                all.push(Findings::failed(&error));
                break;
            }
        }
    }
    Ok(merge(all))
}

/// The findings of the rank that fared worst, and among those the earliest.
pub fn merge(mut ranks: Vec<Findings>) -> Findings {
    ranks.sort_by_key(|findings| {
        let gravity = match findings.verdict {
            Verdict::Diverged | Verdict::Faulty => 0,
            Verdict::Rounding if !findings.passed => 1,
            Verdict::Incomplete => 2,
            Verdict::Rounding | Verdict::WithinTolerance => 3,
            Verdict::Identical | Verdict::Healthy => 4,
        };
        (gravity, findings.first.as_ref().map(|first| first.moment()))
    });
    let merged = ranks.into_iter().reduce(|mut merged, other| {
        merged.trace = merged.trace.or(other.trace);
        merged.error = merged.error.or(other.error);
        for warning in other.warnings {
            if merged.warnings.iter().all(|known| known.kind != warning.kind) {
                merged.warnings.push(warning);
            }
        }
        merged.identical_steps =
            merged.identical_steps.zip(other.identical_steps).map(|([first, a], [_, b])| [first, a.min(b)]);
        for item in other.not_compared {
            if !merged.not_compared.contains(&item) {
                merged.not_compared.push(item);
            }
        }
        merged
    });
    merged.unwrap_or_default()
}

/// Looks, with no reference, for replicas whose parameters have drifted apart. `None` if there are no replicas.
pub fn check_replicas(set: &Path, world_size: u32) -> Result<Option<Findings>> {
    let open = |rank| ranks::open(set, rank, world_size);
    let mut replicas: BTreeMap<Option<String>, Vec<u32>> = BTreeMap::new();
    for rank in 0..world_size {
        replicas.entry(open(rank)?.header().shard.clone()).or_default().push(rank);
    }
    replicas.retain(|_, ranks| ranks.len() > 1);

    let options = Options { only_parameters: true, ..Options::default() };
    let mut all = Vec::new();
    for ranks in replicas.values() {
        let against = |base: u32, rank: u32| {
            Ok(as_replicas(compare_logs(open(base)?, open(rank)?, options.clone()), base))
        };
        let mut found = ranks[1..].iter().map(|&rank| against(ranks[0], rank)).collect::<Result<Vec<_>>>()?;
        let moments = |findings: &Findings| findings.first.as_ref().map(|first| first.moment());
        // If all others part from the first rank at once, and not from each other, it is the odd one.
        if found.len() > 1
            && found
                .iter()
                .all(|findings| moments(findings).is_some() && moments(findings) == moments(&found[0]))
        {
            let others = against(ranks[1], ranks[2])?;
            if moments(&others) != moments(&found[0]) {
                found.insert(0, against(ranks[1], ranks[0])?);
            }
        }
        all.extend(found);
    }
    Ok((!all.is_empty()).then(|| merge(all)))
}

/// Replicas share their arithmetic, so even a difference of rounding is a fault.
fn as_replicas(mut findings: Findings, base: u32) -> Findings {
    findings.first = findings.drift.take().map(|drift| drift.onset).or(findings.first);
    findings.cause = findings.first.as_ref().map(|first| {
        let (kind, advice) = match findings.cause.as_ref().map(|cause| cause.kind) {
            _ if first.step == 0 => (
                CauseKind::Init,
                "They were never alike: broadcast the parameters, or seed every rank alike.",
            ),
            Some(CauseKind::Corruption) => {
                (CauseKind::Corruption, "Looks like silent data corruption on one of them.")
            }
            _ => (
                CauseKind::Unknown,
                "Check that gradients are reduced, and clipped and applied alike on every rank.",
            ),
        };
        Cause {
            kind,
            text: format!(
                "The parameters of rank {} have drifted from those of rank {base}. {advice}",
                first.rank
            ),
        }
    });
    findings.verdict = match findings.verdict {
        Verdict::Identical => Verdict::Healthy,
        Verdict::Incomplete => Verdict::Incomplete,
        _ => Verdict::Faulty,
    };
    // The usual remedy speaks of a reference, and of a flag that `check` has no use for.
    if findings.error.as_ref().is_some_and(|error| error.contains(" lacks step")) {
        findings.error = Some(
            "the ranks took different numbers of steps, so their parameters cannot be paired to the end"
                .into(),
        );
    }
    findings.last_healthy_step = findings.identical_steps.map(|[_, last]| last);
    Findings { differences: Vec::new(), not_compared: Vec::new(), ..findings }
}
