//! Brings a live run's ranks together, to hold their replicas to each other. No rank waits for another.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::health::Replicas;
use crate::log::{Header, Step};
use crate::verdict::Finding;

/// Ranks that are further apart than this have no replicas in common.
const MOST_WAITING: usize = 16;

/// The sessions of one plan share it.
#[derive(Default)]
pub struct LiveReplicas(Mutex<State>);

#[derive(Default)]
struct State {
    local_ranks: usize,
    headers: BTreeMap<u32, Header>,
    /// By the step's number, and then by rank.
    waiting: BTreeMap<u64, BTreeMap<u32, Step>>,
    replicas: Replicas,
}

impl LiveReplicas {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Says how many ranks run under this samerun.
    pub fn expect(&self, local_ranks: u32) {
        self.state().local_ranks = local_ranks as usize;
    }

    /// Takes a rank's new process, and drops what an earlier one has left.
    pub(super) fn join(&self, header: &Header) {
        let mut state = self.state();
        state.waiting.values_mut().for_each(|ranks| _ = ranks.remove(&header.rank));
        state.headers.insert(header.rank, header.clone());
    }

    /// The rank that completes a step gets its fault.
    pub(super) fn push(&self, rank: u32, step: &Step) -> Option<Finding> {
        let State { local_ranks, headers, waiting, replicas } = &mut *self.state();
        if *local_ranks < 2 {
            return None;
        }
        let ranks = waiting.entry(step.number).or_default();
        ranks.insert(rank, step.clone());
        if ranks.len() < *local_ranks {
            if waiting.len() > MOST_WAITING {
                waiting.pop_first();
            }
            return None;
        }
        let ranks = waiting.remove(&step.number)?.into_iter();
        let (headers, steps): (Vec<_>, Vec<_>) =
            ranks.filter_map(|(rank, step)| Some((headers.get(&rank)?, step))).unzip();
        replicas.push(&headers, &steps)
    }

    pub(super) fn steps_compared(&self) -> u64 {
        self.state().replicas.steps_compared
    }
}
