//! Holds the ranks' copies of each parameter to each other.

use std::collections::{HashMap, HashSet};

use crate::compare::of_replicas;
use crate::log::{Header, Placement, Role, Step, SumKind, element_count};
use crate::verdict::{Cause, CauseKind, Detail, Finding, Location, ReplicaDrift};

/// The index of a rank among those given, and a slot of its step.
type Holder = (usize, usize);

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
                self.sort_by_bits(headers, steps, holders);
            } else if fault.is_none() {
                fault = Some(finding(headers, steps, holders));
            }
        }
        fault
    }

    fn meet_new_tensors(&mut self, headers: &[&Header], steps: &[Step]) {
        let places = group(parameters(steps), |(rank, slot)| {
            let (header, layout) = (headers[rank], &steps[rank].layout);
            let name = &layout.slots[slot].name;
            let is_new = self.classes.get(&header.rank).is_none_or(|known| !known.contains_key(name));
            // A log of format 1 knows no parts, and only its header tells that it has shards.
            let shard = header.shard.as_ref().filter(|_| layout.parts.is_empty());
            let at: Option<Placement> = layout.parts.get(&slot).and_then(|part| part.at);
            is_new.then_some((name, &header.stage, shard, at))
        });
        let is_cut_by_hand = places.iter().any(|(_, holders)| !agree(steps, holders));
        for ((name, ..), holders) in &places {
            let first_class = self.count;
            self.sort_by_bits(headers, steps, holders);
            let (rank, slot) = holders[0];
            if !agree(steps, holders) {
                self.unlike.push(((*name).clone(), finding(headers, steps, holders)));
            } else if is_cut_by_hand
                && steps[rank].own_fingerprint(slot).is_some_and(|own| own.values.min == own.values.max)
            {
                self.doubtful.insert(first_class);
            }
        }
    }

    fn sort_by_bits(&mut self, headers: &[&Header], steps: &[Step], holders: &[Holder]) {
        for (_, alike) in group(holders.iter().copied(), |(rank, slot)| Some(steps[rank].tags[slot])) {
            for (rank, slot) in alike {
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

/// The groups come in the order of their first members.
fn group<Key: Clone + Eq + std::hash::Hash>(
    holders: impl Iterator<Item = Holder>,
    key: impl Fn(Holder) -> Option<Key>,
) -> Vec<(Key, Vec<Holder>)> {
    let (mut places, mut groups) = (HashMap::new(), Vec::<(Key, Vec<Holder>)>::new());
    for (key, holder) in holders.filter_map(|holder| Some((key(holder)?, holder))) {
        let place = *places.entry(key.clone()).or_insert(groups.len());
        match groups.get_mut(place) {
            Some((_, members)) => members.push(holder),
            None => groups.push((key, vec![holder])),
        }
    }
    groups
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
