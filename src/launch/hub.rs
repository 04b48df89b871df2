//! Decides when the ranks of a run stop, and how the run has ended.
//!
//! The hub is a pure state machine. It takes a message and the time, and gives orders. It never sees a
//! step's content, and what it keeps grows with the ranks alone.

use std::collections::BTreeMap;
use std::time::Duration;

use super::LaunchError;
use super::messages::{Conclusion, Departure, Message, Order, ProcessId, Reply, Wish};
use super::nodes::Stop;
use crate::failure::Failure;

/// How long the hub waits for a process that should be about to do something.
pub const PATIENCE: Duration = Duration::from_secs(8);

#[derive(Default)]
pub struct Hub {
    ranks: BTreeMap<u32, Rank>,
    rank_of: BTreeMap<ProcessId, u32>,
    /// How many ranks run under this command.
    local_ranks: u32,
    world_size: u32,
    /// Every rank stops after this step.
    stop_after: Option<u64>,
    has_diverged: bool,
    /// Whether all nodes are stopping, so that a process may fail for want of the others.
    is_job_stopping: bool,
    /// Processes whose rank is still held by an earlier one.
    waiting_to_join: Vec<Waiting>,
    /// Processes that must stop. A launcher kills all ranks once one leaves, and another rank may differ
    /// earlier in the same step, so these wait until every rank has sent that step.
    waiting_to_stop: Vec<Waiting>,
    /// What went wrong on samerun's side.
    error: Option<Failure>,
    /// How the command ended, and until when its processes may take to hang up.
    command: Option<(Option<LaunchError>, Duration)>,
}

#[derive(Default)]
struct Rank {
    is_connected: bool,
    last_step: u64,
    /// How its latest process left. A resume makes up for the failure of an earlier one.
    departure: Option<Departure>,
}

#[derive(Clone, Copy)]
struct Waiting {
    process: ProcessId,
    rank: u32,
    deadline: Duration,
}

impl Hub {
    /// `now` counts from any fixed moment. After [`Order::Close`] the hub takes no more messages.
    pub fn handle(&mut self, now: Duration, message: Message) -> Vec<Order> {
        let mut orders = Vec::new();
        match message {
            Message::Joined { process, rank, world_size, local_ranks } => {
                (self.local_ranks, self.world_size) = (local_ranks.min(world_size), world_size);
                // An elastic restart may have fewer ranks, and then nothing more is expected of the others.
                self.ranks.retain(|&rank, _| rank < world_size);
                self.waiting_to_join.push(Waiting { process, rank, deadline: now + PATIENCE });
            }
            Message::Took { process, step, wish } => orders.extend(self.take_step(now, process, step, wish)),
            Message::Left { process, departure } => {
                if let Some(rank) = self.rank_of.remove(&process).and_then(|rank| self.ranks.get_mut(&rank)) {
                    (rank.is_connected, rank.departure) = (false, Some(departure));
                }
            }
            Message::Stop(Stop { step, has_diverged }) => {
                self.stop_after = Some(self.stop_after.map_or(step, |own| own.min(step)));
                (self.has_diverged, self.is_job_stopping) = (self.has_diverged || has_diverged, true);
            }
            Message::Broke(failure) => _ = self.error.get_or_insert(failure),
            Message::CommandEnded(error) => self.command = Some((error, now + PATIENCE)),
            Message::TimePassed => {}
        }
        self.admit(now, &mut orders);
        self.release(now, &mut orders);
        let is_busy = self.ranks.values().any(|rank| rank.is_connected);
        if self.command.as_ref().is_some_and(|(_, deadline)| !is_busy || now >= *deadline) {
            orders.push(Order::Close(self.conclude()));
        }
        orders
    }

    /// What has gone wrong on samerun's side, after which the job trains on unrecorded.
    pub fn error(&self) -> Option<&Failure> {
        self.error.as_ref()
    }

    /// When the hub wants [`Message::TimePassed`], unless another message comes first.
    pub fn deadline(&self) -> Option<Duration> {
        let waiting =
            self.waiting_to_join.iter().chain(&self.waiting_to_stop).map(|waiting| waiting.deadline);
        waiting.chain(self.command.as_ref().map(|(_, deadline)| *deadline)).min()
    }

    fn take_step(&mut self, now: Duration, process: ProcessId, step: u64, wish: Wish) -> Option<Order> {
        let Some(&rank) = self.rank_of.get(&process).filter(|rank| self.ranks.contains_key(rank)) else {
            return Some(Order::Refuse(process));
        };
        // No verdict can come of the run any more, so nothing may stop it.
        if self.error.is_some() && self.stop_after.is_none() {
            return Some(Order::Refuse(process));
        }
        self.ranks.get_mut(&rank)?.last_step = step;
        self.has_diverged |= wish == Wish::Diverged;
        if matches!(wish, Wish::Enough | Wish::Diverged) {
            self.stop_after = Some(self.stop_after.map_or(step, |earlier| earlier.min(step)));
        }
        if self.stop_after.is_some_and(|last| step >= last) {
            self.waiting_to_stop.push(Waiting { process, rank, deadline: now + PATIENCE });
            return None;
        }
        let reply = match wish {
            Wish::GoOn { next_may_stop: false } if self.stop_after.is_none() => Reply::RunAhead,
            _ => Reply::GoOn,
        };
        Some(Order::Reply(process, reply))
    }

    /// Lets in each waiting process whose rank is free, and refuses those that have waited too long.
    fn admit(&mut self, now: Duration, orders: &mut Vec<Order>) {
        for waiting @ Waiting { process, rank, deadline } in std::mem::take(&mut self.waiting_to_join) {
            if self.error.is_some() {
                orders.push(Order::Refuse(process));
                continue;
            }
            let state = self.ranks.entry(rank).or_default();
            if !state.is_connected {
                *state = Rank { is_connected: true, ..Rank::default() };
                self.rank_of.insert(process, rank);
                orders.push(Order::Admit { process, rank });
            } else if now >= deadline {
                self.error = Some(LaunchError::RankIsTaken(rank).into());
                orders.push(Order::Refuse(process));
            } else {
                self.waiting_to_join.push(waiting);
            }
        }
    }

    /// Tells the processes that must stop to do so, once no other rank is on its way to that step.
    fn release(&mut self, now: Duration, orders: &mut Vec<Order>) {
        let Some(last) = self.stop_after else { return };
        let all_have_arrived = self.ranks.len() >= self.local_ranks as usize
            && self.ranks.values().all(|rank| !rank.is_connected || rank.last_step >= last);
        let is_due =
            |waiting: &mut Waiting| all_have_arrived || self.error.is_some() || now >= waiting.deadline;
        let released = self.waiting_to_stop.extract_if(.., is_due);
        orders.extend(released.map(|waiting| Order::Reply(waiting.process, Reply::Stop)));
    }

    fn conclude(&self) -> Conclusion {
        let failure = self.error.clone().or_else(|| self.failure_of_run());
        let absent = self.world_size.saturating_sub(self.ranks.len() as u32);
        Conclusion {
            ranks_elsewhere: (absent > 0 && failure.is_none()).then_some([absent, self.world_size]),
            failure,
            has_diverged: self.has_diverged,
            was_stopped: self.stop_after.is_some(),
            world_size: self.world_size,
        }
    }

    /// A process that has not said that it finished has not finished, whatever the command returns.
    fn failure_of_run(&self) -> Option<Failure> {
        let of_command = match self.command.as_ref().and_then(|(error, _)| error.clone()) {
            // A script that is told to stop may leave untidily.
            Some(LaunchError::ExitCode(_) | LaunchError::Killed(_)) if self.stop_after.is_some() => None,
            error => error,
        };
        let own_reason = self.ranks.values().find_map(|rank| match &rank.departure {
            Some(Departure::Failed(reason)) if !self.is_job_stopping => Some(reason),
            _ => None,
        });
        match (own_reason, of_command) {
            (Some(reason), Some(error)) => {
                return Some(LaunchError::ProcessFailed(format!("{reason}; {error}")).into());
            }
            (Some(reason), None) => return Some(LaunchError::ProcessFailed(reason.clone()).into()),
            (None, Some(error)) => return Some(error.into()),
            (None, None) => {}
        }
        let was_to_stop =
            |rank: &Rank| self.has_diverged || self.stop_after.is_some_and(|last| rank.last_step >= last);
        let unfinished = self.ranks.iter().find_map(|(&number, rank)| match rank.departure {
            _ if was_to_stop(rank) => None,
            None => Some(LaunchError::Outlived),
            Some(Departure::Died) => {
                Some(LaunchError::ProcessDied { rank: number, last_step: rank.last_step })
            }
            Some(_) => None,
        });
        let (found, expected) = (self.ranks.len() as u32, self.local_ranks);
        unfinished
            .or((found < expected).then_some(LaunchError::MissingRanks { found, expected }))
            .map(Failure::from)
    }
}
