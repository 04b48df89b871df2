//! Adds up the outputs of modules, where two widened runs deal out their samples otherwise.

use std::collections::{HashMap, HashSet};

use crate::log::{Role, Slot, Step};
use crate::verdict::{Detail, Location};

/// Norms in float64 are a thousand times more exact than this.
const RESOLUTION: f64 = 1e-12;

/// One output over all ranks and microbatches.
struct Total<'a> {
    slot: &'a Slot,
    count: u64,
    norm: f64,
}

/// Says where a fault began in a step whose passes cannot be paired. It only explains, since norms can mislead.
///
/// However the samples are dealt out, the squares of an output add up to the same.
pub fn first_of_other_norm(steps: [&[Step]; 2]) -> Option<Location> {
    let [old, new] = steps.map(totals);
    let in_run: HashMap<_, _> = new.iter().map(|total| (&total.slot.name, total)).collect();
    let change = |own: &Total| {
        let other = in_run.get(&own.slot.name).filter(|other| other.count == own.count)?;
        Some((other.norm - own.norm).abs() / own.norm)
    };
    let changes: Vec<_> = old.iter().filter_map(|own| Some((own.slot, change(own)?))).collect();
    // What differs only in padded rows has no effect, and a fault reaches the model's last output.
    changes.last().filter(|(_, change)| *change > RESOLUTION)?;
    let &(slot, change) = changes.iter().find(|(_, change)| *change > RESOLUTION)?;
    let location = Location::of_slot(steps[0][0].number, 0, slot, Detail::TotalNorm);
    Some(Location { microbatch: None, relative_l2: Some(change), ..location })
}

/// In the order of execution. Ranks that share a model's tensors see the same batch, which counts once.
fn totals(ranks: &[Step]) -> Vec<Total<'_>> {
    let (mut totals, mut places, mut batches) = (Vec::new(), HashMap::new(), HashSet::new());
    for step in ranks {
        let batch: Vec<_> = step.microbatches.iter().flat_map(|microbatch| &microbatch.inputs).collect();
        if !batch.is_empty() && !batches.insert(batch) {
            continue;
        }
        for (index, slot) in
            step.layout.slots.iter().enumerate().filter(|(_, slot)| slot.role == Role::Activation)
        {
            let place = *places.entry(&slot.name).or_insert(totals.len());
            if place == totals.len() {
                totals.push(Total { slot, count: 0, norm: 0.0 });
            }
            let total = &mut totals[place];
            total.count = total.count.saturating_add(step.value_count(index));
            total.norm =
                libm::hypot(total.norm, step.own_fingerprint(index).map_or(f64::NAN, |own| own.norm()));
        }
    }
    totals
}
