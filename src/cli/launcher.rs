//! `train` as one of the many tasks that `torchrun` or Slurm starts. Without DDP, they share only their flags.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::log::ranks;

/// The rank, the local rank and the number of tasks. `torchrun` comes first, since Slurm may have started it.
const VARIABLES: [[&str; 3]; 3] = [
    ["RANK", "LOCAL_RANK", "WORLD_SIZE"],
    ["SLURM_PROCID", "SLURM_LOCALID", "SLURM_STEP_NUM_TASKS"],
    ["SLURM_PROCID", "SLURM_LOCALID", "SLURM_NTASKS"],
];

#[derive(Clone, Copy)]
pub struct Task {
    pub rank: u32,
    pub local_rank: u32,
    pub count: u32,
}

impl Task {
    /// `None` for a process that runs alone.
    pub fn find() -> Option<Self> {
        Self::of_launcher().filter(|task| task.count > 1)
    }

    /// It may be the only task of its launch.
    pub fn of_launcher() -> Option<Self> {
        let number = |name: &str| std::env::var(name).ok()?.parse().ok();
        // The script of a batch job is told of all its tasks, but is none of them.
        let is_batch_script = number("SLURM_JOB_ID").is_some() && number("SLURM_PROCID") == Some(0);
        let mut sources = VARIABLES.iter().take(if is_batch_script { 2 } else { 3 });
        sources.find_map(|&[rank, local_rank, count]| {
            Some(Self { rank: number(rank)?, local_rank: number(local_rank)?, count: number(count)? })
        })
    }

    pub fn own(self, path: &Path) -> PathBuf {
        ranks::marked(path, self.rank)
    }
}

/// `samerun train --format json` in a process of its own, which is no task even if this one is.
pub fn train_alone() -> Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    command.args(["train", "--format", "json"]);
    VARIABLES.iter().for_each(|[rank, ..]| _ = command.env_remove(rank));
    Ok(command)
}
