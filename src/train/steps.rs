//! Steps between their end on the host and the arrival of their results from a GPU.

use std::time::{Duration, Instant};

use anyhow::Result;
use tch::Tensor;

use super::losses::WorstLosses;
use crate::log::{Microbatch, Number, Step};
use crate::record::{EndedStep, Recorder};

/// Its tensors are on their way to the host, and have come once the step's fingerprints have.
#[derive(Default)]
pub struct Losses {
    /// Each lacks only its loss, which stands beside it.
    pub microbatches: Vec<(Microbatch, Tensor)>,
    pub worst: WorstLosses,
}

pub struct AwaitedStep {
    pub ended: EndedStep,
    pub losses: Losses,
    /// How long the host has worked on the step.
    pub duration: Duration,
}

impl AwaitedStep {
    /// With `must_wait`, the answer is always yes.
    pub fn has_arrived(&mut self, recorder: &mut Recorder, must_wait: bool) -> Result<bool> {
        let started = Instant::now();
        if must_wait {
            recorder.reader.wait_for(self.ended.round())?;
        }
        let has_arrived = recorder.reader.has_arrived(self.ended.round());
        self.duration += started.elapsed();
        has_arrived
    }

    pub fn complete(mut self, recorder: &mut Recorder) -> Result<Step> {
        let started = Instant::now();
        for (microbatch, loss) in self.losses.microbatches {
            let loss = Some(Number(loss.f_double_value(&[])?));
            self.ended.facts.microbatches.push(Microbatch { loss, ..microbatch });
        }
        self.ended
            .facts
            .metrics
            .extend(self.losses.worst.metrics()?.map(|(name, value)| (name.into(), value)));
        let step = recorder.complete(self.ended)?;
        let milliseconds = (self.duration + started.elapsed()).as_micros() as f32 / 1e3;
        Ok(Step { milliseconds: Some(milliseconds), ..step })
    }
}
