//! Tensors in, step records out: the one recorder behind `train` and `record`.

pub mod device;
mod groups;
mod history;
mod metrics;
mod observation;
mod schedule;
#[cfg(test)]
pub(crate) mod tests;

use std::collections::VecDeque;
use std::sync::Arc;

use anyhow::{Result, ensure};

pub use groups::GroupRule;
pub use history::Subject;
pub use observation::{Observation, use_threads};
pub use schedule::{CheckSchedule, Recording};

use crate::fingerprint::{Dtype, Fingerprint};
use crate::log::{Layout, Microbatch, Number, Phase, Role, RoleSummary, Shape, Slot, Step, element_count};
use groups::Groups;
use history::History;
use metrics::Metrics;

/// As many as a log holds at once.
const RECENT_LAYOUTS: usize = 8;

/// A tensor's elements, little-endian and in row-major order.
#[derive(Clone, Copy)]
pub struct TensorView<'a> {
    pub dtype: Dtype,
    pub shape: &'a [u64],
    pub bytes: &'a [u8],
}

impl TensorView<'_> {
    /// Refuses bytes that do not fit the dtype and the shape.
    pub fn check(&self) -> Result<()> {
        let Self { dtype, shape, bytes } = self;
        let expected = element_count(shape).checked_mul(dtype.size() as u64);
        ensure!(expected == Some(bytes.len() as u64), "{} bytes do not fit {dtype}{shape:?}", bytes.len());
        Ok(())
    }
}

/// Where in a step a tensor was seen.
#[derive(Clone)]
pub struct Place<'a> {
    pub name: &'a str,
    pub phase: Phase,
    pub role: Role,
    pub microbatch: Option<u32>,
}

/// Collects one step at a time, in the order of execution.
pub struct Recorder {
    groups: Groups,
    metrics: Metrics,
    history: Option<History>,
    recent_layouts: VecDeque<Arc<Layout>>,
    /// Of the previous step.
    shapes: Arc<Vec<Shape>>,
    /// Apart from `current`, since a script may bring out a second model halfway through step 1.
    initial: Unfinished,
    current: Unfinished,
}

#[derive(Default)]
struct Unfinished {
    /// Those beyond the observations are the previous step's, which usually come again.
    slots: Vec<Slot>,
    observations: Vec<Observation>,
    /// The slots that the metrics describe.
    measured: Vec<usize>,
    settings: Vec<(String, String)>,
    microbatches: Vec<Microbatch>,
}

impl Recorder {
    /// With `keep_history`, metrics include those that need a copy of the previous step.
    pub fn new(group_rules: Vec<GroupRule>, keep_history: bool) -> Self {
        Self {
            groups: Groups::new(group_rules),
            metrics: Metrics::new(keep_history),
            history: keep_history.then(History::default),
            recent_layouts: VecDeque::new(),
            shapes: Arc::default(),
            initial: Unfinished::default(),
            current: Unfinished::default(),
        }
    }

    /// Whether the metrics compare each step with the one before.
    pub fn keeps_history(&self) -> bool {
        self.history.is_some()
    }

    /// Suggests a group for the tensors at and under `path`. Only a user's rule outranks it.
    pub fn suggest_group(&mut self, path: &str, group: &str) {
        self.groups.suggest(path, group);
    }

    /// Adds a tensor that was observed earlier.
    pub fn add(&mut self, place: Place, observation: Observation) {
        let Place { name, phase, role, microbatch } = place;
        let step = if phase == Phase::Init { &mut self.initial } else { &mut self.current };
        let (index, dtype) = (step.observations.len(), observation.dtype());
        // A name's group never changes.
        let is_same =
            |slot: &Slot| (slot.identity(), slot.dtype) == ((phase, microbatch, &role, name), dtype);
        if !step.slots.get(index).is_some_and(is_same) {
            let group = self.groups.of(name, &role).to_owned();
            step.slots.truncate(index);
            step.slots.push(Slot { name: name.into(), phase, role, microbatch, group, dtype });
        }
        step.observations.push(observation);
    }

    /// The same for a parameter, or for its one gradient that the metrics describe.
    pub fn add_measured(&mut self, place: Place, observation: Observation) {
        self.current.measured.extend((place.phase != Phase::Init).then_some(self.current.observations.len()));
        self.add(place, observation);
    }

    /// Fingerprints a tensor and adds it.
    pub fn observe(&mut self, place: Place, tensor: TensorView) -> Result<()> {
        if place.role == Role::Parameter {
            return self.observe_measured(place, tensor, Subject::Update);
        }
        self.add(place, Observation::of(tensor)?);
        Ok(())
    }

    /// As [`Recorder::observe`], for the one gradient of each parameter that the metrics describe.
    pub fn observe_final_gradient(&mut self, place: Place, tensor: TensorView) -> Result<()> {
        self.observe_measured(place, tensor, Subject::Gradient)
    }

    fn observe_measured(&mut self, place: Place, tensor: TensorView, subject: Subject) -> Result<()> {
        let history = self.history.as_mut();
        let change =
            || history.map(|history| history.replace(place.name, tensor, subject)).unwrap_or_default();
        let observation = Observation::with_change(tensor, change)?;
        self.add_measured(place, observation);
        Ok(())
    }

    /// Says that the gradients behind the metrics are multiplied by this loss scale.
    pub fn set_gradient_scale(&mut self, scale: f64) {
        self.metrics.gradient_scale = scale;
    }

    /// Keeps a parameter as the start of its first update, without adding it to the step.
    pub fn remember_parameter(&mut self, name: &str, tensor: TensorView) {
        self.history.iter_mut().for_each(|history| _ = history.replace(name, tensor, Subject::Update));
    }

    /// Adds a metric that the training loop has measured itself.
    pub fn metric(&mut self, name: &str, value: f64) {
        self.metrics.given.push((name.into(), value));
    }

    /// Notes a hyperparameter, which must match exactly.
    pub fn setting(&mut self, name: &str, value: String) {
        self.current.settings.push((name.into(), value));
    }

    /// Notes a finished forward and backward pass.
    pub fn microbatch(&mut self, microbatch: Microbatch) {
        self.current.microbatches.push(microbatch);
    }

    /// Hands over the `init` phase if `number` is 0, and else everything else since the last call.
    pub fn finish_step(&mut self, number: u64) -> Result<Step> {
        let losses = self.current.microbatches.iter().filter_map(|microbatch| microbatch.loss);
        let loss = losses.reduce(|total, loss| Number(total.0 + loss.0)).filter(|_| number > 0);
        let step = if number == 0 { &mut self.initial } else { &mut self.current };
        let Unfinished { mut slots, observations, measured, settings, microbatches } = std::mem::take(step);
        slots.truncate(observations.len());
        for index in measured {
            self.metrics.add(&slots[index], &observations[index])?;
        }
        let metrics =
            if number == 0 { Vec::new() } else { self.metrics.finish_step(loss.map(|loss| loss.0)) };
        let mut fingerprints = Vec::with_capacity(observations.len());
        for seen in &observations {
            fingerprints.push(seen.outcome()?.fingerprint);
        }
        if self.shapes.iter().ne(observations.iter().map(Observation::shape)) {
            self.shapes = Arc::new(observations.iter().map(|seen| seen.shape().clone()).collect());
        }
        let (setting_names, settings) = settings.into_iter().unzip();
        let (metric_names, metrics) = metrics.into_iter().unzip();
        let layout = self.share_layout(&slots, setting_names, metric_names)?;
        if number > 0 {
            self.current.slots = slots;
        }
        Ok(Step {
            number,
            shapes: self.shapes.clone(),
            tags: fingerprints.iter().map(Fingerprint::tag).collect(),
            roles: layout.roles.iter().map(|members| summarise(&layout, members, &fingerprints)).collect(),
            settings,
            metrics,
            loss,
            microbatches,
            detail: Some(fingerprints),
            milliseconds: None,
            layout,
        })
    }

    fn share_layout(
        &mut self,
        slots: &[Slot],
        settings: Vec<String>,
        metrics: Vec<String>,
    ) -> Result<Arc<Layout>> {
        let is_same = |known: &&Arc<Layout>| {
            known.slots == slots && known.settings == settings && known.metrics == metrics
        };
        if let Some(known) = self.recent_layouts.iter().find(is_same) {
            return Ok(known.clone());
        }
        let layout = Arc::new(Layout::new(slots.into(), settings, metrics)?);
        self.recent_layouts.push_front(layout.clone());
        self.recent_layouts.truncate(RECENT_LAYOUTS);
        Ok(layout)
    }
}

fn summarise(layout: &Layout, members: &[usize], fingerprints: &[Fingerprint]) -> RoleSummary {
    let height = |slot: usize| match &fingerprints[slot].values {
        values if values.non_finite() > 0 => f64::INFINITY,
        values => values.max_abs(),
    };
    let mut total = Fingerprint::default();
    let mut peak = members[0];
    for &slot in members {
        total.absorb(&layout.slots[slot].name, &fingerprints[slot]);
        if height(slot) > height(peak) {
            peak = slot;
        }
    }
    let needs_f64 = members.iter().any(|&slot| layout.slots[slot].dtype.needs_f64());
    RoleSummary { fingerprint: if needs_f64 { total } else { total.rounded_to_f32() }, peak }
}
