//! Makes two steps of paired tensors, which the rest of a comparison takes for those of one program.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use anyhow::Result;

use super::flat::{Flat, RoleKey, Tensor, role_key};
use crate::fingerprint::{Fingerprint, locate};
use crate::log::{Calibration, Layout, Noise, Phase, Role, RoleSummary, Slot, Step};

/// A log's norms are no more exact than this.
const RESOLUTION: f64 = 3e-7;
/// Every log has its tensors' own fingerprints up to this step.
const LAST_EARLY_CHECK: u64 = 2;

/// One tensor as each side has it. A side is `true` if its log holds it under this name, and whole.
pub type Pair = [Option<(Tensor, bool)>; 2];

#[derive(Default)]
pub struct Builder {
    /// Whether a side has every tensor's own fingerprint on every step.
    pub is_detailed: [bool; 2],
    layouts: [Option<Arc<Layout>>; 2],
    /// The results that were compared by their norms alone.
    pub by_norms: Vec<String>,
    /// The first tensor that differs and has not even a norm.
    pub without_size: Option<(u64, String)>,
}

impl Builder {
    /// `shells` lend the steps what is no tensor.
    pub fn build(
        &mut self,
        mut pairs: Vec<Pair>,
        flats: &[Flat; 2],
        shells: [&Step; 2],
        settings: [Vec<(String, String)>; 2],
    ) -> Result<[Step; 2]> {
        let mut roles = HashMap::<RoleKey, Vec<usize>>::new();
        for (index, pair) in pairs.iter_mut().enumerate() {
            if let [Some((old, _)), Some((new, _))] = pair {
                align(old, new);
            }
            roles.entry(role_key(&first(pair).slot)).or_default().push(index);
        }
        let has_detail = pairs.iter().flatten().flatten().all(|(tensor, _)| tensor.own.is_some());
        let is_early = shells[0].number <= LAST_EARLY_CHECK + u64::from(shells[0].is_final());
        self.by_norms.clear();
        let mut sums = HashMap::new();
        for (key, members) in roles {
            // A role must be measured alike on all later steps, since its noise is learned from them.
            let is_summed = |side: usize| {
                let own = || members.iter().filter_map(|&index| pairs[index][side].as_ref());
                let is_logged = flats[side].sums.get(&key).is_some_and(|sum| sum.1 == own().count())
                    && own().all(|own| own.1);
                let is_always_own = self.is_detailed[side] || is_early || key.2 == Role::Custom;
                is_logged || (is_always_own && own().all(|(tensor, _)| tensor.own.is_some()))
            };
            let is_summed = is_summed(0) && is_summed(1);
            let is_keyed = members.iter().all(|&index| first(&pairs[index]).is_keyed);
            let is_measured = is_summed && (is_keyed || (is_early && has_detail));
            for &index in &members {
                if !is_measured || !first(&pairs[index]).is_keyed {
                    self.keep_only_norms(&mut pairs[index], shells[0].number);
                }
            }
            let mut totals = [0, 1].map(|side| {
                sum(&pairs, &members, side)
                    .or_else(|| Some(flats[side].sums.get(&key)?.0))
                    .unwrap_or_default()
            });
            if !is_measured && !matches!(key.2, Role::Activation | Role::ActivationGradient | Role::Input) {
                for (total, flat) in totals.iter_mut().zip(flats) {
                    let nan = flat.non_finite.get(&key).copied().unwrap_or_default();
                    (total.values.nan, total.values.infinite) = nan.into();
                }
            }
            forgive_cut_words(totals.each_mut());
            settle_tags(&mut pairs, &members, &totals);
            sums.insert(key, totals);
        }
        let [old, new] =
            [0, 1].map(|side| self.step(side, &pairs, &sums, has_detail, shells[side], &settings[side]));
        Ok([old?, new?])
    }

    /// Gives both tensors a fingerprint whose only direction is their norm.
    fn keep_only_norms(&mut self, pair: &mut Pair, step: u64) {
        if let [Some((old, _)), Some((new, _))] = pair {
            let are_tags_known = old.is_keyed && old.tag.is_some() && new.tag.is_some();
            let is_same = match old.own.and(new.own) {
                _ if are_tags_known => old.tag == new.tag,
                Some(_) => old.has_values_of(new),
                None => have_one_norm(old, new),
            };
            let is_of_pass =
                matches!(old.slot.role, Role::Activation | Role::ActivationGradient | Role::Input);
            if !(is_of_pass || (is_same && are_tags_known)) {
                self.by_norms.push(old.slot.owner().into());
            }
            if !is_same && old.norm.and(new.norm).is_none() && old.slot.phase > Phase::Rng {
                self.without_size.get_or_insert((step, old.slot.name.clone()));
            }
            if !are_tags_known {
                make_up_tags(old, new, !is_same);
            }
        }
        for (tensor, _) in pair.iter_mut().flatten() {
            let mut own = Fingerprint::default();
            let norm = tensor.norm.unwrap_or(0.0);
            (own.bits.digest, own.values.ordinary.norm, own.values.ordinary.sketch[0]) =
                (tensor.tag.unwrap_or(0).into(), norm, norm);
            // A norm leaves out what is not finite, which must still show.
            (own.values.nan, own.values.infinite) =
                tensor.own.map_or((0, 0), |own| (own.values.nan, own.values.infinite));
            tensor.own = Some(own);
        }
    }

    fn step(
        &mut self,
        side: usize,
        pairs: &[Pair],
        sums: &HashMap<RoleKey, [Fingerprint; 2]>,
        has_detail: bool,
        shell: &Step,
        settings: &[(String, String)],
    ) -> Result<Step> {
        let tensors: Vec<_> = pairs.iter().filter_map(|pair| Some(&pair[side].as_ref()?.0)).collect();
        let slots: Vec<Slot> = tensors.iter().map(|tensor| tensor.slot.clone()).collect();
        let (names, settings): (Vec<_>, _) = settings.iter().cloned().unzip();
        let layout = match self.layouts[side]
            .take()
            .filter(|known| (&known.slots, &known.settings) == (&slots, &names))
        {
            Some(known) => known,
            None => Arc::new(Layout::new(slots, names, Vec::new())?),
        };
        self.layouts[side] = Some(layout.clone());
        let own = |slot: usize| tensors[slot].own.unwrap_or_default();
        let summary = |members: &Vec<usize>| {
            let height = |slot: &&usize| {
                own(**slot).values.max_abs().to_bits() | u64::from(own(**slot).values.non_finite() > 0) << 63
            };
            let peak = *members.iter().rev().max_by_key(height).unwrap_or(&members[0]);
            RoleSummary { fingerprint: sums[&role_key(&tensors[peak].slot)][side], peak, share: None }
        };
        let noise = |slot: usize, kind: usize| -> Option<Noise> { tensors[slot].noise?[kind] };
        let calibration = || {
            Some(Calibration {
                norms: (0..tensors.len()).map(|slot| noise(slot, 0)).collect::<Option<_>>()?,
                roles: layout.roles.iter().map(|members| noise(members[0], 1)).collect::<Option<_>>()?,
                distances: (0..tensors.len())
                    .map(|slot| noise(slot, 2))
                    .collect::<Option<_>>()
                    .unwrap_or_default(),
            })
        };
        let has_passes = layout.microbatch_count() > 0;
        Ok(Step {
            number: shell.number,
            shapes: Arc::new(tensors.iter().map(|tensor| tensor.shape.clone()).collect()),
            tags: tensors.iter().map(|tensor| tensor.tag.unwrap_or(0)).collect(),
            norms: tensors
                .iter()
                .map(|tensor| Some(tensor.norm? as f32))
                .collect::<Option<_>>()
                .unwrap_or_default(),
            calibration: calibration(),
            roles: layout.roles.iter().map(summary).collect(),
            settings,
            metrics: Vec::new(),
            loss: shell.loss.filter(|_| has_passes),
            microbatches: if has_passes { shell.microbatches.clone() } else { Vec::new() },
            detail: has_detail.then(|| (0..tensors.len()).map(own).collect()),
            added: layout.added.iter().copied().map(own).collect(),
            milliseconds: None,
            guarded: None,
            context: Default::default(),
            sums: None,
            layout,
        })
    }
}

fn first(pair: &Pair) -> &Tensor {
    match pair {
        [Some((tensor, _)), _] | [None, Some((tensor, _))] => tensor,
        [None, None] => unreachable!("a pair is made for a tensor"),
    }
}

/// Gives the run's tensor the reference's place, and its shape where only that differs.
fn align(old: &mut Tensor, new: &mut Tensor) {
    new.slot = Slot { dtype: new.slot.dtype, ..old.slot.clone() };
    if old.count() == new.count() {
        new.shape.clone_from(&old.shape);
    }
    old.is_keyed &= new.is_keyed;
    new.is_keyed = old.is_keyed;
    if let Some(both) = old.own.as_mut().zip(new.own.as_mut()) {
        forgive_cut_words(both.into());
    }
}

/// Where a shard's edge cuts a word of two values, the sum of squares does not add up. The other three sums do.
fn forgive_cut_words([old, new]: [&mut Fingerprint; 2]) {
    if (old.bits.digest, old.bits.sum, old.bits.weighted)
        == (new.bits.digest, new.bits.sum, new.bits.weighted)
    {
        new.bits.squares = old.bits.squares;
    }
}

/// `None` unless each of the side's tensors has its own fingerprint.
fn sum(pairs: &[Pair], members: &[usize], side: usize) -> Option<Fingerprint> {
    let mut total = Fingerprint::default();
    for (tensor, _) in members.iter().filter_map(|&index| pairs[index][side].as_ref()) {
        total.absorb(&tensor.slot.name, tensor.own.as_ref()?);
    }
    Some(total)
}

/// Where tags are not known, the role's sums tell that no tensor differs, or which one does in a single word.
fn settle_tags(pairs: &mut [Pair], members: &[usize], [old_sum, new_sum]: &[Fingerprint; 2]) {
    let holds_the_word = |index: &usize| {
        let tensor = first(&pairs[*index]);
        let words = tensor.count().saturating_mul(tensor.slot.dtype.size() as u64).div_ceil(4);
        locate(&old_sum.bits, &new_sum.bits, words, Some(&tensor.slot.name)).is_some()
    };
    let changed: HashSet<_> = match members.iter().copied().find(holds_the_word) {
        _ if old_sum.same_bits(new_sum) => HashSet::new(),
        Some(only) => HashSet::from([only]),
        None => {
            let has_other_norm = |index: &usize| matches!(&pairs[*index], [Some((old, _)), Some((new, _))] if !have_one_norm(old, new));
            let others: HashSet<_> = members.iter().copied().filter(has_other_norm).collect();
            if others.is_empty() { members.iter().copied().collect() } else { others }
        }
    };
    for index in members {
        if let [Some((old, _)), Some((new, _))] = &mut pairs[*index]
            && old.tag.and(new.tag).is_none()
        {
            make_up_tags(old, new, changed.contains(index));
        }
    }
}

fn have_one_norm(old: &Tensor, new: &Tensor) -> bool {
    old.norm.zip(new.norm).is_some_and(|(old, new)| (new - old).abs() <= RESOLUTION * old)
}

/// They follow the norm, so that a tensor which moves from step to step is seen to.
fn make_up_tags(old: &mut Tensor, new: &mut Tensor, differ: bool) {
    let tag = (old.norm.unwrap_or(0.0) as f32).to_bits() << 1;
    (old.tag, new.tag) = (Some(tag), Some(tag | u32::from(differ)));
}
