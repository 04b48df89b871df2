//! Finds the logs in the files and folders that the user named.

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Error, Result};

use crate::log::import::tensorboard::is_event_file;
use crate::log::import::{Unrecognised, is_tracked_run};

pub struct Candidate {
    pub path: PathBuf,
    /// By the user, rather than found in a folder.
    pub is_named: bool,
}

/// In order of name, and each once: a log that is named twice must not vote twice.
pub fn find(paths: &[PathBuf]) -> Result<Vec<Candidate>> {
    let mut search = Search::default();
    for path in paths {
        search.add(path, true, false).with_context(|| format!("cannot read {}", path.display()))?;
    }
    Ok(search.found)
}

#[derive(Default)]
struct Search {
    found: Vec<Candidate>,
    seen: HashSet<PathBuf>,
}

impl Search {
    /// A folder with event files is one run, with its restarts and all events further down.
    fn add(&mut self, path: &Path, is_named: bool, mut is_within_run: bool) -> Result<()> {
        if !self.seen.insert(path.canonicalize().unwrap_or_else(|_| path.into())) {
            return Ok(());
        }
        if !path.is_dir() || is_tracked_run(path) {
            self.found.push(Candidate { path: path.into(), is_named: is_named || path.is_dir() });
            return Ok(());
        }
        let mut entries = path.read_dir()?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
        if !is_within_run && entries.iter().any(|entry| is_event_file(entry)) {
            self.found.push(Candidate { path: path.into(), is_named: true });
            is_within_run = true;
        }
        entries.retain(|entry| {
            let is_hidden = entry.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
            let is_special = entry.exists() && !entry.is_file() && !entry.is_dir();
            !is_hidden && !is_special && !is_event_file(entry)
        });
        entries.sort();
        entries.iter().try_for_each(|entry| self.add(entry, false, is_within_run))
    }
}

/// Splits the files that could not be read into damaged logs, and what never was a log.
pub fn sort_out(logs: &[PathBuf], failures: Vec<(Candidate, Error)>) -> [Vec<(Candidate, Error)>; 2] {
    let extension = |path: &Path| {
        let name = path.to_string_lossy();
        Path::new(name.trim_end_matches(".gz").trim_end_matches(".zst")).extension().map(OsStr::to_owned)
    };
    let extensions: HashSet<_> = logs.iter().map(|log| extension(log)).collect();
    let names: HashSet<_> = logs.iter().map(|log| log.file_name()).collect();
    let mut counts = HashMap::<_, usize>::new();
    failures
        .iter()
        .for_each(|(file, _)| *counts.entry(file.path.file_name().map(OsStr::to_owned)).or_default() += 1);
    let is_log = |(Candidate { path, is_named }, error): &(Candidate, Error)| {
        // Such as the `config.json` beside each `trainer_state.json`.
        let is_companion = error.is::<Unrecognised>()
            && !names.contains(&path.file_name())
            && counts[&path.file_name().map(OsStr::to_owned)] > 1;
        *is_named || (extensions.contains(&extension(path)) && !is_companion)
    };
    let (damaged, others) = failures.into_iter().partition(is_log);
    [damaged, others]
}
