//! Knows which ranks hold replicas of one tensor, and says which of those has parted from the others.

use std::collections::HashMap;

use super::by_names;
use crate::log::{Header, Phase, Role, Step};
use crate::verdict::{Cause, Coverage, Detail, Finding, Location, ReplicaDrift, StepRange};

/// The index of a rank, and a slot of its step.
pub type Holder = (usize, usize);

/// The groups come in the order of their first members.
pub fn group<Key: Clone + Eq + std::hash::Hash>(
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

/// Groups tensors by their name, their stage and their `place`, and those by their bits. What starts equal is a replica.
pub fn by_start<Place: Clone + Eq + std::hash::Hash>(
    headers: &[&Header],
    steps: &[Step],
    holders: impl Iterator<Item = Holder>,
    place: impl Fn(Holder) -> Place,
) -> Vec<Vec<Vec<Holder>>> {
    let key = |(rank, slot): Holder| {
        Some((&steps[rank].layout.slots[slot].name, &headers[rank].stage, place((rank, slot))))
    };
    group(holders, key).iter().map(|(_, holders)| by_bits(steps, holders)).collect()
}

pub fn by_bits(steps: &[Step], holders: &[Holder]) -> Vec<Vec<Holder>> {
    let groups = group(holders.iter().copied(), |(rank, slot)| Some(steps[rank].tags[slot]));
    groups.into_iter().map(|(_, alike)| alike).collect()
}

/// The odd one of these replicas differs from the `expected` tag, or else from most others.
pub fn of_replicas(steps: &[Step], holders: &[Holder], expected: Option<u32>) -> Finding {
    let tag = |&(rank, index): &Holder| steps[rank].tags[index];
    let support = |own: &&Holder| {
        (Some(tag(own)) == expected, holders.iter().filter(|other| tag(other) == tag(own)).count())
    };
    let base = *holders.iter().rev().max_by_key(support).unwrap_or(&holders[0]);
    let odd = *holders.iter().find(|other| tag(other) != tag(&base)).unwrap_or(&base);

    let [old, new] = [&steps[base.0], &steps[odd.0]];
    let slot = &new.layout.slots[odd.1];
    let paired = by_names([old, new], &mut Coverage::new(StepRange::default(), &[]));
    let own =
        paired.differences().find(|item| item.slot().is_some_and(|own| own.identity() == slot.identity()));
    let location = own.map_or_else(
        || Location::of_slot(new.number, 0, slot, Detail::SplitOnly),
        |item| paired.locate(item, true),
    );
    let location = Location { rank: odd.0 as u32, ..location };
    let drift = match location.step {
        0 => ReplicaDrift::NeverAlike,
        _ if location.bit.is_some() => ReplicaDrift::Corruption,
        _ if slot.role == Role::ReceivedGradient => ReplicaDrift::NotReduced,
        _ => ReplicaDrift::Unknown,
    };
    Finding { cause: Cause::Replicas { rank: location.rank, base: base.0 as u32, drift }, location }
}

/// The first rank may load other weights at the end, to save them. A weight that another rank changes is at fault.
pub fn after_last_step(finals: &[Step], latest: &[Step], holders: &[Holder]) -> Option<Finding> {
    let tag = |&(rank, index): &Holder| finals[rank].tags[index];
    let has_changed = |holder: &&Holder| {
        let (slot, before) = (&finals[holder.0].layout.slots[holder.1], latest.get(holder.0));
        let mut earlier = before.into_iter().flat_map(|step| step.layout.slots.iter().zip(&step.tags));
        (slot.phase, &slot.role) == (Phase::Final, &Role::Parameter)
            && earlier
                .any(|(own, old)| (&own.role, &own.name) == (&slot.role, &slot.name) && *old != tag(holder))
    };
    let odd = holders.iter().filter(|holder| tag(holder) != tag(&holders[0])).find(has_changed)?;
    Some(of_replicas(finals, &[holders[0], *odd], Some(tag(&holders[0]))))
}
