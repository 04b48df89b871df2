//! Puts the ranks' steps together: shards add up, and replicas must agree and count once.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};

use super::flat::{Flat, LoggedRole, RoleKey, non_finite, role_key};
use super::replicas::{Holder, by_start};
use crate::compare::evidence::{Tensor, module_of};
use crate::fingerprint::Fingerprint;
use crate::log::{Header, Phase, Placement, Role, Slot, Step, element_count};

/// Knows which tensors of one name are not one tensor, since they start unlike or lie on other stages.
#[derive(Default)]
pub struct Ranks {
    /// By name, and then by rank: the first rank that holds the same tensor.
    variants: HashMap<String, HashMap<usize, usize>>,
    /// By name: that of the weight on an earlier stage to which it is tied.
    ties: HashMap<String, String>,
}

#[derive(Default)]
pub struct Merged<'a> {
    pub flat: Flat<'a>,
    /// The holders of the first tensor whose replicas differ.
    pub unlike_replicas: Option<Vec<Holder>>,
    /// The holders of the buffers, companions and final weights that differ, as a healthy run's may.
    pub unlike_others: Vec<Vec<Holder>>,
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

/// The rank in a name like `layer@1.weight`.
pub fn rank_in(name: &str) -> Option<usize> {
    name.split_once('@')?.1.split('.').next()?.parse().ok()
}

/// `layer@1.weight`
fn with_rank(slot: &Slot, rank: usize) -> String {
    let (module, rest) = slot.name.split_at(module_of(slot.owner()).len());
    format!("{module}@{rank}.{}", rest.trim_start_matches('.'))
}

impl Ranks {
    /// Takes each rank's first step, and the other side's.
    pub fn new(headers: &[Header], steps: &[Step], other: &[Step]) -> Self {
        let is_weight = |&(rank, index): &Holder| {
            let slot = &steps[rank].layout.slots[index];
            slot.phase == Phase::Init || matches!(slot.role, Role::Parameter | Role::Frozen)
        };
        let all = steps
            .iter()
            .enumerate()
            .flat_map(|(rank, step)| (0..step.tags.len()).map(move |index| (rank, index)));
        let mut variants = HashMap::<String, HashMap<usize, usize>>::new();
        let mut constants = HashSet::new();
        for classes in by_start(&Vec::from_iter(headers), steps, all.filter(is_weight), |_| ()) {
            for (alike, &(rank, index)) in
                classes.iter().flat_map(|alike| alike.iter().map(move |own| (alike, own)))
            {
                let (step, name) = (&steps[rank], &steps[rank].layout.slots[index].name);
                // Shards differ by design. After step 0, replicas that differ are at fault.
                let goes_by_bits = step.number == 0 && !step.layout.parts.contains_key(&index);
                let first = if goes_by_bits { alike[0].0 } else { classes[0][0].0 };
                variants.entry(name.clone()).or_default().insert(rank, first);
                if goes_by_bits && Tensor::of(step, index, 0).is_constant() {
                    constants.insert((name.as_str(), element_count(&step.shapes[index])));
                }
            }
        }
        variants.retain(|_, firsts| firsts.values().min() != firsts.values().max());

        let [own, others] = [steps, other].map(initial_weights);
        let of_modules: HashMap<_, _> = variants
            .iter()
            .filter(|(name, _)| name.ends_with("weight"))
            .map(|(name, firsts)| (module_of(name).to_owned(), firsts.clone()))
            .collect();
        let holders = |name: &str| own.iter().filter(|weight| weight.slot.name == name).collect::<Vec<_>>();
        let each_alone =
            |name: &str| holders(name).iter().map(|own| (own.rank as usize, own.rank as usize)).collect();
        for &(name, count) in &constants {
            // Shards of zeros start alike. A bias is cut as its weight is.
            let whole = others.iter().find(|weight| weight.slot.name == name).map(Tensor::count);
            if let Some(firsts) = of_modules.get(module_of(name)).filter(|_| whole != Some(count)) {
                variants.insert(name.into(), firsts.clone());
            } else if whole.is_some_and(|whole| whole > count && whole == count * holders(name).len() as u64)
            {
                variants.insert(name.into(), each_alone(name));
            }
        }
        // The stages of a pipeline that is cut by hand may call their norms alike. The other side then has more.
        let mut distinct = HashMap::<_, [HashSet<_>; 2]>::new();
        for (side, weights) in [&own, &others].into_iter().enumerate() {
            for Tensor { slot, tag, rank, .. } in weights {
                let variant = variants
                    .get(&slot.name)
                    .filter(|_| side == 0)
                    .and_then(|firsts| firsts.get(&(*rank as usize)));
                distinct.entry(*tag).or_default()[side].insert((&slot.name, variant.copied()));
            }
        }
        let counts = |weight: &Tensor| distinct[&weight.tag].each_ref().map(HashSet::len);
        let (mut ties, mut firsts) = (HashMap::new(), HashMap::new());
        for weight in &own {
            let (name, [here, there]) = (&weight.slot.name, counts(weight));
            let first: &Tensor = firsts.entry(weight.tag).or_insert(weight);
            if !weight.is_constant() && there == 1 && first.rank != weight.rank && first.slot.name != *name {
                ties.insert(name.clone(), first.slot.name.clone());
            } else if weight.is_constant()
                && here < there
                && !of_modules.is_empty()
                && holders(name).len() > 1
            {
                variants.entry(name.clone()).or_insert_with(|| each_alone(name));
            }
        }
        ties.retain(|name, first| !variants.contains_key(name) && !variants.contains_key(first));
        Self { variants, ties }
    }

    /// The tensors of passes are left out, since each rank has other samples.
    pub fn merge<'a>(&self, steps: &'a [Step], mut is_ignored: impl FnMut(&str) -> bool) -> Merged<'a> {
        let mut places = HashMap::new();
        let mut held: Vec<(Option<usize>, Vec<Holder>)> = Vec::new();
        for (rank, step) in steps.iter().enumerate() {
            let slots = step.layout.slots.iter().enumerate();
            for (index, slot) in
                slots.filter(|(_, slot)| slot.microbatch.is_none() && slot.role != Role::Custom)
            {
                let variant = self.variants.get(slot.owner()).and_then(|firsts| firsts.get(&rank)).copied();
                let owner = self.ties.get(slot.owner()).map_or(slot.owner(), String::as_str);
                let identity = (slot.phase, &slot.role, owner, &slot.name[slot.owner().len()..]);
                let place = *places.entry((identity, variant)).or_insert(held.len());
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
            let unlike = copies.iter().find(|copies| copies.iter().any(|each| tag(each) != tag(&copies[0])));
            match unlike.filter(|_| !is_ignored(&slot.name)).cloned() {
                Some(unlike) if must_agree => _ = merged.unlike_replicas.get_or_insert(unlike),
                unlike => merged.unlike_others.extend(unlike),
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
                (tensor.shape, tensor.whole_shape) = (part.whole[..].into(), None);
                tensor.is_keyed = firsts.iter().all(|&(rank, index)| {
                    steps[rank].layout.parts.get(&index).is_some_and(|part| part.at.is_some())
                });
            }
            if let Some(rank) = variant {
                tensor.slot.to_mut().name = with_rank(slot, rank);
            }
            merged.flat.tensors.push(tensor);
        }
        merged.flat.roles = sums.finish(steps);
        merged
    }
}

/// The parameters of step 0 that are no shards.
fn initial_weights(steps: &[Step]) -> Vec<Tensor<'_>> {
    let ranks = (0..).zip(steps).filter(|(_, step)| step.number == 0);
    let slots = ranks.flat_map(|(rank, step)| (0..step.tags.len()).map(move |slot| (rank, step, slot)));
    let is_whole = |step: &Step, slot| {
        !step.layout.parts.contains_key(&slot) && step.layout.slots[slot].role == Role::Parameter
    };
    slots
        .filter(|(_, step, slot)| is_whole(step, *slot))
        .map(|(rank, step, slot)| Tensor::of(step, slot, rank))
        .collect()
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
struct Sums<'a>(HashMap<RoleKey<'a>, Members>);

#[derive(Default)]
struct Members {
    count: usize,
    /// By rank, how many of the whole tensors it is the first to hold.
    first_held: HashMap<usize, usize>,
    is_spoilt: bool,
    total: Fingerprint,
}

impl<'a> Sums<'a> {
    /// `first_rank` is given for a tensor that is held whole.
    fn add(&mut self, slot: &'a Slot, first_rank: Option<usize>, is_summed: bool) {
        let members = self.0.entry(role_key(slot)).or_default();
        members.count += 1;
        members.is_spoilt |= !is_summed;
        if let Some(rank) = first_rank {
            *members.first_held.entry(rank).or_default() += 1;
        }
    }

    fn finish(mut self, steps: &'a [Step]) -> Vec<LoggedRole<'a>> {
        let mut roles = Vec::<LoggedRole>::new();
        for (rank, step) in steps.iter().enumerate() {
            for ((role, slots), summary) in step.layout.roles.iter().enumerate().zip(&step.roles) {
                let peak = &step.layout.slots[summary.peak];
                let Some(members) = self.0.get_mut(&role_key(peak)) else { continue };
                let whole_count = slots.iter().filter(|slot| !step.layout.parts.contains_key(slot)).count();
                let first_held = members.first_held.get(&rank).copied();
                match step.share(role).filter(|_| first_held.is_none_or(|count| count == whole_count)) {
                    Some(share) => {
                        members.total.add(&share.shards);
                        first_held.inspect(|_| members.total.add(&share.whole));
                    }
                    None => members.is_spoilt = true,
                }
                let own = non_finite(&summary.fingerprint);
                match roles.iter_mut().find(|known| role_key(known.peak) == role_key(peak)) {
                    Some(known) if own == [false; 2] || known.non_finite != [false; 2] => {
                        known.non_finite = [0, 1].map(|kind| known.non_finite[kind] || own[kind])
                    }
                    Some(known) => (known.peak, known.non_finite) = (peak, own),
                    None => roles.push(LoggedRole { peak, sum: None, non_finite: own }),
                }
            }
        }
        for role in &mut roles {
            let members = self.0.get(&role_key(role.peak)).filter(|members| !members.is_spoilt);
            role.sum = members.map(|members| (Cow::Owned(members.total), members.count));
        }
        roles
    }
}
