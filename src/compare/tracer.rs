//! Follows a comparison for the HTML page. It has no say in the verdict.

use std::collections::{HashMap, HashSet};

use super::evidence::{Item, Known, PairedStep};
use crate::log::Role;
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

    /// `is_named` says that the verdict names this step. `limit` is the distance that its gradients were allowed.
    pub fn step(&mut self, paired: &PairedStep, is_named: bool, limit: Option<f64>) {
        let ([reference, run], step) = (paired.steps(), paired.number);
        let differences: Vec<_> = paired.differences().collect();
        for (side, loss) in [(Side::Reference, reference.loss), (Side::Run, run.loss)] {
            if let Some(loss) = loss {
                self.losses.push(Label::Side(side), step, loss.0);
            }
        }
        for role in [Role::Gradient, Role::Parameter].iter().filter(|role| run.find_role(role).is_some()) {
            let distances = paired
                .pairs()
                .filter(|pair| pair.slot().role == *role)
                .filter_map(|pair| pair.role.measure.as_ref());
            let distance = distances
                .map(|role| if role.finiteness_differs() { f64::INFINITY } else { role.distance.relative() })
                .fold(0.0, f64::max);
            self.distances.push(Label::Role(role.clone()), step, distance);
        }
        let changed: HashSet<_> =
            differences.iter().filter_map(|item| item.slot()).map(|slot| slot.group.as_str()).collect();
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
        if is_named || (self.layers.is_empty() && !differences.is_empty()) {
            self.layers = paired.items.iter().filter_map(layer).collect();
        }
        if let Some(limit) = limit.filter(|_| !differences.is_empty()) {
            self.distances.noise.push(step, limit);
        }
    }

    pub fn finish(self) -> Trace {
        Trace { charts: vec![self.losses, self.distances], heat: Some(self.heat), layers: self.layers }
    }
}

fn layer(item: &Item) -> Option<Layer> {
    let state = match item {
        _ if !item.differs() => TensorState::Same,
        Item::Form(sides) => {
            TensorState::OtherForm(sides.each_ref().map(|side| (side.slot.dtype, side.shape.to_vec())))
        }
        Item::Pair(pair) => match &pair.known {
            Known::Distance(own) if own.finiteness_differs() => TensorState::DiffersInFiniteness,
            Known::Distance(own) => TensorState::Differs(Some(own.distance.relative())),
            _ => TensorState::Differs(None),
        },
        _ => TensorState::Missing,
    };
    item.slot().map(|slot| Layer {
        phase: Some(slot.phase),
        microbatch: slot.microbatch,
        name: slot.name.clone(),
        content: Content::Tensor { group: slot.group.clone(), state },
        stands_out: item.differs(),
    })
}
