//! Decides whether the old logs give way to the new ones.

use std::collections::HashSet;
use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::log::{Header, Outcome, Progress, Reader, Role, Step, progress, ranks, replace};

/// Why a golden log stays, though the run that was to replace it has not failed.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Kept {
    #[error("the run is faulty")]
    Faulty,
    #[error("the run ends in NaN or infinity")]
    NonFinite,
    #[error(
        "the run began anew with other weights than the attempt before it, so it may be the tail of a resume"
    )]
    MayBeATail,
    #[error("the run took some steps of the old log again, with other bits")]
    OtherBits,
    #[error("the run ended after {steps} steps, and the old log has {old_steps}")]
    Short { steps: u64, old_steps: u64 },
}

/// Keeps a run that was to replace a golden log, and has not, from passing.
#[derive(Debug, thiserror::Error)]
#[error("{reason}, so {set} stays as it was; {}", match .reason {
    Kept::Short { steps, .. } => format!("run it again to its end, or pass --num-steps {steps} if it is meant to be shorter"),
    Kept::MayBeATail => "seed the run, remove its checkpoint and the partial log, and run it from its start".into(),
    Kept::OtherBits => "pass --force to replace it".into(),
    _ => "mend the run, or remove that log first".into(),
})]
pub struct NotReplaced {
    pub set: PathBuf,
    pub reason: Kept,
}

/// Follows whether a run ends in NaN or infinity. One that recovers from an overflow does not.
#[derive(Default)]
pub struct Finiteness {
    /// A weight may be a mask, and infinite from the start.
    infinite_at_start: u64,
    /// The optimizers whose latest step was not finite, each by the name of its first parameter.
    broken: HashSet<String>,
}

impl Finiteness {
    pub fn add(&mut self, step: &Step) {
        let Some(role) = step.find_role(&Role::Parameter) else { return };
        let (weights, first) =
            (&step.roles[role].fingerprint.values, &step.layout.slots[step.layout.roles[role][0]].name);
        if step.number == 0 {
            *self = Self { infinite_at_start: weights.infinite, ..Self::default() };
        } else if weights.nan > 0
            || weights.infinite > self.infinite_at_start
            || step.loss.is_some_and(|loss| !loss.0.is_finite())
        {
            self.broken.insert(first.clone());
        } else {
            self.broken.remove(first);
        }
    }

    pub fn is_broken(&self) -> bool {
        !self.broken.is_empty()
    }
}

/// The training steps of a log that is whole. Any other file is no reference, and counts as none.
pub fn steps_of(log: &Path) -> u64 {
    let count = || -> Result<u64> {
        let (mut reader, mut steps) = (Reader::open(log)?, 0);
        reader.skip_metrics();
        while let Some(step) = reader.next_step()? {
            steps += u64::from(step.number > 0);
        }
        Ok(steps)
    };
    count().unwrap_or(0)
}

pub fn discard_partials(set: &Path, own: &[u32]) -> Result<()> {
    own.iter().map(|&rank| replace::partial(&ranks::path(set, rank))).try_for_each(|partial| {
        std::fs::remove_file(&partial).with_context(|| format!("cannot remove {}", partial.display()))
    })
}

/// Puts the partial logs of the run with this `header` in place. Returns false if other launchers have yet to finish.
///
/// Of the ranks that are not `own`, those count whose files can be seen from here.
pub fn replace_set(set: &Path, header: &Header, own: &[u32]) -> Result<bool> {
    // Launchers that share a folder take turns.
    let folder = File::open(replace::resolved(set).with_file_name("."));
    _ = folder.as_ref().map(File::lock);

    let is_of_run = |log: &Path| Reader::open(log).is_ok_and(|log| log.header().run == header.run);
    let is_good = |log: &Path| match progress(log) {
        Some(Progress::Ended(end)) => {
            end.outcome != Outcome::Failed && !(end.may_continue && end.reason.is_some())
        }
        _ => false,
    };
    let mut replaced = Vec::new();
    for rank in 0..header.world_size {
        let path = ranks::path(set, rank);
        let partial = replace::partial(&path);
        if partial.is_file() && (own.contains(&rank) || (is_of_run(&partial) && is_good(&partial))) {
            replaced.push(path);
        } else if (path.is_file() || partial.is_file()) && !is_of_run(&path) {
            return Ok(false);
        }
    }
    replace::replace_all(&replaced)?;

    for rank in ranks::existing(set).into_iter().filter(|&rank| rank >= header.world_size) {
        let stale = ranks::path(set, rank);
        if Reader::open(&stale).is_ok_and(|log| log.header().rank == rank) {
            _ = std::fs::remove_file(stale);
        }
    }
    Ok(true)
}
