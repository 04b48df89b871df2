//! The training process's end of the socket.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use serde::{Deserialize, Serialize};

use super::messages::{Hello, Reply, Welcome};
use super::socket::Socket;
use super::{Config, Probing, scratch, topology};
use crate::log::{Ending, Header, Step, Unseen, Writer};

/// Holds an [`Invitation`] as JSON. `sitecustomize.py` reads it too.
pub(super) const VARIABLE: &str = "SAMERUN_RECORD";
/// How long a job that is only recorded waits for `record`. It is longer than the hub waits for other ranks.
const PATIENCE: Duration = Duration::from_secs(9);

/// What `record` tells the processes under it.
#[derive(Serialize, Deserialize)]
pub struct Invitation {
    pub version: String,
    pub folder: PathBuf,
    pub config: Config,
    pub probing: Probing,
    /// From this log a process can learn the [`super::Outline`] of its reference before its first step.
    pub reference: Option<String>,
    /// Whether the run's steps are kept, which must then hold its tensors as they are.
    pub keeps_log: bool,
    /// Whether the user has asked for a verdict that can stop the job.
    pub may_stop: bool,
    /// Whether a verdict is wanted, which the nodes of a job then settle through its store.
    pub shares_verdict: bool,
    /// A name for the run, which the ranks of several launchers settle among themselves.
    pub run: String,
    /// Whether `record` is itself one of several tasks of a launcher.
    pub is_task: bool,
}

impl Invitation {
    /// The rank and the world size that a launcher inside the command has given this process.
    pub fn given_rank(&self) -> Option<[u32; 2]> {
        topology::task(|name| std::env::var(name).ok()).filter(|_| !self.is_task)
    }

    /// Leaves word that the run is no longer recorded, and warns the user unless another process has.
    pub fn give_up(&self, reason: &str) {
        scratch::give_up(&self.folder, reason);
    }
}

/// A connection to `samerun record`.
pub struct Link {
    writer: Writer,
    replies: BufReader<Socket>,
    /// The last step has been sent, and its reply not read.
    is_ahead: bool,
    last_reply: Reply,
    last_step: u64,
    resting_mark: PathBuf,
}

fn hung_up() -> anyhow::Error {
    anyhow!("samerun record does not answer: it was stopped or killed, or its folder in TMPDIR was removed")
}

impl Link {
    /// `initial` is the state that the process begins with, as step 0.
    pub fn connect(
        invitation: &Invitation,
        hello: &Hello,
        header: &Header,
        initial: &Step,
    ) -> Result<(Self, Welcome)> {
        // A second process need not wait as long as the first to learn that there is no verdict.
        scratch::problem(&invitation.folder).map_or(Ok(()), Err)?;
        let connect = || -> Result<(Self, Welcome)> {
            let stream = UnixStream::connect(invitation.folder.join(scratch::SOCKET))?;
            let mut socket = Socket::new(stream, if invitation.may_stop { Duration::MAX } else { PATIENCE })?;
            socket.write_all((serde_json::to_string(hello)? + "\n").as_bytes())?;
            let mut link = Self {
                writer: Writer::to_stream(socket.clone(), "to samerun record", header)?,
                replies: BufReader::new(socket),
                is_ahead: true,
                last_reply: Reply::GoOn,
                last_step: 0,
                resting_mark: scratch::resting_mark(&invitation.folder, header.rank),
            };
            link.writer.step(initial, true)?;
            let mut line = String::new();
            link.replies.read_line(&mut line)?;
            Ok((link, serde_json::from_str(&line)?))
        };
        connect().map_err(|_| hung_up())
    }

    /// Sends a step, and returns whether the run should go on.
    pub fn push(&mut self, step: &Step) -> Result<bool> {
        self.catch_up()?;
        let reply_before = self.last_reply;
        if reply_before == Reply::Stop {
            return Ok(false);
        }
        if step.is_final() {
            return self.writer.final_state(step).map(|()| true).map_err(|_| hung_up());
        }
        self.writer.step(step, true).map_err(|_| hung_up())?;
        (self.is_ahead, self.last_step) = (true, step.number);
        if reply_before != Reply::RunAhead {
            self.catch_up()?;
        }
        Ok(self.last_reply != Reply::Stop)
    }

    fn catch_up(&mut self) -> Result<()> {
        if std::mem::take(&mut self.is_ahead) {
            let byte = self.replies.by_ref().bytes().next().and_then(Result::ok);
            self.last_reply = byte.and_then(Reply::from_byte).with_context(hung_up)?;
        }
        Ok(())
    }

    /// Says what could not be seen.
    pub fn gap(&mut self, unseen: &Unseen) -> Result<()> {
        self.writer.gap(unseen).map_err(|_| hung_up())
    }

    /// Says that the process has finished, if it is killed before another step.
    pub fn rest(&mut self) -> Result<()> {
        self.catch_up()?;
        Ok(std::fs::write(&self.resting_mark, self.last_step.to_string())?)
    }

    /// Says how this process ended.
    pub fn finish(mut self, ending: &Ending) -> Result<()> {
        let told = self.catch_up().and_then(|()| self.writer.finish(ending).map_err(|_| hung_up()));
        self.hang_up();
        told
    }

    pub fn hang_up(self) {
        self.replies.get_ref().hang_up();
    }
}
