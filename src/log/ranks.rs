//! A distributed run has one log per rank, and the path of rank 0's names the set.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::compression::is_compressed;
use super::replace::resolved;
use super::{Header, LogError, Reader};

/// `ref.jsonl` for rank 0, `ref.rank1.jsonl` for rank 1. A link to rank 0's log stands for the set too.
pub fn path(set: &Path, rank: u32) -> PathBuf {
    match marked(set, rank) {
        _ if rank == 0 => set.into(),
        beside if beside.symlink_metadata().is_ok() => beside,
        _ => marked(&resolved(set), rank),
    }
}

/// The ranks above 0 for which a file of this set's name exists, in their order.
pub fn existing(set: &Path) -> Vec<u32> {
    let folders = [set.parent().unwrap_or(set).join("."), super::destination::folder_of(set)];
    let entries = folders.iter().flat_map(|folder| folder.read_dir()).flatten().flatten();
    let rank_in = |name: &str| name.rsplit_once(".rank")?.1.split('.').next()?.parse().ok();
    let named: BTreeSet<u32> =
        entries.filter_map(|entry| rank_in(&entry.file_name().to_string_lossy())).collect();
    named.into_iter().filter(|&rank| rank > 0 && path(set, rank).is_file()).collect()
}

/// The path with `.rankN` before its extension, and before that of its compression.
pub fn marked(path: &Path, rank: u32) -> PathBuf {
    match path.extension() {
        Some(extension) if is_compressed(path) => {
            marked(&path.with_extension(""), rank).with_added_extension(extension)
        }
        Some(extension) => path.with_extension(format!("rank{rank}")).with_added_extension(extension),
        None => path.with_added_extension(format!("rank{rank}")),
    }
}

/// Opens one rank's log of a set, and checks that it is that.
pub fn open(set: &Path, rank: u32, world_size: u32) -> Result<Reader> {
    let reader = Reader::open(&path(set, rank));
    let reader = match rank {
        0 => reader?,
        _ => reader.with_context(|| {
            format!("{} needs the logs of all its {world_size} ranks beside it", set.display())
        })?,
    };
    require(&reader, rank, world_size)?;
    if rank > 0 {
        require_one_run(&Reader::open(set)?, &reader)?;
    }
    Ok(reader)
}

/// Opens each rank's log that lies beside that of rank 0. A node's own disk may hold only some.
pub fn check_visible(set: &Path) -> Result<()> {
    let Header { rank, world_size, .. } = *Reader::open(set)?.header();
    let mut others = existing(set).into_iter().filter(|&other| rank == 0 && other < world_size);
    others.try_for_each(|other| open(set, other, world_size).map(drop))
}

/// Refuses a rank's log if that of rank 0 lies beside it, and is of another run.
pub fn require_own_set(path: &Path, reader: &Reader) -> Result<()> {
    let (rank, name) = (reader.header().rank, path.file_name().unwrap_or_default().to_string_lossy());
    let first = name
        .rsplit_once(&format!(".rank{rank}"))
        .map(|(stem, rest)| path.with_file_name([stem, rest].concat()));
    match first.filter(|first| rank > 0 && first.is_file()).map(|first| Reader::open(&first)) {
        Some(Ok(first)) => require_one_run(&first, reader),
        _ => Ok(()),
    }
}

fn require_one_run(first: &Reader, other: &Reader) -> Result<()> {
    let runs = first.header().run.as_ref().zip(other.header().run.as_ref());
    ensure!(
        first.format() == other.format() && runs.is_none_or(|(first, other)| first == other),
        LogError::OtherRun { name: other.name().into(), first: first.name().into() }
    );
    Ok(())
}

/// Refuses a log of another rank, or of a run with another number of them.
pub fn require(reader: &Reader, rank: u32, world_size: u32) -> Result<()> {
    let Header { rank: own_rank, world_size: own_size, .. } = *reader.header();
    let (found, wanted) = ([own_rank, own_size], [rank, world_size]);
    ensure!(found == wanted, LogError::OtherRank { name: reader.name().into(), found, wanted });
    Ok(())
}
