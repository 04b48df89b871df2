//! Follows a comparison for the HTML page. It has no say in the verdict.

use std::collections::{HashMap, HashSet};

use super::differences::Difference;
use crate::log::{Number, Role, Slot, Step};
use crate::trace::{Chart, Layer, Layers, Trace, relative_difference};

/// Stands for a difference in the bits that no norm shows.
const BITS_ONLY: f64 = 1e-12;

pub struct Tracer {
    losses: Chart,
    distances: Chart,
    heat: Chart,
    layers: Layers,
}

impl Tracer {
    pub fn new() -> Self {
        Self {
            losses: Chart::new("Loss", false),
            distances: Chart::new("Distance between the runs (relative L2)", true),
            heat: Chart::new("Where they differ: the change of each group's gradient norm", true),
            layers: Layers::default(),
        }
    }

    /// `is_onset` says that the verdict names this step.
    pub fn step(&mut self, reference: &Step, run: &Step, differences: &[Difference], is_onset: bool) {
        let step = run.number;
        for (side, loss) in [("reference", reference.loss), ("run", run.loss)] {
            loss.into_iter().for_each(|loss| self.losses.push(side, step, loss.0));
        }
        for role in [Role::Gradient, Role::Parameter].iter().filter(|role| run.find_role(role).is_some()) {
            let distances = differences.iter().filter_map(|difference| match difference {
                Difference::Bits(changed) if changed.slot.role == *role => changed.role.as_ref(),
                _ => None,
            });
            let distance = distances
                .map(|role| if role.finiteness_differs() { f64::INFINITY } else { role.distance.relative() })
                .fold(0.0, f64::max);
            self.distances.push(&role.plural(), step, distance);
        }
        let changed: HashSet<_> =
            differences.iter().filter_map(slot).map(|slot| slot.group.as_str()).collect();
        let norms: HashMap<_, _> = run.group_metrics("grad_l2").collect();
        for (group, norm) in reference.group_metrics("grad_l2") {
            let change =
                || norms.get(group).map_or(1.0, |&new| relative_difference(norm, new)).max(BITS_ONLY);
            self.heat.push(group, step, if changed.contains(group) { change() } else { 0.0 });
        }
        if is_onset || (self.layers.rows.is_empty() && !differences.is_empty()) {
            self.layers = layers(reference, differences);
        }
    }

    pub fn finish(self) -> Trace {
        Trace { charts: vec![self.losses, self.distances], heat: self.heat, layers: self.layers }
    }
}

fn slot<'a>(difference: &Difference<'a>) -> Option<&'a Slot> {
    match difference {
        Difference::Missing(slot) | Difference::Extra(slot) | Difference::Form { slot, .. } => Some(slot),
        Difference::Bits(changed) => Some(changed.slot),
        Difference::Setting { .. } => None,
    }
}

fn layers(reference: &Step, differences: &[Difference]) -> Layers {
    let by_slot: HashMap<_, _> = differences
        .iter()
        .filter_map(|difference| Some((slot(difference)?.identity(), difference)))
        .collect();
    let row = |slot: &Slot| {
        let difference = by_slot.get(&slot.identity());
        let state = match difference {
            None => "same".into(),
            Some(Difference::Form { old, new, .. }) => format!("{old} became {new}"),
            Some(Difference::Bits(changed)) => {
                changed.own.map_or("differs".into(), |own| match own.finiteness_differs() {
                    true => "differs in NaN or infinity".into(),
                    false => format!("differs by {:.2}", Number(own.distance.relative())),
                })
            }
            Some(_) => "only in the reference".into(),
        };
        Layer {
            phase: Some(slot.phase),
            microbatch: slot.microbatch,
            name: slot.name.clone(),
            cells: vec![slot.group.clone(), state],
            stands_out: difference.is_some(),
        }
    };
    Layers {
        columns: vec!["Group", "Against the reference"],
        rows: reference.layout.slots.iter().map(row).collect(),
    }
}
