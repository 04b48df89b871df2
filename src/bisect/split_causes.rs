//! Says why one step's gradient depends on how its batch is split.

use std::collections::HashMap;

use super::Weight;
use super::rows::Distances;
use super::weights::{Fit, fit, gradients};
use crate::compare::rounding_limit;
use crate::fingerprint::{Distance, Values};
use crate::log::{Phase, Role, Slot, Step};
use crate::verdict::{Cause, CauseKind, Detail, Location, Scope, Size, ValueChange};

/// A fit explains a difference if it leaves no more than this share of it.
const UNEXPLAINED_SHARE: f64 = 0.25;

pub struct Explanation {
    pub cause: Cause,
    pub layer: Option<String>,
    pub weights: Option<Vec<Weight>>,
    /// The gradient that differs most, if the comparison itself found no fault.
    pub location: Option<Location>,
}

/// The same step under two splits, each with every tensor's fingerprint.
pub struct SplitStep<'a> {
    reference: &'a Step,
    run: &'a Step,
    /// What rounding can explain at this step.
    limit: f64,
    fit: Option<Fit>,
    /// They stand in for the totals where the microbatches are padded to other lengths.
    pub rows: Distances,
}

/// What does not depend on how a tensor is cut up.
#[derive(Default)]
struct Totals {
    values: Values,
    count: u64,
}

impl<'a> SplitStep<'a> {
    pub fn new(reference: &'a Step, run: &'a Step, drift: f64) -> Option<Self> {
        let is_split = reference.is_split_unlike(run);
        let epsilon = reference
            .layout
            .slots
            .iter()
            .filter(|slot| slot.role == Role::Activation)
            .filter_map(|slot| slot.dtype.epsilon());
        let limit = rounding_limit(epsilon.reduce(f64::max).unwrap_or(f32::EPSILON.into()), drift);
        (is_split && reference.detail.is_some() && run.detail.is_some()).then(|| Self {
            reference,
            run,
            limit,
            fit: fit(reference, run),
            rows: Distances::new(),
        })
    }

    /// How far apart the accumulated gradients are.
    pub fn distance(&self) -> Option<f64> {
        self.fit.as_ref().map(|fit| fit.distance)
    }

    /// For a step that passed as rounding. After the first, drift may scale all microbatches alike.
    pub fn subtle_fault(&self, rank: u32, is_first: bool) -> Option<Explanation> {
        let factors = || self.fit.iter().flat_map(|fit| fit.factors.iter().flatten().copied());
        let is_uneven = factors().fold(0.0, f64::max) - factors().fold(f64::INFINITY, f64::min) > 0.05;
        let weighting = self.weighting().filter(|_| is_first || is_uneven);
        let found =
            weighting.or_else(|| self.router().filter(|_| is_first && self.auxiliary_loss_differs()))?;
        let is_router = found.cause.kind() == CauseKind::BatchStatistics;
        let candidates = self.gradient_distances().filter(|(slot, _)| !is_router || slot.group == "router");
        let (slot, distance) = candidates.max_by(|(_, a), (_, b)| a.absolute.total_cmp(&b.absolute))?;
        let change =
            ValueChange { role: Role::Gradient, is_float: true, size: Size::Relative(distance.relative()) };
        let location = Location {
            group: Some(slot.group.clone()),
            tensor: Some(slot.name.clone()),
            relative_l2: Some(distance.relative()),
            measured_over: Some(Scope::Tensor),
            ..Location::new(self.reference.number, rank, Phase::Backward, Detail::Values(change))
        };
        Some(Explanation { location: Some(location), ..found })
    }

    /// For a step that diverged.
    pub fn explain(&self) -> Explanation {
        let found = self
            .weighting()
            .or_else(|| self.forward_cause())
            .or_else(|| self.running_statistics())
            .or_else(|| self.router());
        found.unwrap_or_else(|| {
            let outputs = self.forward_pass().filter(|(slot, _)| slot.role == Role::Activation);
            let (compared, others): (Vec<_>, Vec<_>) = outputs.partition(|(_, differs)| differs.is_some());
            let not_compared = others.into_iter().map(|(slot, _)| slot.name.clone()).collect();
            explanation(Cause::UnexplainedSplit { agreeing: compared.len(), not_compared }, None)
        })
    }

    /// Whether the two splits give the model other amounts of input, as padding to a batch's longest row does.
    pub fn is_padded_unlike(&self) -> bool {
        let (whole, parts) = (totals(self.reference), totals(self.run));
        let mut inputs = whole.iter().filter(|((role, _), _)| **role == Role::Input);
        inputs.any(|(key, own)| parts.get(key).is_some_and(|other| other.count != own.count))
    }

    /// Each tensor of the forward pass, and whether it depends on the split, if that is known.
    fn forward_pass(&self) -> impl Iterator<Item = (&'a Slot, Option<bool>)> {
        let (whole, parts) = (totals(self.reference), totals(self.run));
        self.reference.layout.slots.iter().filter(|slot| slot.microbatch == Some(0)).map(move |slot| {
            let key = (&slot.role, slot.name.as_str());
            // A tensor without a batch dimension, or padded per microbatch, has another count.
            let both =
                whole.get(&key).zip(parts.get(&key)).filter(|(whole, parts)| whole.count == parts.count);
            let by_rows = self.rows.get(&slot.name).filter(|_| slot.role == Role::Activation);
            let by_totals = both.map(|(whole, parts)| differs(whole, parts, self.limit));
            (slot, by_rows.map(|distance| *distance > self.limit).or(by_totals))
        })
    }

    fn weighting(&self) -> Option<Explanation> {
        let Fit { factors, distance, residual } = self.fit.as_ref()?;
        // Even bfloat16 recovers a factor to within 1%.
        let is_off = |factor: &f64| (factor - 1.0).abs() > self.limit.min(0.03);
        let explains = *residual <= self.limit.max(1e-3) && *residual <= UNEXPLAINED_SHARE * distance;
        if !explains || *distance < self.limit.min(0.02) || !factors.iter().flatten().any(is_off) {
            return None;
        }
        let rows =
            self.run.microbatches.iter().zip(factors).enumerate().map(|(microbatch, (known, &factor))| {
                let had = known.weight.map(|weight| weight.0);
                let needed = had.map(|had| had * factor.unwrap_or(0.0));
                Weight {
                    microbatch,
                    tokens: known.tokens,
                    loss_tokens: known.loss_tokens,
                    had,
                    needed,
                    factor,
                }
            });
        let rows: Vec<_> = rows.collect();
        let total: u64 = rows.iter().filter_map(|row| row.loss_tokens).sum();
        let needs_its_share = |row: &Weight| {
            row.needed
                .zip(row.loss_tokens)
                .is_some_and(|(needed, own)| (needed - own as f64 / total as f64).abs() < 0.01)
        };
        let cause = Cause::LossWeighting {
            distance: *distance,
            residual: *residual,
            needs_token_shares: rows.iter().all(needs_its_share),
            base_is_split: self.reference.layout.microbatch_count() != 1,
        };
        Some(Explanation { weights: Some(rows), ..explanation(cause, None) })
    }

    /// Goes through the forward pass to the first tensor that depends on the split.
    fn forward_cause(&self) -> Option<Explanation> {
        let mut drawer = None;
        for (slot, differs) in self.forward_pass() {
            if (slot.phase, &slot.role) == (Phase::Rng, &Role::Custom) {
                drawer = Some(slot.name.clone());
            }
            // A draw that leaves its module's output as it is, as LayerDrop's mostly does, is not to blame.
            drawer.take_if(|drawer| *drawer == slot.name && differs == Some(false));
            if differs != Some(true) {
                continue;
            }
            let name = &slot.name;
            let by_statistics = self.running_statistics().filter(|found| found.layer.as_ref() == Some(name));
            return Some(match (&slot.role, drawer) {
                (Role::Input, _) => explanation(Cause::SplitChangesData { input: name.clone() }, None),
                (_, Some(layer)) if by_statistics.is_none() => {
                    explanation(Cause::SplitChangesRandomDraws { layer: layer.clone() }, Some(layer))
                }
                _ if self.is_padded_unlike() => {
                    let cause = Cause::LayerSeesPaddingOrSamples { layer: name.clone() };
                    by_statistics.unwrap_or_else(|| explanation(cause, Some(name.clone())))
                }
                _ => batch_statistics(name),
            });
        }
        None
    }

    /// Finds a layer whose running means differ. Those of a frozen layer do not, and it is not to blame.
    fn running_statistics(&self) -> Option<Explanation> {
        let means = |step: &'a Step| {
            let tagged = step.layout.slots.iter().zip(&step.tags);
            tagged.filter_map(|(slot, tag)| Some((slot.name.strip_suffix(".running_mean")?, tag)))
        };
        means(self.reference)
            .zip(means(self.run))
            .find(|(a, b)| a != b)
            .map(|((layer, _), _)| batch_statistics(layer))
    }

    fn router(&self) -> Option<Explanation> {
        let routers = self
            .gradient_distances()
            .filter(|(slot, distance)| slot.group == "router" && distance.relative() > self.limit);
        let (slot, _) = routers.last()?;
        let layer = slot.name.trim_end_matches(".grad").trim_end_matches(".weight");
        Some(explanation(Cause::RouterLoss { layer: layer.into() }, Some(layer.into())))
    }

    fn auxiliary_loss_differs(&self) -> bool {
        let mean = |step: &Step| {
            let slots = step.layout.slots.iter().zip(step.detail.iter().flatten()).zip(step.shapes.iter());
            let scalars = slots.filter(|((slot, _), shape)| {
                slot.phase <= Phase::Loss && slot.name.contains("aux") && shape.is_empty()
            });
            scalars.map(|((_, fingerprint), _)| fingerprint.values.sum).sum::<f64>()
                / f64::from(step.layout.microbatch_count())
        };
        (mean(self.run) - mean(self.reference)).abs() > self.limit * mean(self.reference).abs()
    }

    /// In the order of backward.
    fn gradient_distances(&self) -> impl Iterator<Item = (&'a Slot, Distance)> {
        let accumulated = |step: &'a Step| {
            let last = step.layout.microbatch_count().saturating_sub(1);
            gradients(step, last).map(|(slot, fingerprint)| (&step.layout.slots[slot], &fingerprint.values))
        };
        let run: HashMap<_, _> = accumulated(self.run).map(|(slot, values)| (&slot.name, values)).collect();
        accumulated(self.reference)
            .filter_map(move |(slot, values)| Some((slot, Distance::between(values, run.get(&slot.name)?))))
    }
}

fn explanation(cause: Cause, layer: Option<String>) -> Explanation {
    Explanation { cause, layer, weights: None, location: None }
}

fn batch_statistics(layer: &str) -> Explanation {
    explanation(Cause::LayerMixesSamples { layer: layer.into() }, Some(layer.into()))
}

/// Inputs and activations over all microbatches.
fn totals(step: &Step) -> HashMap<(&Role, &str), Totals> {
    let mut totals: HashMap<_, Totals> = HashMap::new();
    for (index, (slot, fingerprint)) in step.layout.slots.iter().zip(step.detail.iter().flatten()).enumerate()
    {
        if matches!(slot.role, Role::Input | Role::Activation) {
            let total = totals.entry((&slot.role, slot.name.as_str())).or_default();
            total.values.add(&fingerprint.values);
            total.count = total.count.saturating_add(step.value_count(index));
        }
    }
    totals
}

fn differs(whole: &Totals, parts: &Totals, limit: f64) -> bool {
    let (a, b) = (&whole.values, &parts.values);
    let exceeds = |left: f64, right: f64, scale: f64| (left - right).abs() > limit * scale;
    exceeds(a.min, b.min, a.max_abs())
        || exceeds(a.max, b.max, a.max_abs())
        || exceeds(a.norm(), b.norm(), a.norm())
        || exceeds(a.sum, b.sum, a.norm() * (whole.count as f64).sqrt())
}
