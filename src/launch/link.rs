//! The training process's end of the socket.

use std::io::Read;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::{Config, Probing};
use crate::log::{Ending, Header, Step, Writer};

/// Holds an [`Invitation`] as JSON. `sitecustomize.py` reads it too.
pub(super) const VARIABLE: &str = "SAMERUN_RECORD";
pub(super) const SOCKET: &str = "socket";
const HUNG_UP: &str = "samerun record has stopped listening; its report says why, unless it was killed";
pub(super) const STOP: u8 = 0;
pub(super) const GO_ON: u8 = 1;
/// Nothing that the next step holds can stop the run, so its reply may be read a step late.
pub(super) const RUN_AHEAD: u8 = 2;

/// What `record` tells the processes under it.
#[derive(Serialize, Deserialize)]
pub(super) struct Invitation {
    version: String,
    pub folder: PathBuf,
    pub config: Config,
    probing: Probing,
}

impl Invitation {
    pub fn new(folder: &Path, config: &Config, probing: &Probing) -> Self {
        Self {
            version: env!("CARGO_PKG_VERSION").into(),
            folder: folder.into(),
            config: config.clone(),
            probing: probing.clone(),
        }
    }
}

/// What a process is told when it joins a run.
#[derive(Clone, Copy)]
pub struct Welcome {
    /// The last step that an earlier process of this rank took, or 0.
    pub last_step: u64,
    /// So many of this process's training steps cannot stop it, and so need not be waited for.
    pub steps_that_cannot_stop: u64,
}

impl Welcome {
    pub(super) fn to_bytes(self) -> [u8; 16] {
        bytemuck::cast([self.last_step, self.steps_that_cannot_stop])
    }

    fn from_bytes(bytes: [u8; 16]) -> Self {
        let [last_step, steps_that_cannot_stop] = bytemuck::cast(bytes);
        Self { last_step, steps_that_cannot_stop }
    }
}

/// A connection to `samerun record`.
pub struct Link {
    writer: Writer,
    replies: UnixStream,
    /// The last step has been sent, and its reply not read.
    is_ahead: bool,
    last_reply: u8,
}

impl Link {
    pub fn connect(folder: &Path, header: &Header) -> Result<(Self, Welcome)> {
        let mut replies = UnixStream::connect(folder.join(SOCKET)).context("cannot reach samerun record")?;
        let writer = Writer::to_stream(replies.try_clone()?.into(), "to samerun record", header)?;
        let mut welcome = [0; 16];
        replies.read_exact(&mut welcome).ok().context(HUNG_UP)?;
        Ok((Self { writer, replies, is_ahead: false, last_reply: GO_ON }, Welcome::from_bytes(welcome)))
    }

    /// Sends a step, and returns whether the run should go on.
    pub fn push(&mut self, step: &Step) -> Result<bool> {
        self.catch_up()?;
        let reply_before = self.last_reply;
        if reply_before == STOP {
            return Ok(false);
        }
        self.writer.step(step, true)?;
        self.is_ahead = true;
        if reply_before != RUN_AHEAD {
            self.catch_up()?;
        }
        Ok(self.last_reply != STOP)
    }

    fn catch_up(&mut self) -> Result<()> {
        if std::mem::take(&mut self.is_ahead) {
            self.replies.read_exact(std::slice::from_mut(&mut self.last_reply)).ok().context(HUNG_UP)?;
        }
        Ok(())
    }

    /// Says what could not be seen.
    pub fn note(&mut self, text: &str) -> Result<()> {
        self.writer.note(text)
    }

    /// Says how this process ended.
    pub fn finish(mut self, ending: &Ending) -> Result<()> {
        self.catch_up()?;
        self.writer.finish(ending).map(drop)
    }
}
