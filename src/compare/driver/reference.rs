//! Reads the reference's steps as the run reaches them.

use crate::compare::Logs;
use crate::failure::Failure;
use crate::log::Step;

pub struct Reference {
    pub logs: Logs,
    /// Each rank's step that the run has not reached.
    ahead: Option<Vec<Step>>,
    /// Why it cannot be read or compared any further.
    pub failure: Option<Failure>,
}

impl Reference {
    pub fn new(logs: Logs, failure: Option<Failure>) -> Self {
        Self { logs, ahead: None, failure }
    }

    pub fn next_number(&mut self) -> Option<u64> {
        self.peek().map(|ranks| ranks[0].number)
    }

    /// Each rank's next step, unless the reference has ended.
    pub fn peek(&mut self) -> Option<&[Step]> {
        if self.ahead.is_none() && self.failure.is_none() {
            match self.logs.next_steps() {
                Ok(steps) => self.ahead = steps,
                Err(error) => self.failure = Some(error.into()),
            }
        }
        self.ahead.as_deref()
    }

    /// The next step, if its number is one that is `wanted`.
    pub fn take_if(&mut self, is_wanted: impl FnOnce(u64) -> bool) -> Option<Vec<Step>> {
        self.next_number().filter(|&number| is_wanted(number))?;
        self.ahead.take()
    }
}
