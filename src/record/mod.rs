//! Tensors in, step records out: the one recorder behind `train` and `record`.

mod groups;
mod history;
mod metrics;
mod schedule;
#[cfg(test)]
pub(crate) mod tests;

use std::collections::VecDeque;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};

pub use groups::GroupRule;
pub use schedule::CheckSchedule;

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
            current: Unfinished::default(),
        }
    }

    /// Fingerprints a tensor.
    pub fn observe(&mut self, place: Place, tensor: TensorView) -> Result<()> {
        let Place { name, phase, role, microbatch } = place;
        let TensorView { dtype, shape, bytes } = tensor;
        tensor.check().with_context(|| format!("cannot record {name}"))?;
        let exact = Fingerprint::of(dtype, bytes);
        let fingerprint = if dtype.needs_f64() { exact } else { exact.rounded_to_f32() };
        let group = self.groups.of(name, &role).to_owned();
        let slot = Slot { name: name.into(), phase, role, microbatch, group, dtype };
        if slot.role == Role::Parameter {
            self.metrics.add_parameter(&slot, tensor, &fingerprint);
        }
        self.current.slots.push(slot);
        self.current.shapes.push(shape.into());
        self.current.fingerprints.push(fingerprint);
        Ok(())
    }

    /// As [`Recorder::observe`], for the one gradient of each parameter that the metrics describe.
    pub fn observe_final_gradient(&mut self, place: Place, tensor: TensorView) -> Result<()> {
        self.observe(place, tensor)?;
        if let Some((slot, fingerprint)) = self.current.slots.last().zip(self.current.fingerprints.last()) {
            self.metrics.add_gradient(slot, tensor, fingerprint);
        }
        Ok(())
    }

    /// Notes a hyperparameter, which must match exactly.
    pub fn setting(&mut self, name: &str, value: String) {
        self.current.settings.push((name.into(), value));
    }

    /// Notes a finished forward and backward pass.
    pub fn microbatch(&mut self, microbatch: Microbatch) {
        self.current.microbatches.push(microbatch);
    }

    /// Hands over everything seen since the last call.
    pub fn finish_step(&mut self, number: u64) -> Result<Step> {
        let Unfinished { slots, shapes, fingerprints, settings, microbatches } =
            std::mem::take(&mut self.current);
        let (setting_names, settings) = settings.into_iter().unzip();
        let (metric_names, metrics) = self.metrics.finish_step().into_iter().unzip();
        let layout = self.share_layout(slots, setting_names, metric_names)?;
        let losses = microbatches.iter().filter_map(|microbatch| microbatch.loss);
        Ok(Step {
            number,
            shapes: Arc::new(shapes),
            tags: fingerprints.iter().map(Fingerprint::tag).collect(),
            roles: layout.roles.iter().map(|members| summarise(&layout, members, &fingerprints)).collect(),
            settings,
            metrics,
            loss: losses.reduce(|total, loss| Number(total.0 + loss.0)),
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
