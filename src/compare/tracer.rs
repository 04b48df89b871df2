//! Follows a comparison for the HTML page. It has no say in the verdict.

use std::collections::{HashMap, HashSet};

use super::evidence::{Item, Known, Pair, PairedStep, module_of};
use crate::log::{Role, Slot, Step};
use crate::trace::{Chart, Content, Label, Layer, Subject, TensorState, Trace, relative_difference};
use crate::verdict::Side;

/// Stands for a difference in the bits that no norm shows.
const BITS_ONLY: f64 = 1e-12;
const UNGROUPED: &str = "other";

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
        let changed: HashSet<_> = differences.iter().filter_map(|item| item.slot()).map(row_of).collect();
        let norms: HashMap<_, _> = gradient_norms(run).into_iter().collect();
        for (row, norm) in gradient_norms(reference) {
            let change = norms.get(&row).map_or(1.0, |&new| relative_difference(norm, new)).max(BITS_ONLY);
            let shown = if changed.contains(&row) { change } else { 0.0 };
            self.heat.push(Label::Name(row), step, shown);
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

/// A tensor's row in the heat map: its group, or if it has none its module's path, with `*` for a layer's number.
fn row_of(slot: &Slot) -> String {
    if slot.group != UNGROUPED {
        return slot.group.clone();
    }
    let is_output = matches!(slot.role, Role::Activation | Role::ActivationGradient);
    let module =
        Some(module_of(slot.owner())).filter(|own| !own.is_empty() && !is_output).unwrap_or(slot.owner());
    let parts: Vec<_> = module.split('.').collect();
    let is_layer = |index: usize| index + 1 < parts.len() && parts[index].parse::<u32>().is_ok();
    (0..parts.len())
        .map(|index| if is_layer(index) { "*" } else { parts[index] })
        .collect::<Vec<_>>()
        .join(".")
}

fn gradient_norms(step: &Step) -> Vec<(String, f64)> {
    let groups = step.group_metrics("grad_l2").filter(|(group, _)| *group != UNGROUPED);
    let mut norms: Vec<_> = groups.map(|(group, norm)| (group.to_owned(), norm)).collect();
    let gradients =
        step.find_role(&Role::ReceivedGradient).into_iter().flat_map(|role| &step.layout.roles[role]);
    for &index in gradients.filter(|&&index| step.layout.slots[index].group == UNGROUPED) {
        let (row, norm) = (row_of(&step.layout.slots[index]), step.norm(index).map_or(0.0, f64::from));
        match norms.iter_mut().find(|(known, _)| *known == row) {
            Some((_, total)) => *total = total.hypot(norm),
            None => norms.push((row, norm)),
        }
    }
    norms
}

fn layer(item: &Item) -> Option<Layer> {
    let state = match item {
        Item::Pair(Pair { known: Known::SameNorm, .. }) => TensorState::SameNorm,
        Item::Lone(side, _) => TensorState::OnlyIn(*side),
        _ if !item.differs() => TensorState::Same,
        Item::Form(sides) => {
            TensorState::OtherForm(sides.each_ref().map(|side| (side.slot.dtype, side.shape.to_vec())))
        }
        Item::Pair(pair) => match &pair.known {
            Known::Distance(own) if own.finiteness_differs() => TensorState::DiffersInFiniteness,
            Known::Distance(own) => TensorState::Differs(Some(own.distance.relative())),
            Known::Norms([old, new]) => TensorState::DiffersInNorm(relative_difference(*old, *new)),
            _ => TensorState::Differs(None),
        },
        _ => return None,
    };
    item.slot().map(|slot| Layer {
        phase: Some(slot.phase),
        microbatch: slot.microbatch,
        name: slot.name.clone(),
        content: Content::Tensor { group: slot.group.clone(), state },
        stands_out: item.differs(),
    })
}
