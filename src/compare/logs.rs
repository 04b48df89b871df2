//! Reads the logs of one side's ranks in step with each other.

use anyhow::{Result, ensure};

use super::CompareError;
use crate::log::{Header, Reader, Step, Unseen};

/// One log, or all of a set. It is never empty.
pub struct Logs(Vec<Reader>);

impl From<Reader> for Logs {
    fn from(reader: Reader) -> Self {
        Self(vec![reader])
    }
}

impl Logs {
    /// `first` is the open log of rank 0.
    pub fn of_set(set: &std::path::Path, first: Reader) -> Result<Self> {
        let world_size = first.header().world_size;
        crate::log::ranks::require(&first, 0, world_size)?;
        let others = (1..world_size).map(|rank| crate::log::ranks::open(set, rank, world_size));
        [Ok(first)].into_iter().chain(others).collect::<Result<_>>().map(Self)
    }

    /// `logs` are in the order of their ranks, and there is at least one.
    pub fn of_all_ranks(logs: Vec<Reader>) -> Self {
        Self(logs)
    }

    pub fn header(&self) -> &Header {
        self.0[0].header()
    }

    pub fn headers(&self) -> Vec<Header> {
        self.0.iter().map(|log| log.header().clone()).collect()
    }

    pub fn skip_metrics(&mut self) {
        self.0.iter_mut().for_each(Reader::skip_metrics);
    }

    /// Each rank's next step.
    pub fn next_steps(&mut self) -> Result<Option<Vec<Step>>> {
        let steps = self.0.iter_mut().map(Reader::next_step).collect::<Result<Vec<_>>>()?;
        let number = |step: &Option<Step>| step.as_ref().map(|step| step.number);
        // What a script adds after its last step, it may add on one rank only.
        if steps.len() > 1 && steps.iter().all(|step| step.as_ref().is_none_or(Step::is_closing)) {
            return if steps.iter().all(Option::is_none) { Ok(None) } else { self.next_steps() };
        }
        ensure!(
            steps.iter().all(|step| number(step) == number(&steps[0])),
            CompareError::RanksOutOfStep(self.0[0].name().into())
        );
        Ok(steps.into_iter().collect())
    }

    pub fn final_states(&self) -> Option<Vec<Step>> {
        self.0.iter().map(|log| log.final_state().cloned()).collect()
    }

    pub fn unseen(&self) -> Vec<Unseen> {
        self.0.iter().flat_map(Reader::unseen).cloned().collect()
    }
}
