//! Receives the steps of every rank, and decides when they stop.

use std::collections::BTreeMap;
use std::io::{BufReader, Write};
use std::os::unix::net::UnixStream;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Error, Result, anyhow, bail, ensure};

use super::Config;
use super::child::Ended;
use super::link::{GO_ON, RUN_AHEAD, STOP, Welcome};
use crate::compare::merge;
use crate::log::{Header, Reader, Step, to_settings};
use crate::session::{Plan, RunSummary, Session};

/// How long a rank that must stop waits for the others, and `close` for a process to hang up.
const PATIENCE: Duration = Duration::from_secs(10);

pub struct Hub {
    plan: Plan,
    config: Config,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    ranks: BTreeMap<u32, Rank>,
    /// How many ranks run under this command, and how many in all.
    expected: Option<[u32; 2]>,
    /// Every rank stops after this step.
    stop_after: Option<u64>,
    /// What went wrong on this side.
    error: Option<Error>,
    is_closed: bool,
}

struct Rank {
    session: Session,
    is_connected: bool,
    last_step: Option<u64>,
    /// A digest of each training step, to hold a resume to if it repeats one.
    taken: BTreeMap<u64, u64>,
    /// Why its latest process failed. A resume makes up for an earlier one.
    failure: Option<String>,
}

impl Hub {
    pub fn new(plan: Plan, config: Config) -> Self {
        Self { plan, config, state: Mutex::default(), changed: Condvar::new() }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn wait_while<'a>(
        &self,
        state: MutexGuard<'a, State>,
        waiting: impl FnMut(&mut State) -> bool,
    ) -> MutexGuard<'a, State> {
        self.changed.wait_timeout_while(state, PATIENCE, waiting).unwrap_or_else(PoisonError::into_inner).0
    }

    pub fn is_closed(&self) -> bool {
        self.state().is_closed
    }

    /// Talks to one process until it hangs up. Hanging up on it stops it.
    pub fn serve(&self, stream: UnixStream) {
        let mut joined = None;
        let outcome = self.converse(&stream, &mut joined);
        let mut state = self.state();
        if let Some(rank) = joined.and_then(|rank| state.ranks.get_mut(&rank)) {
            rank.is_connected = false;
        }
        if let Err(error) = outcome {
            state.error.get_or_insert(error);
        }
        self.changed.notify_all();
    }

    fn converse(&self, mut stream: &UnixStream, joined: &mut Option<u32>) -> Result<()> {
        let mut reader = Reader::new(BufReader::new(stream.try_clone()?), "the script's stream".into())?;
        let number = reader.header().rank;
        let welcome = self.join(reader.header())?;
        *joined = Some(number);
        // A process that has died shows in the next read, and in the command's exit code.
        _ = stream.write_all(&welcome.to_bytes());
        loop {
            let next = reader.next_step();
            let mut state = self.state();
            let Some(rank) = state.ranks.get_mut(&number) else { return Ok(()) };
            reader.notes().iter().try_for_each(|note| rank.session.note(note))?;
            match next {
                Ok(Some(step)) => _ = stream.write_all(&[self.accept(state, number, &step)?]),
                Err(error) if reader.ending().is_none() && !reader.is_cut_off() && !is_hang_up(&error) => {
                    return Err(error);
                }
                _ => {
                    rank.failure = reader.ending().and_then(|ending| ending.reason.clone());
                    return Ok(());
                }
            }
        }
    }

    /// Starts the rank's session, or takes it over from an earlier process.
    fn join(&self, header: &Header) -> Result<Welcome> {
        let is_taken =
            |state: &mut State| state.ranks.get(&header.rank).is_some_and(|rank| rank.is_connected);
        let mut state = self.wait_while(self.state(), is_taken);
        ensure!(
            !is_taken(&mut state),
            "two processes train as rank {} at once; record one run at a time, or give them ranks with torch.distributed",
            header.rank
        );
        if let Some(rank) = state.ranks.get_mut(&header.rank) {
            rank.is_connected = true;
            return Ok(self.welcome(rank));
        }

        let mut header = header.clone();
        let local_ranks = header.config.shift_remove("local_world_size").and_then(|count| count.as_u64());
        // Under an outer launcher, each rank has a samerun of its own.
        let is_alone = ["RANK", "SLURM_STEP_ID"].iter().any(|name| std::env::var_os(name).is_some());
        let local_ranks =
            if is_alone { 1 } else { local_ranks.map_or(header.world_size, |count| count as u32) };
        state.expected = Some([local_ranks.min(header.world_size), header.world_size]);
        header.config.extend(to_settings(&self.config)?);
        let session = self.plan.start(&header, &self.config.recording)?;
        let rank =
            Rank { session, is_connected: true, last_step: None, taken: BTreeMap::new(), failure: None };
        Ok(self.welcome(state.ranks.entry(header.rank).or_insert(rank)))
    }

    fn welcome(&self, rank: &Rank) -> Welcome {
        let before_last = self.steps_to_go(rank).unwrap_or(u64::MAX).saturating_sub(1);
        Welcome {
            last_step: rank.last_step.unwrap_or(0),
            steps_that_cannot_stop: if rank.session.may_stop() { 0 } else { before_last },
        }
    }

    fn steps_to_go(&self, rank: &Rank) -> Option<u64> {
        self.config.num_steps.map(|wanted| wanted.get().saturating_sub(rank.taken.len() as u64))
    }

    fn accept(&self, mut state: MutexGuard<State>, number: u32, step: &Step) -> Result<u8> {
        let stop_after = state.stop_after;
        let Some(rank) =
            state.ranks.get_mut(&number).filter(|_| stop_after.is_none_or(|last| step.number <= last))
        else {
            return Ok(STOP);
        };
        if Some(step.number) <= rank.last_step {
            if step.number == 0 {
                bail!("the command started a second run from scratch; record one run at a time");
            }
            if rank.taken.get(&step.number) != Some(&step.digest()) {
                ensure!(
                    self.plan.compare.is_none(),
                    "a resumed process repeated step {} with other bits; record that process alone to see where they differ",
                    step.number
                );
                rank.session.note(
                    "steps that a resumed process repeated with other bits: the log holds the first take",
                )?;
            }
            return Ok(GO_ON);
        }
        rank.last_step = Some(step.number);
        rank.taken.extend((step.number > 0).then(|| (step.number, step.digest())));
        let to_go = self.steps_to_go(rank);
        let may_stop = rank.session.may_stop();
        if !rank.session.push(step)? || to_go == Some(0) {
            state.stop_after = Some(step.number);
        }
        self.changed.notify_all();

        if state.stop_after != Some(step.number) {
            let may_stop_next = may_stop || to_go == Some(1) || state.stop_after.is_some();
            return Ok(match state.error {
                Some(_) => STOP,
                None if may_stop_next => GO_ON,
                None => RUN_AHEAD,
            });
        }
        // A launcher kills all ranks once one leaves, and another may differ earlier in this step.
        drop(self.wait_while(state, |state| {
            let arrived =
                state.ranks.values().filter(|rank| !rank.is_connected || rank.last_step >= Some(step.number));
            state.error.is_none()
                && arrived.count()
                    < state.expected.map_or(0, |[local, _]| local as usize).max(state.ranks.len())
        }));
        Ok(STOP)
    }

    /// Seals the logs and gives the verdict over all ranks.
    pub fn close(
        &self,
        ended: Ended,
        explain_silence: impl FnOnce(Option<String>) -> Error,
    ) -> Result<RunSummary> {
        let is_busy = |state: &mut State| state.ranks.values().any(|rank| rank.is_connected);
        let mut state = self.wait_while(self.state(), is_busy);
        let outlived = is_busy(&mut state)
            .then(|| "the command ended while a process of it was still training".to_owned());
        let State { ranks, expected, stop_after, error, .. } =
            std::mem::replace(&mut *state, State { is_closed: true, ..State::default() });
        let failure = match ended {
            // A script that is told to stop may leave untidily.
            Ended::Badly(_) if stop_after.is_some() => None,
            Ended::Well => outlived,
            Ended::Badly(reason) | Ended::Interrupted(reason) => Some(reason),
        };
        let Some([local_ranks, world_size]) = expected.filter(|_| !ranks.is_empty()) else {
            return Err(error.unwrap_or_else(|| explain_silence(failure)));
        };

        let reasons = ranks
            .values()
            .find_map(|rank| rank.failure.clone())
            .into_iter()
            .chain(failure)
            .collect::<Vec<_>>();
        let has_diverged = ranks.values().any(|rank| rank.session.has_diverged());
        let failure = error
            .map(|error| format!("{error:#}"))
            .or((!reasons.is_empty()).then(|| reasons.join("; ")))
            .or((ranks.len() < local_ranks as usize)
                .then(|| format!("only {} of {local_ranks} ranks took an optimizer step", ranks.len())));
        let elsewhere = (ranks.len() < world_size as usize && failure.is_none()).then(|| {
            format!(
                "{} of the {world_size} ranks, which ran under another samerun",
                world_size as usize - ranks.len()
            )
        });

        let finish = |mut rank: Rank| {
            if has_diverged {
                rank.session.stop();
            }
            rank.session.finish(failure.clone().map_or(Ok(()), |failure| Err(anyhow!(failure))))
        };
        let mut summaries: Vec<_> = ranks.into_values().map(finish).collect();
        let findings: Vec<_> = summaries.iter_mut().filter_map(|summary| summary.findings.take()).collect();
        let error = summaries.iter().find_map(|summary| summary.error.clone());
        let mut findings = (!findings.is_empty()).then(|| merge(findings));
        if let Some(findings) = &mut findings {
            findings.not_compared.extend(elsewhere);
        }
        Ok(RunSummary { findings, error, ..summaries.swap_remove(0) })
    }
}

/// A process that dies with a reply unread resets its connection rather than closing it.
fn is_hang_up(error: &Error) -> bool {
    error
        .downcast_ref::<std::io::Error>()
        .is_some_and(|error| error.kind() == std::io::ErrorKind::ConnectionReset)
}
