//! Why a recorded command gave no whole run.

use std::path::PathBuf;

/// Each message names the cause, and then the remedy if samerun knows one.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum LaunchError {
    #[error("the command failed with exit code {0}")]
    ExitCode(i32),
    #[error("the command was killed by {0}")]
    Killed(&'static str),
    #[error("the command was interrupted by {0}")]
    Interrupted(&'static str),
    #[error("the command ended while a process of it was still training; make it wait for that process")]
    Outlived,
    /// The process has given this reason itself.
    #[error("{0}")]
    ProcessFailed(String),
    #[error(
        "the process that trained as rank {rank} died after step {last_step}, killed or crashed; \
         let it exit by itself, or have samerun stop it with --num-steps"
    )]
    ProcessDied { rank: u32, last_step: u64 },
    #[error("only {found} of {expected} ranks took an optimizer step; check that every rank trains")]
    MissingRanks { found: u32, expected: u32 },
    #[error(
        "two processes train as rank {0} at once; record one run at a time, or give them ranks with torch.distributed"
    )]
    RankIsTaken(u32),
    #[error("{0} is the log of a rank of another run; remove it, choose another name, or pass --force")]
    StaleRank(PathBuf),
    #[error(
        "cannot make a scratch folder in TMPDIR or in /tmp; set TMPDIR to a short path that can be written"
    )]
    NoScratchFolder,
    #[error(
        "samerun's scratch folder was removed while the command ran, so a later process may have trained \
         unrecorded; give samerun a TMPDIR that is not cleaned"
    )]
    ScratchWasCleaned,
    /// A process has given up recording for this reason, which is empty if the disk was full.
    #[error("{}", if .0.is_empty() { "the job was not recorded to its end; its warning says why" } else { .0 })]
    NotRecorded(String),
    #[error("the nodes of the job could not settle one verdict: {0}")]
    NodesLost(String),
    #[error("{0} before its first optimizer step")]
    EndedBeforeTraining(Box<LaunchError>),
    #[error("the script {}", .0.why_none())]
    NeverStepped(super::StepOn),
    #[error(
        "the job took no further step, so its log stays unfinished; if it had taken all its steps before, compare \
         the log with --steps, or run the job again from its start"
    )]
    NothingToContinue,
    #[error("the command never imported torch, so it took no optimizer step; give the command that trains")]
    NeverImportedTorch,
    #[error(
        "the command started no Python that samerun could attach to, so it saw no optimizer step; \
         Python must get this PYTHONPATH, and run without -E, -I or -S"
    )]
    NoPython,
}

impl LaunchError {
    pub fn is_interruption(&self) -> bool {
        matches!(self, Self::Interrupted(_))
            || matches!(self, Self::EndedBeforeTraining(inner) if inner.is_interruption())
    }
}
