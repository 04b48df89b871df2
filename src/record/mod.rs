//! Tensors in, step records out: the one recorder behind `train` and `record`.

mod ended;
mod groups;
mod metrics;
pub mod precision;
mod schedule;
#[cfg(test)]
pub(crate) mod tests;
pub mod tokens;

use std::sync::Arc;

use anyhow::Result;

pub use crate::fingerprint::{
    Followed, KernelUse, LiveTensor, Location, Observation, Reader, Reading, Subject, TensorView,
    compile_kernel,
};
pub use ended::{EndedStep, Facts, with_added_values};
pub use groups::GroupRule;
pub use schedule::{CheckSchedule, Recording};

use crate::log::{Phase, Role, Slot, Step};
use ended::Completion;
use groups::Groups;

/// Where in a step a tensor was seen.
#[derive(Clone, Copy)]
pub struct Place<'a> {
    pub name: &'a str,
    pub phase: Phase,
    pub role: &'a Role,
    pub microbatch: Option<u32>,
}

/// Collects one step at a time, in the order of execution.
///
/// A tensor is first given to the `reader`, and its observation then added under its place. Once a step has
/// ended, and the reader says that its round has arrived, it can be completed.
pub struct Recorder {
    pub reader: Reader,
    /// Those of the step in progress.
    pub facts: Facts,
    keeps_history: bool,
    groups: Groups,
    /// Apart from `current`, since a script may bring out a second model halfway through step 1.
    initial: Unfinished,
    current: Unfinished,
    completion: Completion,
}

#[derive(Default)]
struct Unfinished {
    /// Those beyond the observations are the previous step's, which usually come again.
    slots: Arc<Vec<Slot>>,
    observations: Vec<Observation>,
    measured: Vec<usize>,
}

impl Recorder {
    /// With `keeps_history`, metrics include those that need a copy of the previous step.
    pub fn new(group_rules: Vec<GroupRule>, keeps_history: bool) -> Self {
        Self {
            reader: Reader::default(),
            facts: Facts::default(),
            keeps_history,
            groups: Groups::new(group_rules),
            initial: Unfinished::default(),
            current: Unfinished::default(),
            completion: Completion::new(keeps_history),
        }
    }

    /// Suggests a group for the tensors at and under `path`. Only a user's rule outranks it.
    pub fn suggest_group(&mut self, path: &str, group: &str) {
        self.groups.suggest(path, group);
    }

    /// What the reader needs to know of a tensor that the metrics describe.
    pub fn followed<'a>(&self, name: &'a str, subject: Option<Subject>) -> Option<Followed<'a>> {
        subject.filter(|_| self.keeps_history).map(|subject| Followed { name, subject })
    }

    /// `subject` is given for a parameter, and for its one gradient that the metrics describe.
    pub fn add(&mut self, place: Place, observation: Observation, subject: Option<Subject>) {
        let Place { name, phase, role, microbatch } = place;
        let step = if phase == Phase::Init { &mut self.initial } else { &mut self.current };
        let (index, dtype) = (step.observations.len(), observation.dtype());
        // A name's group never changes.
        let is_same = |slot: &Slot| (slot.identity(), slot.dtype) == ((phase, microbatch, role, name), dtype);
        if !step.slots.get(index).is_some_and(is_same) {
            let group = self.groups.of(name, role).to_owned();
            let slots = Arc::make_mut(&mut step.slots);
            slots.truncate(index);
            slots.push(Slot { name: name.into(), phase, role: role.clone(), microbatch, group, dtype });
        }
        step.measured.extend(subject.map(|_| index));
        step.observations.push(observation);
    }

    /// Reads bytes that are at hand, and adds them.
    pub fn observe(&mut self, place: Place, tensor: TensorView) -> Result<()> {
        let subject = Self::subject_of(place.role);
        let observation = self.reader.read_on_host(tensor, self.followed(place.name, subject))?;
        self.add(place, observation, subject);
        Ok(())
    }

    /// The metrics describe the parameters, and the gradients as the optimizer receives them.
    pub fn subject_of(role: &Role) -> Option<Subject> {
        match role {
            Role::Parameter => Some(Subject::Update),
            Role::ReceivedGradient => Some(Subject::Gradient),
            _ => None,
        }
    }

    /// Notes a hyperparameter, which must match exactly.
    pub fn setting(&mut self, name: &str, value: String) {
        self.facts.settings.push((name.into(), value));
    }

    /// Takes the `init` phase if `number` is 0, and else everything else since the last call. It does not wait.
    pub fn end_step(&mut self, number: u64) -> Result<EndedStep> {
        let round = self.reader.send()?;
        let (step, facts) = match number {
            0 => (&mut self.initial, Facts::default()),
            _ => (&mut self.current, std::mem::take(&mut self.facts)),
        };
        let count = step.observations.len();
        if step.slots.len() > count {
            Arc::make_mut(&mut step.slots).truncate(count);
        }
        let observations = std::mem::replace(&mut step.observations, Vec::with_capacity(count));
        let measured = std::mem::take(&mut step.measured);
        Ok(EndedStep { number, round, slots: step.slots.clone(), observations, measured, facts })
    }

    /// The steps must come in their order, each after its round has arrived.
    pub fn complete(&mut self, step: EndedStep) -> Result<Step> {
        self.completion.complete(step)
    }

    /// Ends the step, waits for it and completes it.
    pub fn finish_step(&mut self, number: u64) -> Result<Step> {
        let step = self.end_step(number)?;
        self.reader.wait_for(step.round())?;
        self.complete(step)
    }
}
