//! The training process's end of the socket.

use std::io::{BufRead, BufReader, Read};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::messages::{Reply, Welcome};
use super::{Config, Probing};
use crate::log::{Ending, Header, Step, Unseen, Writer};

/// Holds an [`Invitation`] as JSON. `sitecustomize.py` reads it too.
pub(super) const VARIABLE: &str = "SAMERUN_RECORD";
pub(super) const SOCKET: &str = "socket";
const HUNG_UP: &str = "samerun record has stopped listening; its report says why, unless it was killed";

/// What `record` tells the processes under it.
#[derive(Serialize, Deserialize)]
pub(super) struct Invitation {
    version: String,
    pub folder: PathBuf,
    pub config: Config,
    probing: Probing,
    /// From this log a process can learn the [`super::Outline`] of its reference before its first step.
    reference: Option<String>,
}

impl Invitation {
    pub fn new(folder: &Path, config: &Config, probing: &Probing, reference: Option<&Path>) -> Result<Self> {
        Ok(Self {
            version: env!("CARGO_PKG_VERSION").into(),
            folder: folder.into(),
            config: config.clone(),
            probing: probing.clone(),
            reference: reference
                .map(std::path::absolute)
                .transpose()?
                .map(|path| path.to_string_lossy().into()),
        })
    }
}

/// A connection to `samerun record`.
pub struct Link {
    writer: Writer,
    replies: BufReader<UnixStream>,
    /// The last step has been sent, and its reply not read.
    is_ahead: bool,
    last_reply: Reply,
    last_step: u64,
    resting_mark: PathBuf,
}

/// This file holds the step after which the rank's process had done all its work.
pub(super) fn resting_mark(folder: &Path, rank: u32) -> PathBuf {
    folder.join(format!("resting-{rank}"))
}

impl Link {
    pub fn connect(folder: &Path, header: &Header) -> Result<(Self, Welcome)> {
        let stream = UnixStream::connect(folder.join(SOCKET)).context("cannot reach samerun record")?;
        let writer = Writer::to_stream(stream.try_clone()?.into(), "to samerun record", header)?;
        let (mut replies, mut line) = (BufReader::new(stream), String::new());
        let welcome = replies.read_line(&mut line).ok().and_then(|_| serde_json::from_str(&line).ok());
        let resting_mark = resting_mark(folder, header.rank);
        Ok((
            Self { writer, replies, is_ahead: false, last_reply: Reply::GoOn, last_step: 0, resting_mark },
            welcome.context(HUNG_UP)?,
        ))
    }

    /// Sends a step, and returns whether the run should go on.
    pub fn push(&mut self, step: &Step) -> Result<bool> {
        self.catch_up()?;
        let reply_before = self.last_reply;
        if reply_before == Reply::Stop {
            return Ok(false);
        }
        self.writer.step(step, true)?;
        (self.is_ahead, self.last_step) = (true, step.number);
        if reply_before != Reply::RunAhead {
            self.catch_up()?;
        }
        Ok(self.last_reply != Reply::Stop)
    }

    fn catch_up(&mut self) -> Result<()> {
        if std::mem::take(&mut self.is_ahead) {
            let byte = self.replies.by_ref().bytes().next().and_then(Result::ok);
            self.last_reply = byte.and_then(Reply::from_byte).context(HUNG_UP)?;
        }
        Ok(())
    }

    /// Says what could not be seen.
    pub fn gap(&mut self, unseen: &Unseen) -> Result<()> {
        self.writer.gap(unseen)
    }

    /// Says that the process has finished, if it is killed before another step.
    pub fn rest(&mut self) -> Result<()> {
        self.catch_up()?;
        Ok(std::fs::write(&self.resting_mark, self.last_step.to_string())?)
    }

    /// Says how this process ended.
    pub fn finish(mut self, ending: &Ending) -> Result<()> {
        self.catch_up()?;
        self.writer.finish(ending).map(drop)
    }
}
