//! Finds the logs in the files and folders that the user named.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::log::import::tensorboard::is_event_file;

pub struct Candidate {
    pub path: PathBuf,
    /// By the user, rather than found in a folder.
    pub is_named: bool,
}

/// In order of name, and each once: a log that is named twice must not vote twice.
pub fn find(paths: &[PathBuf]) -> Result<Vec<Candidate>> {
    let (mut found, mut seen) = (Vec::new(), HashSet::new());
    for path in paths {
        add(path, true, &mut seen, &mut found).with_context(|| format!("cannot read {}", path.display()))?;
    }
    Ok(found)
}

fn add(path: &Path, is_named: bool, seen: &mut HashSet<PathBuf>, found: &mut Vec<Candidate>) -> Result<()> {
    if !seen.insert(path.canonicalize().unwrap_or_else(|_| path.into())) {
        return Ok(());
    }
    let mut entries = Vec::new();
    if path.is_dir() {
        entries = path.read_dir()?.map(|entry| Ok(entry?.path())).collect::<Result<_>>()?;
    }
    // A folder of event files is one run with its restarts.
    if !path.is_dir() || entries.iter().any(|entry| is_event_file(entry)) {
        found.push(Candidate { path: path.into(), is_named });
        return Ok(());
    }
    entries.sort();
    let is_hidden =
        |entry: &&PathBuf| entry.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
    let is_special = |entry: &&PathBuf| entry.exists() && !entry.is_file() && !entry.is_dir();
    entries
        .iter()
        .filter(|entry| !is_hidden(entry) && !is_special(entry))
        .try_for_each(|entry| add(entry, false, seen, found))
}
