//! Tells how new logs differ from those that they are about to replace.

use std::path::Path;

use anyhow::Result;

use crate::compare::{Comparison, Logs, Options, compare_all, compare_logs};
use crate::log::{Header, Reader, holds_the_same, ranks, replace};

pub enum Replacement {
    /// The old logs stay, since the new ones would hold nothing new.
    Needless,
    /// The old logs are the reference of this comparison.
    Done(Box<Comparison>),
}

/// Looks at the partial logs of the `own` ranks of the run with this `header`.
pub fn judge(set: &Path, header: &Header, own: &[u32]) -> Replacement {
    let comparison = compare(set, header, own).unwrap_or_else(Comparison::failed);
    let is_same = |&rank: &u32| {
        let old = ranks::path(set, rank);
        holds_the_same(&old, &replace::partial(&old)).unwrap_or(false)
    };
    // Other launchers cannot know of this decision, and a set must be of one run.
    match own.len() == header.world_size as usize && comparison.outcome.passed() && own.iter().all(is_same) {
        true => Replacement::Needless,
        false => Replacement::Done(comparison.into()),
    }
}

fn compare(set: &Path, header: &Header, own: &[u32]) -> Result<Comparison> {
    let new = |&rank: &u32| Reader::open(&replace::partial(&ranks::path(set, rank)));
    let first = Reader::open(&ranks::path(set, own[0]))?;
    if own.len() == header.world_size as usize && !header.goes_rank_by_rank(first.header()) {
        let new = Logs::of_all_ranks(own.iter().map(new).collect::<Result<_>>()?);
        return Ok(compare_all(Logs::of_set(set, first)?, new, Options::default(), true));
    }
    let of_rank = |rank: &u32| {
        Ok(compare_logs(ranks::open(set, *rank, header.world_size)?, new(rank)?, Options::default()))
    };
    own.iter().map(of_rank).collect::<Result<Vec<_>>>().map(Comparison::merge)
}
