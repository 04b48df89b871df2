//! Runs a user's command with the Python recorder attached, and receives its steps.
//!
//! Each training process streams a log to a socket, and waits for the reply to a step that may stop it.
//! Files and verdicts stay on this side, since only this side learns how the command ended.

mod child;
mod error;
mod exchange;
mod hub;
pub mod link;
mod messages;
mod outline;
mod rank_log;
#[cfg(test)]
mod tests;
mod topology;

use std::ffi::OsString;
use std::num::NonZeroU64;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, anyhow};
use serde::{Deserialize, Serialize};

pub use error::LaunchError;
pub use messages::Welcome;
pub use outline::Outline;

use crate::log::Header;
use crate::record::Recording;
use crate::session::{Plan, Run};
use crate::verdict::Gap;
use exchange::Server;
use messages::{Conclusion, Message};
use rank_log::RankLog;

/// The settings of `samerun record`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Config {
    /// Stop the script after this many steps.
    pub num_steps: Option<NonZeroU64>,
    /// The number of the first step, if the user gave it.
    pub first_step: Option<NonZeroU64>,
    /// Strict mode, if it is on.
    pub determinism: Option<Strict>,
    /// Whether to keep a copy of the previous step, for all metrics.
    pub health: bool,
    /// What is kept.
    #[serde(flatten)]
    pub recording: Recording,
}

/// What strict mode sets, until the script sets its own.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Strict {
    /// The seed of every global generator.
    pub seed: u32,
    /// CPU threads.
    pub threads: u16,
}

/// What `bisect` wants seen beyond the usual. No log's settings hold it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Probing {
    /// Which layers draw random numbers, and each microbatch's weight.
    pub splits: bool,
    /// Every operator of this step, written to this file.
    pub trace: Option<(u64, PathBuf)>,
}

impl Default for Strict {
    fn default() -> Self {
        Self { seed: 42, threads: 1 }
    }
}

impl Config {
    /// The reference's settings, or the defaults.
    pub fn from_reference(reference: Option<&Header>) -> Result<Self> {
        reference.map_or(Ok(Self::default()), |header| header.config_of("record"))
    }
}

/// Runs `command` to its end, or until the plan has its answer.
pub fn record(command: &[OsString], config: &Config, probing: &Probing, plan: &Plan) -> Result<Run> {
    let folder = scratch_folder()?;
    let socket = folder.path().join(link::SOCKET);
    let listener =
        UnixListener::bind(&socket).with_context(|| format!("cannot listen on {}", socket.display()))?;
    let (events, received) = std::sync::mpsc::channel();
    let server = Server { plan: plan.clone(), config: config.clone(), folder: folder.path().into(), events };
    let hub = std::thread::spawn(move || exchange::run_hub(received));
    let is_closed = Arc::new(AtomicBool::new(false));
    let accepting = std::thread::spawn({
        let (server, is_closed) = (server.clone(), is_closed.clone());
        move || {
            let streams = listener.incoming().flatten().take_while(|_| !is_closed.load(Ordering::Relaxed));
            for (process, stream) in (0..).zip(streams) {
                let server = server.clone();
                std::thread::spawn(move || server.serve(process, stream));
            }
        }
    });

    let invitation = link::Invitation::new(folder.path(), config, probing, plan.compare.as_deref());
    let ended = invitation.and_then(|invitation| child::run(command, &invitation));
    server.tell(Message::CommandEnded(ended.as_ref().ok().cloned().flatten()));
    let closed = hub.join().map_err(|_| anyhow!("internal error, please report it: the hub has panicked"));
    // The connection wakes the thread, which then finds the run closed.
    is_closed.store(true, Ordering::Relaxed);
    if UnixStream::connect(&socket).is_ok() {
        _ = accepting.join();
    }
    let (ended, (conclusion, logs)) = (ended?, closed??);
    finish(logs, &conclusion).ok_or_else(|| match conclusion.failure {
        Some(failure) if failure.downcast_ref() != ended.as_ref() || ended.is_none() => anyhow!("{failure}"),
        _ => why_nothing_was_recorded(folder.path(), ended).into(),
    })
}

/// Seals the logs, and gives the verdict over all ranks. `None` if no rank has a log.
fn finish(logs: Vec<RankLog>, conclusion: &Conclusion) -> Option<Run> {
    let runs = logs.into_iter().map(|RankLog { mut session, .. }| {
        if conclusion.has_diverged {
            session.stop();
        }
        session.finish(conclusion.failure.clone())
    });
    let mut run =
        runs.reduce(|first, other| Run { judgement: first.judgement.merge(other.judgement), ..first })?;
    let elsewhere =
        conclusion.ranks_elsewhere.map(|[count, world_size]| Gap::RanksElsewhere { count, world_size });
    run.judgement.outcome_mut().add_gaps(elsewhere);
    Some(run)
}

fn scratch_folder() -> Result<tempfile::TempDir> {
    // A socket's path may have about a hundred bytes.
    let usual = std::env::temp_dir();
    let parent = if usual.is_absolute() && usual.as_os_str().len() < 70 { usual } else { "/tmp".into() };
    let folder = tempfile::Builder::new()
        .prefix("samerun-")
        .permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700))
        .tempdir_in(&parent);
    folder.with_context(|| LaunchError::NoScratchFolder(parent))
}

/// Goes by the marks that `sitecustomize.py` left.
fn why_nothing_was_recorded(folder: &Path, ended: Option<LaunchError>) -> LaunchError {
    let has = |mark: &str| folder.join(mark).exists();
    match (std::fs::read_to_string(folder.join("problem")), ended) {
        (Ok(problem), _) => LaunchError::CannotAttach(problem),
        (_, Some(error)) => LaunchError::EndedBeforeTraining(error.into()),
        _ if has("imported-torch") => LaunchError::NeverStepped,
        _ if has("started-python") => LaunchError::NeverImportedTorch,
        _ => LaunchError::NoPython,
    }
}
