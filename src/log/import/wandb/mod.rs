//! A run of Weights & Biases, from the `.wandb` file that it keeps online and offline.

mod history;
mod messages;
mod records;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use prost::Message;

use super::{Hints, ImportFailure, Scalars, json};
use crate::log::compression::{self, Input};
use history::History;
use messages::Record;
use records::Records;

pub fn recognises(start: &[u8]) -> bool {
    start.starts_with(records::MAGIC)
}

/// The `.wandb` files directly in `folder`. A run's folder has exactly one.
pub fn run_files(folder: &Path) -> Vec<PathBuf> {
    let is_run = |path: &PathBuf| {
        let name = path.to_string_lossy();
        name.trim_end_matches(".gz").trim_end_matches(".zst").ends_with(".wandb") && path.is_file()
    };
    folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()).filter(is_run).collect()
}

/// `None` if the folder is not that of a run.
pub(super) fn read_folder(folder: &Path, hints: &Hints) -> Result<Option<Scalars>> {
    let files = run_files(folder);
    ensure!(files.len() < 2, "it holds {} runs of Weights & Biases; name the file of one", files.len());
    let read = |file: &PathBuf| {
        read_file(compression::open(file)?, hints).with_context(|| format!("in {}", file.display()))
    };
    files.first().map(read).transpose()
}

pub(super) fn read_file(input: Input, hints: &Hints) -> Result<Scalars> {
    let (mut records, mut history) = (Records::new(input)?, History::new(hints));
    let (mut config, mut summary, mut exit) = (BTreeMap::new(), BTreeMap::new(), None);
    while let Some(bytes) = records.read()? {
        let record = Record::decode(bytes).with_context(|| records::damaged(records.number))?;
        let place = || format!("in record {}", records.number);
        if let Some(row) = record.history {
            history.add(row).with_context(place)?;
        }
        if let Some(change) = record.config.or(record.run.and_then(|run| run.config)) {
            for item in change.updated {
                config.insert(item.name(), item.leaves().with_context(place)?);
            }
            for item in change.removed {
                config.remove(&item.name());
            }
        }
        summary.extend(
            record.summary.into_iter().flat_map(|change| change.updated).map(|item| (item.name(), item)),
        );
        exit = record.exit.or(exit);
    }
    history.add_summary(summary.into_values()).context("in its summary")?;
    let mut scalars = history.finish()?;
    let settings = config.into_values().flatten().filter(|(name, _)| !name.starts_with("_wandb"));
    scalars.config = settings.map(|(name, text)| (name, json::setting(&text))).collect();
    let failure = match exit {
        Some(exit) if exit.code != 0 => Some(ImportFailure::ExitCode(exit.code)),
        Some(exit) if !exit.is_incomplete && !records.is_cut_off => None,
        _ => Some(ImportFailure::NoExit),
    };
    scalars.failure = failure.map(Into::into).or(scalars.failure);
    Ok(scalars)
}
