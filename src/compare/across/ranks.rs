//! Puts the ranks' steps together: shards add up, and replicas must agree and count once.

use std::collections::{HashMap, HashSet};

use super::flat::{Flat, RoleKey, Tensor, count_non_finite, role_key};
use crate::compare::noise::module_of;
use crate::fingerprint::Fingerprint;
use crate::log::{Header, Phase, Placement, Role, Slot, Step, element_count};

/// A rank, and a slot of its step.
pub type Holder = (usize, usize);

/// Knows which tensors of one name are not one tensor, since they start unlike or lie on other stages.
#[derive(Default)]
pub struct Ranks {
    /// By name, and then by rank: the first rank that holds the same tensor.
    variants: HashMap<String, HashMap<usize, usize>>,
}

#[derive(Default)]
pub struct Merged {
    pub flat: Flat,
    /// The holders of the first tensor whose replicas differ.
    pub unlike_replicas: Option<Vec<Holder>>,
    pub uncovered: Vec<String>,
    /// Terms of a sum over ranks, whose norm is not known.
    pub terms: Vec<String>,
}

/// The name that a tensor has in its rank's log.
pub fn without_rank(name: &str) -> String {
    name.split_once('@').map_or(name.into(), |(module, rest)| {
        format!("{module}{}", rest.trim_start_matches(|letter: char| letter.is_ascii_digit()))
            .trim_start_matches('.')
            .into()
    })
}

/// `layer@1.weight`
fn with_rank(slot: &Slot, rank: usize) -> String {
    let (module, rest) = slot.name.split_at(module_of(slot.owner()).len());
    format!("{module}@{rank}.{}", rest.trim_start_matches('.'))
}

impl Ranks {
    /// Takes each rank's first step, and the other side's.
    pub fn new(headers: &[Header], steps: &[Step], other: &[Step]) -> Self {
        let mut classes = HashMap::new();
        let mut variants = HashMap::<String, HashMap<usize, usize>>::new();
        let mut constants = HashSet::new();
        for (rank, (header, step)) in headers.iter().zip(steps).enumerate() {
            for (index, slot) in step.layout.slots.iter().enumerate() {
                if slot.phase == Phase::Init || matches!(slot.role, Role::Parameter | Role::Frozen) {
                    // After step 0, replicas that differ are at fault.
                    let tag = (step.number == 0 && !step.layout.parts.contains_key(&index))
                        .then_some(step.tags[index]);
                    let first = *classes.entry((&slot.name, &header.stage, tag)).or_insert(rank);
                    variants.entry(slot.name.clone()).or_default().insert(rank, first);
                    if tag.is_some() && Tensor::of(step, index, 0).is_constant() {
                        constants.insert((slot.name.as_str(), element_count(&step.shapes[index])));
                    }
                }
            }
        }
        variants.retain(|_, firsts| firsts.values().min() != firsts.values().max());

        // The shards of a bias of zeros start alike, and are cut as their weight is.
        for step in other {
            for (slot, shape) in step.layout.slots.iter().zip(step.shapes.iter()) {
                constants.remove(&(slot.name.as_str(), element_count(shape)));
            }
        }
        let of_modules: HashMap<_, _> = variants
            .iter()
            .filter(|(name, _)| name.ends_with("weight"))
            .map(|(name, firsts)| (module_of(name).to_owned(), firsts.clone()))
            .collect();
        for (name, _) in constants {
            if let Some(firsts) = of_modules.get(module_of(name)) {
                variants.insert(name.into(), firsts.clone());
            }
        }
        Self { variants }
    }

    /// The tensors of passes are left out, since each rank has other samples.
    pub fn merge(&self, steps: &[Step], mut is_ignored: impl FnMut(&str) -> bool) -> Merged {
        let mut places = HashMap::new();
        let mut held: Vec<(Option<usize>, Vec<Holder>)> = Vec::new();
        for (rank, step) in steps.iter().enumerate() {
            let slots = step.layout.slots.iter().enumerate();
            for (index, slot) in
                slots.filter(|(_, slot)| slot.microbatch.is_none() && slot.role != Role::Custom)
            {
                let variant = self.variants.get(slot.owner()).and_then(|firsts| firsts.get(&rank)).copied();
                let place = *places.entry((slot.identity(), variant)).or_insert(held.len());
                if place == held.len() {
                    held.push((variant, Vec::new()));
                }
                held[place].1.push((rank, index));
            }
        }
        let slot_of = |&(rank, index): &Holder| &steps[rank].layout.slots[index];
        held.sort_by_key(|(_, holders)| {
            (slot_of(&holders[0]).phase, slot_of(&holders[0]).role != Role::ReceivedGradient)
        });

        let mut merged = Merged::default();
        let mut sums = Sums::default();
        for (variant, holders) in held {
            let slot = slot_of(&holders[0]);
            let copies = copies_of(steps, &holders);
            let must_agree =
                slot.phase != Phase::Final && !matches!(slot.role, Role::Buffer | Role::Companion { .. });
            let tag = |&(rank, index): &Holder| steps[rank].tags[index];
            let unlike = copies
                .iter()
                .find(|copies| must_agree && copies.iter().any(|each| tag(each) != tag(&copies[0])));
            if merged.unlike_replicas.is_none() {
                merged.unlike_replicas = unlike.filter(|_| !is_ignored(&slot.name)).cloned();
            }

            let firsts: Vec<_> = copies.iter().map(|copies| copies[0]).collect();
            let (rank, index) = firsts.first().copied().unwrap_or(holders[0]);
            let mut tensor = Tensor::of(&steps[rank], index, rank as u32);
            firsts.iter().skip(1).for_each(|&(rank, index)| tensor.add(&Tensor::of(&steps[rank], index, 0)));
            let part = steps[rank].layout.parts.get(&index);
            let is_counted = |&&(rank, index): &&Holder| {
                steps[rank].layout.parts.get(&index).is_some_and(|part| !part.is_copy)
                    && element_count(&steps[rank].shapes[index]) > 0
            };
            let is_summed = variant.is_none()
                && (part.is_none() || holders.iter().filter(is_counted).count() == firsts.len());
            sums.add(
                slot,
                part.is_none().then_some(rank),
                is_summed && part.is_none_or(|part| !part.is_term),
            );
            match part {
                Some(part) if part.is_term => {
                    merged.terms.push(slot.name.clone());
                    continue;
                }
                Some(part) if tensor.count() != element_count(&part.whole) => {
                    merged.uncovered.push(slot.name.clone())
                }
                _ => {}
            }
            if let Some(part) = part {
                tensor.shape.clone_from(&part.whole);
                tensor.is_keyed = firsts.iter().all(|&(rank, index)| {
                    steps[rank].layout.parts.get(&index).is_some_and(|part| part.at.is_some())
                });
            }
            if let Some(rank) = variant {
                tensor.slot.name = with_rank(slot, rank);
            }
            merged.flat.tensors.push(tensor);
        }
        (merged.flat.sums, merged.flat.non_finite) = (sums.finish(steps), count_non_finite(steps));
        merged
    }
}

/// For each distinct part of a tensor that is not empty, its holders.
fn copies_of(steps: &[Step], holders: &[Holder]) -> Vec<Vec<Holder>> {
    let mut places = HashMap::<(Option<Placement>, Option<usize>), usize>::new();
    let mut copies: Vec<Vec<Holder>> = Vec::new();
    for &(rank, index) in holders {
        let key = match steps[rank].layout.parts.get(&index) {
            None => (None, None),
            Some(_) if element_count(&steps[rank].shapes[index]) == 0 => continue,
            Some(part) if part.at.is_some() => (part.at, None),
            Some(part) if part.is_copy => continue,
            Some(_) => (None, Some(rank)),
        };
        let place = *places.entry(key).or_insert(copies.len());
        if place == copies.len() {
            copies.push(Vec::new());
        }
        copies[place].push((rank, index));
    }
    copies
}

/// Adds up each role from the ranks' shares, which is all that a log has between check steps.
#[derive(Default)]
struct Sums(HashMap<RoleKey, Members>);

#[derive(Default)]
struct Members {
    count: usize,
    /// By rank, how many of the whole tensors it is the first to hold.
    first_held: HashMap<usize, usize>,
    is_spoilt: bool,
}

impl Sums {
    /// `first_rank` is given for a tensor that is held whole.
    fn add(&mut self, slot: &Slot, first_rank: Option<usize>, is_summed: bool) {
        let members = self.0.entry(role_key(slot)).or_default();
        members.count += 1;
        members.is_spoilt |= !is_summed;
        if let Some(rank) = first_rank {
            *members.first_held.entry(rank).or_default() += 1;
        }
    }

    fn finish(mut self, steps: &[Step]) -> HashMap<RoleKey, (Fingerprint, usize)> {
        let mut totals = HashMap::<RoleKey, Fingerprint>::new();
        for (rank, step) in steps.iter().enumerate() {
            for (role, slots) in step.layout.roles.iter().enumerate() {
                let key = role_key(&step.layout.slots[slots[0]]);
                let Some(members) = self.0.get_mut(&key) else { continue };
                let whole_count = slots.iter().filter(|slot| !step.layout.parts.contains_key(slot)).count();
                let first_held = members.first_held.get(&rank).copied();
                match step.share(role).filter(|_| first_held.is_none_or(|count| count == whole_count)) {
                    Some(share) => {
                        let total = totals.entry(key).or_default();
                        total.add(&share.shards);
                        if first_held.is_some() {
                            total.add(&share.whole);
                        }
                    }
                    None => members.is_spoilt = true,
                }
            }
        }
        let whole = self.0.into_iter().filter(|(_, members)| !members.is_spoilt);
        whole.filter_map(|(key, members)| Some((key.clone(), (*totals.get(&key)?, members.count)))).collect()
    }
}
