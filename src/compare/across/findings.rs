//! What only a comparison across layouts or ports can say of a difference.

use super::ranks::Holder;
use super::samples::Sameness;
use crate::compare::align::Alignment;
use crate::compare::{differences, locate};
use crate::log::{Phase, Role, Step};
use crate::verdict::{Cause, Detail, Finding, Location, ReplicaDrift};

/// How near to the number of ranks a factor must be.
const NEAR: f64 = 0.02;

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
    let found = differences::list(&Alignment::new(&old.layout, &new.layout, false), old, new);
    let own = found.iter().find(|found| found.slot().is_some_and(|own| own.identity() == slot.identity()));
    let location = match own {
        Some(difference) => locate::location(new.number, odd.0 as u32, difference, false),
        None => Location::of_slot(new.number, odd.0 as u32, slot, Detail::SplitOnly),
    };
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

pub fn of_samples(step: u64, sameness: &Sameness) -> Option<Finding> {
    let (input, counts) = match sameness {
        Sameness::Other(input) => (input, None),
        Sameness::OtherCount(input, counts) => (input, Some(*counts)),
        Sameness::Same | Sameness::Unknown => return None,
    };
    let location = Location {
        tensor: Some(input.clone()),
        ..Location::new(step, 0, Phase::Data, Detail::OtherSamples(counts))
    };
    Some(Finding { location, cause: Cause::OtherData })
}

/// The rank whose shard holds the element that has changed.
pub fn rank_of(location: &Location, name: &str, steps: &[Step]) -> Option<u32> {
    let holds = |step: &Step| {
        let mut slots = step.layout.slots.iter().enumerate();
        let Some((index, _)) =
            slots.find(|(_, slot)| slot.name == name && Some(slot.phase) == location.phase)
        else {
            return false;
        };
        let shard = step.layout.parts.get(&index).zip(location.element.as_ref());
        shard.is_none_or(|(part, element)| part.holds(&step.shapes[index], element))
    };
    steps.iter().position(holds).map(|rank| rank as u32)
}

/// A gradient that is summed where it should be averaged, or the other way round.
pub fn factor_of_ranks(
    Finding { location, cause }: &Finding,
    steps: &[Step; 2],
    world_sizes: [usize; 2],
) -> Option<Cause> {
    let norm = |step: &Step| {
        let is_it = |slot: &crate::log::Slot| {
            slot.role == Role::ReceivedGradient && Some(&slot.name) == location.tensor.as_ref()
        };
        match step.layout.slots.iter().position(is_it) {
            Some(slot) => step.norm(slot).map(f64::from),
            None if location.tensor.is_none() => {
                Some(step.roles[step.find_role(&Role::ReceivedGradient)?].fingerprint.norm())
            }
            None => None,
        }
    };
    let factor = norm(&steps[1])? / norm(&steps[0])?;
    let ranks = factor.max(1.0 / factor).round();
    let size = world_sizes.into_iter().rev().find(|size| ranks >= 2.0 && size % ranks as usize == 0)?;
    ((factor.max(1.0 / factor) / ranks - 1.0).abs() <= NEAR).then_some(Cause::FactorOfRanks {
        factor,
        is_world_size: size == ranks as usize,
        is_of_all: matches!(cause, Cause::GradientScale { .. }),
    })
}
