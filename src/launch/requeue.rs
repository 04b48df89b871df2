//! Looks at the place of the new log before a job starts. A job that is queued again finds its own log there.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use sha2::{Digest, Sha256};

use super::LaunchError;
use crate::log::{
    LogError, Outcome, Progress, Reader, Step, check_access, check_path, progress, ranks, replace,
};
use crate::secret::mask;
use crate::session::Plan;

/// A log that a later process may go on with.
pub struct Unfinished {
    pub path: PathBuf,
    /// Whether a run that starts from the beginning may take its place unasked.
    pub is_spare: bool,
}

/// The same for the same command. It tells no more of a secret than the masked command does.
pub fn job_of(command: &[OsString]) -> String {
    let mut words: Vec<_> = command.iter().map(|word| word.to_string_lossy()).collect();
    // A job that is queued again gets other nodes, and tells its launcher of them.
    let mut is_value = false;
    words.retain(|word| {
        let is_flag = ["--rdzv", "--master", "--node_rank", "--node-rank", "--main_process"]
            .iter()
            .any(|start| word.starts_with(start));
        !std::mem::replace(&mut is_value, is_flag && !word.contains('=')) && !is_flag
    });
    Sha256::digest(mask(&words).join("\0"))[..8].iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Refuses what would keep the logs from being written. Returns whether they are those of this `job`, unfinished.
pub fn check(plan: &Plan, job: &str) -> Result<bool> {
    let Some(set) = &plan.generate else { return Ok(false) };
    // The tasks of `train` mark their own logs with their ranks, and are no set.
    let is_task =
        |rank: &u32| Reader::open(&ranks::path(set, *rank)).is_ok_and(|log| log.header().world_size == 1);
    let members: Vec<_> =
        [0].into_iter().chain(ranks::existing(set).into_iter().filter(|rank| !is_task(rank))).collect();
    let is_of_job = |log: &Path| Reader::open(log).is_ok_and(|log| log.header().job.as_deref() == Some(job));
    let continues = members.iter().filter_map(|&rank| unfinished(plan, rank)).any(|log| is_of_job(&log.path));
    for rank in members {
        let path = ranks::path(set, rank);
        let may_exist = plan.force || (continues && unfinished(plan, rank).is_some());
        ensure!(rank == 0 || may_exist, LaunchError::StaleRank(path));
        check_path(&path, may_exist)?;
        check_access(&path)?;
        check_access(&replace::partial(&path))?;
    }
    Ok(continues)
}

/// Under `--force`, the log that was to replace the old one comes first.
pub fn unfinished(plan: &Plan, rank: u32) -> Option<Unfinished> {
    let path = ranks::path(plan.generate.as_ref()?, rank);
    let may_continue = matches!(progress(&path), Some(Progress::Ended(end)) if end.may_continue);
    let partial = (plan.force || may_continue).then(|| replace::partial(&path));
    let candidates = partial.map(|partial| (partial, true)).into_iter().chain([(path, false)]);
    let mut unfinished = candidates.filter_map(|(path, is_partial)| {
        let is_spare = match progress(&path)? {
            Progress::CutOff => is_partial || !plan.force,
            Progress::Ended(end) if end.outcome == Outcome::Failed => is_partial || !plan.force,
            Progress::Ended(end) if end.outcome == Outcome::Finished && end.may_continue => is_partial,
            Progress::Ended(_) => return None,
        };
        Reader::open(&path).is_ok_and(|log| log.can_be_continued()).then_some(Unfinished { path, is_spare })
    });
    unfinished.next()
}

/// Reads a log that is expected to end too soon.
pub fn next_step(log: &mut Reader) -> Result<Option<Step>> {
    log.next_step().or_else(|error| match error.downcast_ref() {
        Some(LogError::CutOff { .. } | LogError::Unfinished { .. }) => Ok(None),
        _ => Err(error),
    })
}
