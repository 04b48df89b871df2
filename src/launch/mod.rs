//! Runs a user's command with the Python recorder attached, and receives its steps.
//!
//! Each training process streams a log to a socket, and waits for the reply to a step that may stop it.
//! Files and verdicts stay on this side, since only this side learns how the command ended.

mod child;
mod hub;
pub mod link;

use std::ffi::OsString;
use std::num::NonZeroU64;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use serde::{Deserialize, Serialize};

use crate::log::Header;
use crate::record::Recording;
use crate::session::{Plan, RunSummary};
use hub::Hub;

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
    /// Of every global generator.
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
pub fn record(command: &[OsString], config: &Config, probing: &Probing, plan: &Plan) -> Result<RunSummary> {
    let folder = scratch_folder()?;
    let socket = folder.path().join(link::SOCKET);
    let listener =
        UnixListener::bind(&socket).with_context(|| format!("cannot listen on {}", socket.display()))?;
    let hub = Arc::new(Hub::new(plan.clone(), config.clone()));
    let accepting = std::thread::spawn({
        let hub = hub.clone();
        move || {
            for stream in listener.incoming().flatten().take_while(|_| !hub.is_closed()) {
                let hub = hub.clone();
                std::thread::spawn(move || hub.serve(stream));
            }
        }
    });

    let ended = child::run(command, &link::Invitation::new(folder.path(), config, probing));
    let summary = hub.close(ended?, |failure| why_nothing_was_recorded(folder.path(), failure));
    // Wakes the thread, which then finds the hub closed.
    if UnixStream::connect(&socket).is_ok() {
        _ = accepting.join();
    }
    summary
}

fn scratch_folder() -> Result<tempfile::TempDir> {
    // A socket's path may have about a hundred bytes.
    let usual = std::env::temp_dir();
    let parent = if usual.is_absolute() && usual.as_os_str().len() < 70 { usual } else { "/tmp".into() };
    let folder = tempfile::Builder::new()
        .prefix("samerun-")
        .permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700))
        .tempdir_in(&parent);
    folder.with_context(|| format!("cannot make a scratch folder in {}; set TMPDIR", parent.display()))
}

/// Goes by the marks that `sitecustomize.py` left.
fn why_nothing_was_recorded(folder: &Path, failure: Option<String>) -> anyhow::Error {
    let has = |mark: &str| folder.join(mark).exists();
    match (std::fs::read_to_string(folder.join("problem")), failure) {
        (Ok(problem), _) => anyhow!(problem),
        (_, Some(failure)) => anyhow!("{failure} before its first optimizer step"),
        _ if has("imported-torch") => anyhow!(
            "the script never took an optimizer step, so there is nothing to record; \
             check that it trains, with a torch.optim.Optimizer"
        ),
        _ if has("started-python") => anyhow!(
            "the command never imported torch, so it took no optimizer step; give the command that trains"
        ),
        _ => anyhow!(
            "the command started no Python that samerun could attach to, so it saw no optimizer step; \
             Python must get this PYTHONPATH, and run without -E, -I or -S"
        ),
    }
}
