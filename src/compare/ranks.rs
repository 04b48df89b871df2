//! Comparisons over the ranks of distributed runs.

use std::path::Path;

use anyhow::Result;

use super::{Comparison, Logs, Options, compare_all, compare_logs};
use crate::log::{Header, Reader, ranks};
use crate::verdict::Gap;

/// Compares two logs, or, if they name sets, every rank of one with the same rank of the other.
///
/// Sets that are sharded otherwise are compared as wholes.
pub fn compare_sets(
    reference: (&Path, Reader),
    run: (&Path, Reader),
    options: &Options,
) -> Result<Comparison> {
    let Header { rank, world_size, .. } = *reference.1.header();
    if (rank, run.1.header().rank) == (0, 0) && !run.1.header().goes_rank_by_rank(reference.1.header()) {
        let [reference, run] = [reference, run].map(|(set, first)| Logs::of_set(set, first));
        return Ok(compare_all(reference?, run?, options.clone(), true));
    }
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
        first.outcome.add_gaps([Gap::OtherRanks(rank)]);
        return Ok(first);
    }
    let mut all = vec![first];
    for rank in 1..world_size {
        let open = |set| ranks::open(set, rank, world_size);
        match open(reference.0).and_then(|reference| Ok((reference, open(run.0)?))) {
            Ok((reference, run)) => all.push(compare(reference, run)),
            Err(error) => {
                all.push(Comparison::failed(error));
                break;
            }
        }
    }
    Ok(Comparison::merge(all))
}
