//! A step that has ended, and how it becomes a record once its fingerprints have arrived.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use anyhow::{Context, Result};

use super::metrics::Metrics;
use crate::fingerprint::{Fingerprint, Observation, Round};
use crate::log::tokens::{SamplerCheck, Tokens};
use crate::log::{
    self, Guarded, Layout, Microbatch, Number, Part, Phase, Role, RoleSummary, Shape, Slot, Step,
};

/// As many as a log holds at once.
const RECENT_LAYOUTS: usize = 8;

/// What a step holds beside its tensors. Some of it comes from a GPU, and so is filled in late.
#[derive(Default)]
pub struct Facts {
    /// The hyperparameters, which must match exactly.
    pub settings: Vec<(String, String)>,
    pub microbatches: Vec<Microbatch>,
    /// What the training loop has measured itself.
    pub metrics: Vec<(String, f64)>,
    /// What the gradients behind the metrics still carry of a loss scale.
    pub gradient_scale: Option<f64>,
    pub guarded: Option<Box<Guarded>>,
    pub tokens: Option<Box<Tokens>>,
    pub sampler: Option<Box<SamplerCheck>>,
    pub context: log::Context,
}

pub struct EndedStep {
    pub(super) number: u64,
    pub(super) round: Round,
    pub(super) slots: Arc<Vec<Slot>>,
    pub(super) observations: Vec<Observation>,
    /// The slots that the metrics describe.
    pub(super) measured: Vec<usize>,
    pub facts: Facts,
}

impl EndedStep {
    /// What to ask the reader about, to learn whether the step's fingerprints have arrived.
    pub fn round(&self) -> Round {
        self.round
    }
}

/// Must see the steps in order. Consecutive ones share their layout and their shapes where they can.
pub(super) struct Completion {
    metrics: Metrics,
    recent_layouts: VecDeque<(Arc<Vec<Slot>>, Arc<Layout>)>,
    shapes: Arc<Vec<Shape>>,
}

impl Completion {
    pub fn new(has_history: bool) -> Self {
        Self { metrics: Metrics::new(has_history), recent_layouts: VecDeque::new(), shapes: Arc::default() }
    }

    pub fn complete(&mut self, step: EndedStep) -> Result<Step> {
        let EndedStep { number, slots, observations, measured, facts, .. } = step;
        let losses = facts.microbatches.iter().filter_map(|microbatch| microbatch.loss);
        let loss = losses.reduce(|total, loss| Number(total.0 + loss.0));
        let mut metrics = Vec::new();
        if number > 0 {
            self.metrics.gradient_scale = facts.gradient_scale.unwrap_or(1.0);
            for index in measured {
                self.metrics.add(&slots[index], &observations[index])?;
            }
            metrics = self.metrics.finish_step(loss.map(|loss| loss.0), facts.metrics);
        }
        let mut fingerprints = Vec::with_capacity(observations.len());
        for seen in &observations {
            fingerprints.push(seen.outcome()?.fingerprint);
        }
        if self.shapes.iter().map(Vec::as_slice).ne(observations.iter().map(Observation::shape)) {
            self.shapes = Arc::new(observations.iter().map(|seen| seen.shape().to_vec()).collect());
        }
        let parts =
            observations.iter().enumerate().filter_map(|(slot, seen)| Some((slot, seen.part()?.clone())));
        let (setting_names, settings) = facts.settings.into_iter().unzip();
        let (metric_names, metrics) = metrics.into_iter().unzip();
        let layout = self.share_layout(slots, parts.collect(), setting_names, metric_names)?;
        let step = Step {
            context: facts.context,
            added: Vec::new(),
            norms: Vec::new(),
            calibration: None,
            number,
            shapes: self.shapes.clone(),
            tags: fingerprints.iter().map(Fingerprint::tag).collect(),
            roles: RoleSummary::of_each(&layout, &fingerprints),
            settings,
            metrics,
            loss,
            microbatches: facts.microbatches,
            detail: Some(fingerprints),
            milliseconds: None,
            guarded: facts.guarded,
            tokens: facts.tokens,
            sampler: facts.sampler,
            sums: None,
            layout,
        };
        if number == 0 { with_state_set_apart(step) } else { Ok(step) }
    }

    fn share_layout(
        &mut self,
        slots: Arc<Vec<Slot>>,
        parts: BTreeMap<usize, Part>,
        settings: Vec<String>,
        metrics: Vec<String>,
    ) -> Result<Arc<Layout>> {
        for (known_slots, known) in &mut self.recent_layouts {
            let has_slots = Arc::ptr_eq(known_slots, &slots) || *known_slots == slots;
            if has_slots && known.settings == settings && known.metrics == metrics && known.parts == parts {
                *known_slots = slots;
                return Ok(known.clone());
            }
        }
        let layout = Arc::new(Layout::new(slots.to_vec(), settings, metrics)?.with_parts(parts)?);
        self.recent_layouts.push_front((slots, layout.clone()));
        self.recent_layouts.truncate(RECENT_LAYOUTS);
        Ok(layout)
    }
}

/// Some optimizers make their state before their first step, which is no difference. So it only explains one.
fn with_state_set_apart(initial: Step) -> Result<Step> {
    let Step { layout, shapes, detail, .. } = &initial;
    let is_kept = |slot: &usize| !matches!(layout.slots[*slot].role, Role::State { .. });
    let kept: Vec<_> = (0..layout.slots.len()).filter(is_kept).collect();
    let Some(detail) = detail.as_ref().filter(|_| kept.len() < layout.slots.len()) else {
        return Ok(initial);
    };
    let slots = kept.iter().map(|&slot| layout.slots[slot].clone()).collect();
    let parts = (0..).zip(&kept).filter_map(|(new, old)| Some((new, layout.parts.get(old)?.clone())));
    let mut step = Step::of_tensors(
        0,
        Layout::new(slots, Vec::new(), Vec::new())?.with_parts(parts.collect())?,
        kept.iter().map(|&slot| shapes[slot].clone()).collect(),
        kept.iter().map(|&slot| detail[slot]).collect(),
    );
    step.context.restored = Some(Arc::new(initial));
    Ok(step)
}

/// The first `step` of a resume, with what the process before it added after its last, as an unbroken run has it.
///
/// It fails if both have a value of one name.
pub fn with_added_values(closing: &Step, step: &Step) -> Result<Step> {
    let mut slots = closing.layout.slots.clone();
    if step.layout.microbatch_count() > 0 {
        for slot in &mut slots {
            (slot.phase, slot.microbatch) = (Phase::Forward, Some(0));
        }
    }
    slots.extend(step.layout.slots.iter().cloned());
    let layout = Layout::new(slots, step.layout.settings.clone(), step.layout.metrics.clone())?;
    let shifted = step.layout.parts.iter().map(|(slot, part)| (slot + closing.tags.len(), part.clone()));
    let layout = layout.with_parts(shifted.collect())?;
    let parts = [closing, step].into_iter();
    let fingerprints =
        parts.flat_map(|part| (0..part.tags.len()).map(|slot| part.own_fingerprint(slot).copied()));
    let fingerprints: Vec<_> = fingerprints.collect::<Option<_>>().context("a fingerprint is missing")?;
    Ok(Step {
        shapes: Arc::new([&closing.shapes[..], &step.shapes[..]].concat()),
        tags: [&closing.tags[..], &step.tags[..]].concat(),
        roles: RoleSummary::of_each(&layout, &fingerprints),
        detail: Some(fingerprints),
        norms: Vec::new(),
        calibration: None,
        layout: Arc::new(layout),
        ..step.clone()
    })
}
