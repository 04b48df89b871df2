//! Tensors in, step records out: the one recorder behind `train` and `record`.

mod groups;
mod history;
mod metrics;
mod schedule;
#[cfg(test)]
pub(crate) mod tests;

use std::collections::VecDeque;
use std::sync::Arc;

use anyhow::{Result, ensure};

pub use groups::GroupRule;
pub use schedule::{CheckSchedule, Recording};

use crate::fingerprint::{Dtype, Fingerprint};
use crate::log::{Layout, Microbatch, Number, Phase, Role, RoleSummary, Shape, Slot, Step, element_count};
use groups::Groups;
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

/// What is kept of a tensor.
#[derive(Clone, PartialEq)]
pub struct Observation {
    dtype: Dtype,
    shape: Shape,
    fingerprint: Fingerprint,
}

impl Observation {
    /// Reads the tensor once.
    pub fn of(tensor: TensorView) -> Result<Self> {
        tensor.check()?;
        let exact = Fingerprint::of(tensor.dtype, tensor.bytes);
        let fingerprint = if tensor.dtype.needs_f64() { exact } else { exact.rounded_to_f32() };
        Ok(Self { dtype: tensor.dtype, shape: tensor.shape.into(), fingerprint })
    }

    /// The digest, and how many values are NaN and how many infinite.
    pub fn summary(&self) -> (u64, u64, u64) {
        (self.fingerprint.digest(), self.fingerprint.values.nan, self.fingerprint.values.infinite)
    }

    /// Whether the two tensors were the same.
    pub fn same_bits(&self, other: &Self) -> bool {
        self.fingerprint.same_bits(&other.fingerprint)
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
    recent_layouts: VecDeque<Arc<Layout>>,
    /// Apart from `current`, since a script may bring out a second model halfway through step 1.
    initial: Unfinished,
    current: Unfinished,
}

#[derive(Default)]
struct Unfinished {
    slots: Vec<Slot>,
    shapes: Vec<Shape>,
    fingerprints: Vec<Fingerprint>,
    settings: Vec<(String, String)>,
    microbatches: Vec<Microbatch>,
}

impl Recorder {
    /// With `keep_history`, metrics include those that need a copy of the previous step.
    pub fn new(group_rules: Vec<GroupRule>, keep_history: bool) -> Self {
        Self {
            groups: Groups::new(group_rules),
            metrics: Metrics::new(keep_history),
            recent_layouts: VecDeque::new(),
            initial: Unfinished::default(),
            current: Unfinished::default(),
        }
    }

    /// Suggests a group for the tensors at and under `path`. Only a user's rule outranks it.
    pub fn suggest_group(&mut self, path: &str, group: &str) {
        self.groups.suggest(path, group);
    }

    /// Adds a tensor that was fingerprinted earlier.
    pub fn add(&mut self, place: Place, observation: Observation) {
        let Place { name, phase, role, microbatch } = place;
        let Observation { dtype, shape, fingerprint } = observation;
        let group = self.groups.of(name, &role).to_owned();
        let step = if phase == Phase::Init { &mut self.initial } else { &mut self.current };
        step.slots.push(Slot { name: name.into(), phase, role, microbatch, group, dtype });
        step.shapes.push(shape);
        step.fingerprints.push(fingerprint);
    }

    /// Fingerprints a tensor and adds it.
    pub fn observe(&mut self, place: Place, tensor: TensorView) -> Result<()> {
        let observation = Observation::of(tensor)?;
        if place.role == Role::Parameter {
            let group = (place.phase != Phase::Init).then(|| self.groups.of(place.name, &place.role));
            self.metrics.add_parameter(place.name, group, tensor, &observation.fingerprint);
        }
        self.add(place, observation);
        Ok(())
    }

    /// As [`Recorder::observe`], for the one gradient of each parameter that the metrics describe.
    pub fn observe_final_gradient(&mut self, place: Place, tensor: TensorView) -> Result<()> {
        let observation = Observation::of(tensor)?;
        let group = self.groups.of(place.name, &place.role);
        self.metrics.add_gradient(place.name, group, tensor, &observation.fingerprint);
        self.add(place, observation);
        Ok(())
    }

    /// Says that the gradients behind the metrics are multiplied by this loss scale.
    pub fn set_gradient_scale(&mut self, scale: f64) {
        self.metrics.gradient_scale = scale;
    }

    /// Keeps a parameter as the start of its first update, without adding it to the step.
    pub fn remember_parameter(&mut self, name: &str, tensor: TensorView) {
        self.metrics.add_parameter(name, None, tensor, &Fingerprint::default());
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
        let (step, metrics) = match number {
            0 => (&mut self.initial, Vec::new()),
            _ => (&mut self.current, self.metrics.finish_step(loss.map(|loss| loss.0))),
        };
        let Unfinished { slots, shapes, fingerprints, settings, microbatches } = std::mem::take(step);
        let (setting_names, settings) = settings.into_iter().unzip();
        let (metric_names, metrics) = metrics.into_iter().unzip();
        let layout = self.share_layout(slots, setting_names, metric_names)?;
        Ok(Step {
            number,
            shapes: Arc::new(shapes),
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
        slots: Vec<Slot>,
        settings: Vec<String>,
        metrics: Vec<String>,
    ) -> Result<Arc<Layout>> {
        let is_same = |known: &&Arc<Layout>| {
            known.slots == slots && known.settings == settings && known.metrics == metrics
        };
        if let Some(known) = self.recent_layouts.iter().find(is_same) {
            return Ok(known.clone());
        }
        let layout = Arc::new(Layout::new(slots, settings, metrics)?);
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
