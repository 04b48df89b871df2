//! Follows a comparison for the HTML page. It has no say in the verdict.

use std::collections::{HashMap, HashSet};

use super::differences::Difference;
use crate::log::{Role, Slot, Step};
use crate::trace::{Chart, Content, Label, Layer, Subject, TensorState, Trace, relative_difference};
use crate::verdict::Side;

/// Stands for a difference in the bits that no norm shows.
const BITS_ONLY: f64 = 1e-12;

pub struct Tracer {
    losses: Chart,
    distances: Chart,
    heat: Chart,
    layers: Vec<Layer>,
}

impl Tracer {
    pub fn new() -> Self {
        Self {
            losses: Chart::new(Subject::Loss),
            distances: Chart::new(Subject::Distance),
            heat: Chart::new(Subject::ChangeOfGradientNorms),
            layers: Vec::new(),
        }
    }

    /// `is_onset` says that the verdict names this step.
    pub fn step(&mut self, reference: &Step, run: &Step, differences: &[Difference], is_onset: bool) {
        let step = run.number;
        for (side, loss) in [(Side::Reference, reference.loss), (Side::Run, run.loss)] {
            if let Some(loss) = loss {
                self.losses.push(Label::Side(side), step, loss.0);
            }
        }
        for role in [Role::Gradient, Role::Parameter].iter().filter(|role| run.find_role(role).is_some()) {
            let distances = differences.iter().filter_map(|difference| match difference {
                Difference::Bits(changed) if changed.slot.role == *role => changed.role.as_ref(),
                _ => None,
            });
            let distance = distances
                .map(|role| if role.finiteness_differs() { f64::INFINITY } else { role.distance.relative() })
                .fold(0.0, f64::max);
            self.distances.push(Label::Role(role.clone()), step, distance);
        }
        let changed: HashSet<_> =
            differences.iter().filter_map(Difference::slot).map(|slot| slot.group.as_str()).collect();
        let norms: HashMap<_, _> = run.group_metrics("grad_l2").collect();
        for (group, norm) in reference.group_metrics("grad_l2") {
            let change =
                || norms.get(group).map_or(1.0, |&new| relative_difference(norm, new)).max(BITS_ONLY);
            self.heat.push(
                Label::Name(group.into()),
                step,
                if changed.contains(group) { change() } else { 0.0 },
            );
        }
        if is_onset || (self.layers.is_empty() && !differences.is_empty()) {
            self.layers = layers(reference, differences);
        }
    }

    /// Notes the distance that the gradients were allowed in this step.
    pub fn band(&mut self, step: u64, limit: Option<f64>) {
        if let Some(limit) = limit {
            self.distances.noise.push(step, limit);
        }
    }

    pub fn finish(self) -> Trace {
        Trace { charts: vec![self.losses, self.distances], heat: Some(self.heat), layers: self.layers }
    }
}

fn layers(reference: &Step, differences: &[Difference]) -> Vec<Layer> {
    let by_slot: HashMap<_, _> = differences
        .iter()
        .filter_map(|difference| Some((difference.slot()?.identity(), difference)))
        .collect();
    let row = |slot: &Slot| {
        let difference = by_slot.get(&slot.identity());
        let state = match difference {
            None => TensorState::Same,
            Some(Difference::Form { forms, .. }) => TensorState::OtherForm(forms.clone()),
            Some(Difference::Bits(changed)) if changed.own.is_some_and(|own| own.finiteness_differs()) => {
                TensorState::DiffersInFiniteness
            }
            Some(Difference::Bits(changed)) => {
                TensorState::Differs(changed.own.map(|own| own.distance.relative()))
            }
            Some(_) => TensorState::Missing,
        };
        Layer {
            phase: Some(slot.phase),
            microbatch: slot.microbatch,
            name: slot.name.clone(),
            content: Content::Tensor { group: slot.group.clone(), state },
            stands_out: difference.is_some(),
        }
    };
    reference.layout.slots.iter().map(row).collect()
}
