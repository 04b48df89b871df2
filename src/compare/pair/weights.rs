//! Pairs the two sides' initial tensors by their content, where their names do not.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::mem::discriminant;

use super::flat::Flat;
use super::ranks::without_rank;
use crate::compare::CompareError;
use crate::compare::evidence::{Tensor, module_of};
use crate::log::Role;
use crate::pattern::Rename;
use crate::verdict::Paired;

/// A fused weight has at most this many parts, unless they are one tensor's shards.
const MOST_PARTS: usize = 8;
/// Where more tensors than this are left over, the runs have nothing in common.
const MOST_LEFT_OVER: usize = 4096;

/// Tensors of the reference and of the run that hold the same values.
struct Group {
    sides: [Vec<usize>; 2],
    is_keyed: bool,
}

#[derive(Default)]
pub struct Weights {
    pub pairs: Vec<Paired>,
    /// For each side's names: the index of their pair.
    places: [HashMap<String, usize>; 2],
    /// Whether the parameters show that the two sides run other code.
    pub is_port: bool,
}

struct Search<'a> {
    /// In the order of execution.
    sides: [Vec<&'a Tensor<'a>>; 2],
    is_paired: [Vec<bool>; 2],
    groups: Vec<Group>,
}

impl Weights {
    /// `position` tells when a side's tensor is first used.
    pub fn new(
        initial: [&Flat; 2],
        renames: &[Rename],
        position: impl Fn(usize, &Tensor) -> usize,
    ) -> Result<Self, CompareError> {
        let forms = initial.map(|side| {
            let parameters = side.tensors.iter().filter(|tensor| tensor.slot.role == Role::Parameter);
            parameters.map(|tensor| (&tensor.slot.name, &tensor.shape)).collect::<HashSet<_>>()
        });
        let sides = [0, 1].map(|side| {
            let mut tensors: Vec<_> = initial[side].tensors.iter().collect();
            tensors.sort_by_key(|tensor| (tensor.rank, position(side, tensor)));
            tensors
        });
        let mut search = Search {
            is_paired: sides.each_ref().map(|side| vec![false; side.len()]),
            sides,
            groups: Vec::new(),
        };
        for rename in renames {
            search.by_rename(rename)?;
        }
        // Within one model, weights that have changed places are a fault.
        if forms[0] == forms[1] && renames.is_empty() {
            search.by_name();
        }
        search.by_digest(false);
        search.by_values();
        search.by_siblings();
        search.by_constant_shards();
        search.by_digest(true);
        search.by_name();
        search.by_shape();
        Ok(search.finish())
    }

    pub fn of(&self, side: usize, name: &str) -> Option<&Paired> {
        Some(&self.pairs[*self.places[side].get(name)?])
    }
}

impl<'a> Search<'a> {
    fn free(&self, side: usize) -> Vec<(usize, &'a Tensor<'a>)> {
        self.sides[side]
            .iter()
            .copied()
            .enumerate()
            .filter(|(index, _)| !self.is_paired[side][*index])
            .collect()
    }

    /// Both sides' free tensors in classes, which come in the order of their first members.
    fn classes<Key: Eq + std::hash::Hash>(
        &self,
        key: impl Fn(usize, &'a Tensor<'a>) -> Option<Key>,
    ) -> Vec<[Vec<usize>; 2]> {
        let (mut places, mut classes) = (HashMap::new(), Vec::<[Vec<usize>; 2]>::new());
        for side in [0, 1] {
            for (index, tensor) in self.free(side) {
                let Some(key) = key(side, tensor) else { continue };
                let place = *places.entry((discriminant(&tensor.slot.role), key)).or_insert(classes.len());
                if place == classes.len() {
                    classes.push(Default::default());
                }
                classes[place][side].push(index);
            }
        }
        classes.retain(|sides| sides.iter().all(|side| !side.is_empty()));
        classes
    }

    fn sum(&self, side: usize, members: &[usize]) -> Tensor<'a> {
        let mut sum = self.sides[side][members[0]].clone();
        members[1..].iter().for_each(|&index| sum.add(self.sides[side][index]));
        sum
    }

    /// Tensors that have the same values under another digest are compared by what needs no index.
    fn pair(&mut self, sides: [Vec<usize>; 2]) {
        let [old, new] = [0, 1].map(|side| self.sum(side, &sides[side]));
        let is_keyed =
            old.tag == new.tag || (sides.iter().all(|side| side.len() == 1) && !old.has_values_of(&new));
        self.pair_as(sides, is_keyed);
    }

    fn pair_as(&mut self, sides: [Vec<usize>; 2], is_keyed: bool) {
        for (members, is_paired) in sides.iter().zip(&mut self.is_paired) {
            members.iter().for_each(|&index| is_paired[index] = true);
        }
        self.groups.push(Group { sides, is_keyed });
    }

    fn pair_in_order(&mut self, [old, new]: [Vec<usize>; 2]) {
        old.into_iter().zip(new).for_each(|(old, new)| self.pair_as([vec![old], vec![new]], true));
    }

    fn by_rename(&mut self, rename: &Rename) -> Result<(), CompareError> {
        let renamed = |side, tensor: &Tensor| match side {
            0 => rename.apply(&without_rank(&tensor.slot.name)),
            _ => Some(without_rank(&tensor.slot.name)),
        };
        let names: HashSet<_> = self.sides[1].iter().filter_map(|tensor| renamed(1, tensor)).collect();
        if !self.sides[0].iter().filter_map(|tensor| renamed(0, tensor)).any(|name| names.contains(&name)) {
            return Err(CompareError::RenamePairsNothing(rename.to_string()));
        }
        for sides in self.classes(renamed) {
            // A part of a fused weight finds the others by their values.
            if self.sum(0, &sides[0]).count() == self.sum(1, &sides[1]).count() {
                self.pair(sides);
            }
        }
        Ok(())
    }

    fn by_name(&mut self) {
        self.classes(|_, tensor| Some(&tensor.slot.name))
            .into_iter()
            .for_each(|class| self.pair_in_order(class));
    }

    /// Equal tensors go by their names if both sides have the same ones, and else by their order.
    fn by_digest(&mut self, takes_constants: bool) {
        let digest = |_, tensor: &Tensor| {
            let own = tensor
                .own
                .as_ref()
                .filter(|_| tensor.is_keyed && (takes_constants || !tensor.is_constant()))?;
            Some((own.digest(), tensor.count(), tensor.slot.dtype.size()))
        };
        for mut class in self.classes(digest) {
            let names = [0, 1].map(|side| {
                class[side]
                    .iter()
                    .map(|&index| (&self.sides[side][index].slot.name, index))
                    .collect::<BTreeMap<_, _>>()
            });
            let is_within =
                |[few, many]: [usize; 2]| names[few].keys().all(|name| names[many].contains_key(name));
            if is_within([0, 1]) || is_within([1, 0]) {
                let common = names[0].iter().filter_map(|(name, &old)| Some((old, *names[1].get(name)?)));
                class = <(Vec<_>, Vec<_>)>::into(common.unzip());
            }
            self.pair_in_order(class);
        }
    }

    /// Finds a weight that the other side has transposed, or in parts that follow each other.
    fn by_values(&mut self) {
        for (side, other) in [(0, 1), (1, 0)] {
            let wholes = self.free(side);
            if wholes.len() > MOST_LEFT_OVER {
                return;
            }
            let lists = self.lists_of_parts(other);
            for (index, whole) in wholes.into_iter().filter(|(_, whole)| !whole.is_constant()) {
                let windows = lists
                    .iter()
                    .flat_map(|(list, most)| (0..list.len()).map(move |start| (&list[start..], *most)));
                let found = windows
                    .filter_map(|(list, most)| self.parts_of(whole, other, &list[..most.min(list.len())]))
                    .next();
                if let Some(parts) = found {
                    self.pair(if side == 0 { [vec![index], parts] } else { [parts, vec![index]] });
                }
            }
        }
    }

    /// The free tensors that may be parts of one, with how many of them at most: shards by name, and layers by kind.
    fn lists_of_parts(&self, side: usize) -> Vec<(Vec<usize>, usize)> {
        let mut lists = BTreeMap::<(bool, String), Vec<usize>>::new();
        for (index, Tensor { slot, .. }) in self.free(side) {
            if slot.name.contains('@') {
                lists.entry((false, without_rank(&slot.name))).or_default().push(index);
            }
            lists.entry((true, format!("{:?}{}", slot.role, leaf_of(&slot.name)))).or_default().push(index);
        }
        lists
            .into_iter()
            .map(|((is_layers, _), list)| (list, if is_layers { MOST_PARTS } else { usize::MAX }))
            .collect()
    }

    fn parts_of(&self, whole: &Tensor, side: usize, list: &[usize]) -> Option<Vec<usize>> {
        let mut count = 0u64;
        let end = list.iter().position(|&index| {
            count = count.saturating_add(self.sides[side][index].count());
            count >= whole.count()
        })?;
        let parts = &list[..=end];
        let is_free = parts.iter().all(|&index| {
            !self.is_paired[side][index]
                && discriminant(&self.sides[side][index].slot.role) == discriminant(&whole.slot.role)
        });
        (count == whole.count() && is_free && self.sum(side, parts).has_values_of(whole))
            .then(|| parts.into())
    }

    /// A bias of zeros goes where its weight has gone.
    fn by_siblings(&mut self) {
        let mut modules = [HashMap::new(), HashMap::new()];
        for (place, group) in self.groups.iter().enumerate() {
            for side in [0, 1] {
                for &index in &group.sides[side] {
                    modules[side].entry(module_of(&self.sides[side][index].slot.name)).or_insert(place);
                }
            }
        }
        let sibling = |side: usize, tensor: &'a Tensor<'a>| {
            Some((*modules[side].get(module_of(&tensor.slot.name))?, leaf_of(&tensor.slot.name)))
        };
        for sides in self.classes(sibling) {
            let [old, new] = [0, 1].map(|side| self.sum(side, &sides[side]));
            let weight = &self.groups[modules[0][module_of(&old.slot.name)]];
            let is_single = sides.iter().all(|side| side.len() == 1);
            if old.has_values_of(&new) {
                // Zeros have one digest in any order, so the weight must tell whether the parts are placed.
                self.pair_as(sides, old.tag == new.tag && (is_single || weight.is_keyed));
            }
        }
    }

    /// Shards of zeros have nothing but their name to go by.
    fn by_constant_shards(&mut self) {
        for sides in self.classes(|_, tensor| tensor.is_constant().then(|| without_rank(&tensor.slot.name))) {
            let is_cut = sides.iter().any(|side| side.len() > 1);
            if is_cut && self.sum(0, &sides[0]).has_values_of(&self.sum(1, &sides[1])) {
                self.pair_as(sides, false);
            }
        }
    }

    /// What is left differs, and is paired only so that the report can say by how much.
    fn by_shape(&mut self) {
        let shape =
            |_, tensor: &'a Tensor<'a>| (tensor.slot.role == Role::Parameter).then_some(&tensor.shape[..]);
        self.classes(shape).into_iter().for_each(|class| self.pair_in_order(class));
    }

    fn finish(mut self) -> Weights {
        let mut pairing = Weights::default();
        self.groups.sort_by_key(|group| group.sides[0][0]);
        for (place, Group { sides, is_keyed }) in self.groups.iter().enumerate() {
            let [reference, run] = [0, 1].map(|side| {
                sides[side].iter().map(|&index| self.sides[side][index].slot.name.clone()).collect::<Vec<_>>()
            });
            for (places, names) in pairing.places.iter_mut().zip([&reference, &run]) {
                places.extend(names.iter().map(|name| (name.clone(), place)));
            }
            let pair = Paired { reference, run, has_indices: *is_keyed };
            pairing.is_port |= !pair.is_plain() && self.sides[0][sides[0][0]].slot.role == Role::Parameter;
            pairing.pairs.push(pair);
        }
        pairing
    }
}

fn leaf_of(name: &str) -> &str {
    &name[module_of(name).len()..]
}
