//! Brings the steps of a live run's ranks together, for a reference that is sharded otherwise.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::Result;

use super::Plan;
use crate::compare::{Comparison, LiveComparison, Logs, Progress};
use crate::failure::Failure;
use crate::log::{Header, Reader, Step, Unseen};
use crate::verdict::{Evidence, Gap, Outcome, Question};

/// How long a rank waits for the others' steps, so that all stop before any saves a checkpoint.
const PATIENCE: Duration = Duration::from_secs(8);

/// The sessions of one plan share it.
#[derive(Default)]
pub struct Gathering {
    state: Mutex<State>,
    compared: Condvar,
}

#[derive(Default)]
struct State {
    local_ranks: u32,
    world_size: u32,
    headers: BTreeMap<u32, Header>,
    comparison: Option<LiveComparison>,
    /// By the step's number, and then by rank.
    waiting: BTreeMap<u64, BTreeMap<u32, Step>>,
    final_states: BTreeMap<u32, Step>,
    /// What the ranks have noted since the last whole step.
    unseen: Vec<Unseen>,
    progress: Option<Progress>,
    /// After one wait in vain, no rank waits until a step is whole again.
    has_given_up: bool,
    result: Option<Comparison>,
}

fn open(reference: &Path) -> Result<Logs> {
    Logs::of_set(reference, Reader::open(reference)?)
}

impl State {
    fn sees_all(&self) -> bool {
        self.local_ranks.max(1) >= self.world_size
    }
}

impl Gathering {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Says how many ranks run under this samerun.
    pub fn expect(&self, local_ranks: u32) {
        self.state().local_ranks = local_ranks;
    }

    pub fn join(&self, plan: &Plan, reference: &Path, header: &Header) -> Result<()> {
        let mut state = self.state();
        state.world_size = header.world_size;
        state.headers.insert(header.rank, header.clone());
        if state.comparison.is_none() && state.headers.len() == header.world_size as usize {
            let headers = state.headers.values().cloned().collect();
            state.comparison =
                Some(LiveComparison::across_layouts(open(reference)?, headers, plan.options.clone()));
        }
        Ok(())
    }

    pub fn push(&self, rank: u32, step: &Step) -> Progress {
        let mut state = self.state();
        if !state.sees_all() || step.is_closing() {
            return Progress::Continue;
        }
        let world_size = state.world_size as usize;
        let ranks = state.waiting.entry(step.number).or_default();
        ranks.insert(rank, step.clone());
        if ranks.len() == world_size {
            let steps: Vec<_> =
                state.waiting.remove(&step.number).unwrap_or_default().into_values().collect();
            let unseen = std::mem::take(&mut state.unseen);
            state.progress = state.comparison.as_mut().map(|comparison| {
                unseen.iter().for_each(|unseen| comparison.see_unseen(unseen));
                comparison.push_ranks(&steps)
            });
            state.has_given_up = false;
            self.compared.notify_all();
        } else if !state.has_given_up {
            let is_waiting = |state: &mut State| state.waiting.contains_key(&step.number);
            let waited = self.compared.wait_timeout_while(state, PATIENCE, is_waiting);
            let timeout;
            (state, timeout) = waited.unwrap_or_else(PoisonError::into_inner);
            state.has_given_up = timeout.timed_out();
        }
        state.progress.unwrap_or(Progress::Continue)
    }

    pub fn see_unseen(&self, unseen: &Unseen) {
        self.state().unseen.push(unseen.clone());
    }

    pub fn push_final(&self, rank: u32, own: Step) {
        self.state().final_states.insert(rank, own);
    }

    pub(super) fn go_back(&self, rank: u32, reference: &Path) -> Result<()> {
        let mut state = self.state();
        state.waiting.retain(|_, ranks| ranks.remove(&rank).is_none() || !ranks.is_empty());
        state.progress.take_if(|progress| *progress == Progress::Exhausted);
        state
            .comparison
            .as_mut()
            .map_or(Ok(()), |comparison| open(reference).map(|logs| comparison.go_back(logs)))
    }

    pub fn stop(&self) {
        self.state().comparison.iter_mut().for_each(LiveComparison::stop);
    }

    /// Each rank's session gets the one result.
    pub fn finish(&self, plan: &Plan, failure: Option<Failure>, unseen: &[Unseen]) -> Comparison {
        let mut state = self.state();
        if let Some(mut comparison) = state.comparison.take() {
            let final_states = std::mem::take(&mut state.final_states);
            if final_states.len() == state.world_size as usize {
                comparison.push_final(final_states.into_values().collect());
            }
            state.unseen.iter().for_each(|unseen| comparison.see_unseen(unseen));
            let mut result = comparison.finish(failure.clone(), unseen);
            let is_uneven = !state.waiting.is_empty() && state.progress == Some(Progress::Continue);
            result.outcome.add_gaps(is_uneven.then_some(Gap::ReplicasOfUnequalLength));
            state.result = Some(result);
        }
        // The nodes of a job settle their verdict before the command has ended.
        let results = state.result.iter_mut();
        results.for_each(|own| {
            own.outcome.revise(|evidence| evidence.failure = evidence.failure.take().or(failure.clone()))
        });
        state.result.clone().unwrap_or_else(|| {
            let name =
                |path: &Option<std::path::PathBuf>| path.as_ref().map(|path| path.display().to_string());
            let gap = Gap::NeedsAllRanks {
                reference: name(&plan.compare).unwrap_or_default(),
                log: name(&plan.generate),
            };
            Comparison::new(Outcome::of(Evidence {
                gaps: vec![gap],
                failure,
                ..Evidence::none(Question::IsSame)
            }))
        })
    }
}
