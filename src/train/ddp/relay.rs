//! Takes each rank's steps to rank 0, as the lines of a log. It alone has sessions, so the job has one verdict.

use std::collections::VecDeque;
use std::io::{BufReader, Read, Write};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result};

use super::Team;
use crate::failure::Failure;
use crate::log::{Header, Reader, Step, Writer};
use crate::record::Recording;
use crate::session::{End, Length, Plan, Run, Session, finish};

const GO_ON: i64 = 0;
const ENOUGH: i64 = 1;
const DIVERGED: i64 = 2;

pub struct Relay<'a> {
    team: &'a Team,
    writer: Writer,
    outbox: Mailbox,
    /// It is empty except on rank 0.
    ranks: Vec<Rank>,
    answer: i64,
}

struct Rank {
    inbox: Mailbox,
    reader: Reader,
    session: Session,
}

impl<'a> Relay<'a> {
    pub fn start(team: &'a Team, plan: &Plan, header: Header, recording: &Recording) -> Result<Self> {
        // An anonymous log has no name of its run either, so that the same run gives the same files.
        let run = header.host.is_some().then(crate::launch::new_run_name);
        let header = Header { rank: team.rank, world_size: team.count, ..header };
        let outbox = Mailbox::default();
        let writer = Writer::to_stream(outbox.clone(), "to rank 0", &header)?;
        plan.gathering.expect(team.count);
        plan.replicas.expect(team.count);
        let mut ranks: Vec<Rank> = Vec::new();
        for (rank, bytes) in team.collect(outbox.empty())?.into_iter().enumerate() {
            let inbox = Mailbox(Arc::new(Mutex::new(bytes.into())));
            let reader = Reader::new(BufReader::new(inbox.clone()), format!("the steps of rank {rank}"))?;
            match Session::start(plan, &Header { run: run.clone(), ..reader.header().clone() }, recording) {
                Ok(session) => ranks.push(Rank { inbox, reader, session }),
                Err(error) => {
                    ranks.into_iter().for_each(|started| started.session.discard());
                    return Err(error);
                }
            }
        }
        Ok(Self { team, writer, outbox, ranks, answer: GO_ON })
    }

    /// Returns whether the run should go on, which is the same on all ranks.
    pub fn push(&mut self, step: &Step) -> Result<bool> {
        self.writer.step(step, true)?;
        let arrived = self.team.collect(self.outbox.empty())?;
        // Against another number of ranks, each session waits for the steps of the others.
        let go_on = std::thread::scope(|scope| {
            let pushes =
                self.ranks.iter_mut().zip(arrived).map(|(rank, bytes)| scope.spawn(|| rank.push(bytes)));
            let pushes: Vec<_> = pushes.collect();
            let outcomes =
                pushes.into_iter().map(|push| push.join().ok().context("internal error in a session")?);
            outcomes.collect::<Result<Vec<_>>>()
        })?;
        let answer = if self.ranks.iter().any(|rank| rank.session.has_diverged()) {
            let sound = self.ranks.iter_mut().filter(|rank| !rank.session.has_diverged());
            sound.for_each(|rank| rank.session.stop());
            DIVERGED
        } else if go_on.contains(&false) {
            ENOUGH
        } else {
            GO_ON
        };
        self.answer = self.team.meet(answer)?[0];
        Ok(self.answer == GO_ON)
    }

    pub fn has_diverged(&self) -> bool {
        self.answer == DIVERGED
    }

    /// The verdict on all ranks, on rank 0.
    pub fn finish(self, failure: Option<Failure>) -> Option<Run> {
        let mut sessions = self.ranks.into_iter().map(|rank| rank.session);
        let end = End { failure, length: Length::AsAsked, was_warned: false };
        Some(finish(sessions.next()?, sessions.collect(), end))
    }
}

impl Rank {
    fn push(&mut self, bytes: Vec<u8>) -> Result<bool> {
        self.inbox.queue().extend(bytes);
        self.session.push(&self.reader.next_step()?.context("a rank has sent no step")?)
    }
}

/// Bytes that one end writes and the other reads.
#[derive(Clone, Default)]
struct Mailbox(Arc<Mutex<VecDeque<u8>>>);

impl Mailbox {
    fn queue(&self) -> MutexGuard<'_, VecDeque<u8>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn empty(&self) -> Vec<u8> {
        std::mem::take(&mut *self.queue()).into()
    }
}

impl Read for Mailbox {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        self.queue().read(buffer)
    }
}

impl Write for Mailbox {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.queue().write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}
