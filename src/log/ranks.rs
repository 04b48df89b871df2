//! A distributed run has one log per rank, and the path of rank 0's names the set.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::compression::is_compressed;
use super::{Header, LogError, Reader};

/// `ref.jsonl` for rank 0, `ref.rank1.jsonl` for rank 1.
pub fn path(set: &Path, rank: u32) -> PathBuf {
    if rank == 0 { set.into() } else { marked(set, rank) }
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
    Ok(reader)
}

/// Refuses a log of another rank, or of a run with another number of them.
pub fn require(reader: &Reader, rank: u32, world_size: u32) -> Result<()> {
    let Header { rank: own_rank, world_size: own_size, .. } = *reader.header();
    let (found, wanted) = ([own_rank, own_size], [rank, world_size]);
    ensure!(found == wanted, LogError::OtherRank { name: reader.name().into(), found, wanted });
    Ok(())
}
