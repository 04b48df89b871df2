//! Holds the ranks' copies of each parameter to each other.

use std::collections::{HashMap, HashSet};

use crate::compare::replicas::{self, Holder, group, of_replicas};
use crate::log::{Header, Role, Step, SumKind, element_count};
use crate::verdict::{Cause, CauseKind, Detail, Finding, Location, ReplicaDrift};

/// A replica is a tensor, or a shard in one place, that starts equal on the ranks of a stage.
#[derive(Default)]
pub struct Replicas {
    /// For each rank, by name: a number that only its replicas share.
    classes: HashMap<u32, HashMap<String, usize>>,
    count: usize,
    /// The classes of constants in a model that is cut by hand. Step 1 shows whether they are replicas.
    doubtful: HashSet<usize>,
    /// The tensors that started unlike. They should not have, if step 1 gives them the same gradient.
    unlike: Vec<(String, Finding)>,
    /// In how many steps any replicas were compared.
    pub steps_compared: u64,
}

impl Replicas {
    /// Takes one step of each of these ranks.
    pub fn push(&mut self, headers: &[&Header], steps: &[Step]) -> Option<Finding> {
        let number = steps.first()?.number;
        if number == 0 {
            *self = Self::default();
        }
        self.meet_new_tensors(headers, steps);
        if number == 0 {
            return None;
        }
        let mut fault = std::mem::take(&mut self.unlike)
            .into_iter()
            .find(|(name, _)| has_one_gradient(steps, name) == Some(true))
            .map(|(_, finding)| finding);
        let doubtful = std::mem::take(&mut self.doubtful);
        let mut classes = group(parameters(steps), |(rank, slot)| {
            self.classes.get(&headers[rank].rank)?.get(&steps[rank].layout.slots[slot].name).copied()
        });
        classes.retain(|(_, holders)| holders.len() > 1);
        self.steps_compared += u64::from(!classes.is_empty() || fault.is_some());
        for (class, holders) in classes.iter().filter(|(_, holders)| !agree(steps, holders)) {
            if doubtful.contains(class) {
                self.add_classes(headers, steps, &replicas::by_bits(steps, holders));
            } else if fault.is_none() {
                fault = Some(finding(headers, steps, holders));
            }
        }
        fault
    }

    fn meet_new_tensors(&mut self, headers: &[&Header], steps: &[Step]) {
        let name = |(rank, slot): Holder| &steps[rank].layout.slots[slot].name;
        let is_new = |&holder: &Holder| {
            self.classes.get(&headers[holder.0].rank).is_none_or(|known| !known.contains_key(name(holder)))
        };
        let places = replicas::by_start(headers, steps, parameters(steps).filter(is_new), |(rank, slot)| {
            // Where a log places no part, only its header tells that it has shards.
            let parts = &steps[rank].layout.parts;
            (
                headers[rank].shard.as_ref().filter(|_| parts.is_empty()),
                parts.get(&slot).and_then(|part| part.at),
            )
        });
        let is_cut_by_hand = places.iter().any(|classes| classes.len() > 1);
        for classes in &places {
            let (rank, slot) = classes[0][0];
            let is_constant =
                steps[rank].own_fingerprint(slot).is_some_and(|own| own.values.min == own.values.max);
            if classes.len() > 1 {
                let mut holders = classes.concat();
                holders.sort_unstable();
                self.unlike.push((name((rank, slot)).clone(), finding(headers, steps, &holders)));
            } else if is_cut_by_hand && is_constant {
                self.doubtful.insert(self.count);
            }
            self.add_classes(headers, steps, classes);
        }
    }

    fn add_classes(&mut self, headers: &[&Header], steps: &[Step], classes: &[Vec<Holder>]) {
        for alike in classes {
            for &(rank, slot) in alike {
                let name = steps[rank].layout.slots[slot].name.clone();
                self.classes.entry(headers[rank].rank).or_default().insert(name, self.count);
            }
            self.count += 1;
        }
    }
}

/// Leaves out what is empty, and the shards whose place is not known.
fn parameters(steps: &[Step]) -> impl Iterator<Item = Holder> {
    steps.iter().enumerate().flat_map(|(rank, Step { layout, shapes, tags, .. })| {
        let trained = layout.slots.iter().filter(|slot| slot.role == Role::Parameter);
        let trained: HashSet<_> = trained.map(|slot| &slot.name).collect();
        let is_held = move |&index: &usize| {
            let slot = &layout.slots[index];
            // While FSDP has gathered a weight, the whole copy looks frozen. It is no replica of its own shard.
            (slot.role == Role::Parameter || (slot.role == Role::Frozen && !trained.contains(&slot.name)))
                && element_count(&shapes[index]) > 0
                && layout.parts.get(&index).is_none_or(|part| part.at.is_some() && !part.is_term)
        };
        (0..tags.len()).filter(is_held).map(move |index| (rank, index))
    })
}

fn agree(steps: &[Step], holders: &[Holder]) -> bool {
    let tag = |&(rank, slot): &Holder| steps[rank].tags[slot];
    holders.iter().all(|holder| tag(holder) == tag(&holders[0]))
}

/// Whether the optimizers have received the same gradient for this parameter. `None` unless two have one beyond zeros.
fn has_one_gradient(steps: &[Step], name: &str) -> Option<bool> {
    let holder = |(rank, step): (usize, &Step)| {
        let role = step.find_role(&Role::ReceivedGradient)?;
        let is_own = |slot: &usize| step.sums.is_some() || step.layout.slots[*slot].owner() == name;
        let slot = step.layout.roles[role].iter().copied().find(is_own)?;
        (step.norm(slot) != Some(0.0) && !step.layout.parts.contains_key(&slot)).then_some((rank, slot))
    };
    let holders: Vec<_> = steps.iter().enumerate().filter_map(holder).collect();
    (holders.len() > 1).then(|| agree(steps, &holders))
}

fn finding(headers: &[&Header], steps: &[Step], holders: &[Holder]) -> Finding {
    let mut finding = of_replicas(steps, holders, None);
    if steps[0].sums.is_some() {
        let Finding { location: Location { step, rank, phase, .. }, .. } = finding;
        finding.location = Location::new(step, rank, phase, Detail::Sum(SumKind::Parameters, [0.0; 2]));
    }
    let is_corruption = finding.cause.kind() == CauseKind::Corruption;
    finding.location.rank = headers[finding.location.rank as usize].rank;
    if let Cause::Replicas { rank, base, drift } = &mut finding.cause {
        (*rank, *base) = (finding.location.rank, headers[*base as usize].rank);
        let name = &steps[holders[0].0].layout.slots[holders[0].1].name;
        if finding.location.step > 0 && !is_corruption && has_one_gradient(steps, name) == Some(false) {
            *drift = ReplicaDrift::NotReduced;
        }
    }
    finding
}
