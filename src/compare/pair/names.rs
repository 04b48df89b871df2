//! Pairs two sides' tensors and hyperparameters by their names, and puts them in one order of execution.

use std::collections::HashMap;

use similar::{Algorithm, DiffTag, capture_diff_slices};

use super::flat::Flat;
use crate::compare::evidence::{Item, Tensor};
use crate::log::{Phase, Role};

/// One tensor as each side has it, if it does.
pub type Match<'a> = [Option<Tensor<'a>>; 2];

/// The reference's order, with the run's further tensors where a diff puts them. A tensor that has only
/// moved, as under recomputation, is no difference. Across splits, the number of a microbatch does not count.
pub fn tensors<'a>(sides: [Vec<Tensor<'a>>; 2], is_split: bool) -> Vec<Match<'a>> {
    let [old, new] = &sides;
    let is_same = |(old, new): (&Tensor, &Tensor)| old.slot.identity() == new.slot.identity();
    let mut matches: Vec<_> = if old.len() == new.len() && old.iter().zip(new).all(is_same) {
        let [old, new] = sides;
        old.into_iter().zip(new).map(|(old, new)| [Some(old), Some(new)]).collect()
    } else {
        let order = merged_order(&sides, is_split);
        let mut sides = sides.map(|side| side.into_iter().map(Some).collect::<Vec<_>>());
        order.into_iter().map(|indices| [0, 1].map(|side| sides[side][indices[side]?].take())).collect()
    };

    // A teacher's running statistics follow from this step's data, and feed its forward pass.
    let follows_data = |own: &Match| matches!(first(own).slot.role, Role::Companion { buffers: true, .. });
    let forward = matches.iter().position(|own| first(own).slot.phase >= Phase::Forward).unwrap_or(0);
    if matches[..forward].iter().any(follows_data) {
        matches[..forward].sort_by_key(follows_data);
    }
    matches
}

pub fn first<'a, 'b>(own: &'b Match<'a>) -> &'b Tensor<'a> {
    match own {
        [Some(tensor), _] | [None, Some(tensor)] => tensor,
        [None, None] => unreachable!("a match is made for a tensor"),
    }
}

fn merged_order(sides: &[Vec<Tensor>; 2], is_split: bool) -> Vec<[Option<usize>; 2]> {
    let mut ids = HashMap::new();
    let [old, new] = sides.each_ref().map(|side| {
        let mut own = Vec::new();
        for slot in side.iter().map(|tensor| &tensor.slot) {
            let next = ids.len();
            own.push(
                *ids.entry((slot.phase, slot.microbatch.filter(|_| !is_split), &slot.role, &slot.name))
                    .or_insert(next),
            );
        }
        own
    });
    let in_run: HashMap<usize, usize> = new.iter().copied().zip(0..).collect();
    let known_to_reference = old.iter().max().map_or(0, |last| last + 1);
    let from_reference = |index: usize| [Some(index), in_run.get(&old[index]).copied()];
    if new.iter().all(|&id| id < known_to_reference) {
        return (0..old.len()).map(from_reference).collect();
    }
    let mut order = Vec::new();
    for operation in capture_diff_slices(Algorithm::Patience, &old, &new) {
        let (tag, of_reference, of_run) = operation.as_tag_tuple();
        order.extend(of_reference.map(from_reference));
        let further = of_run.filter(|&index| tag != DiffTag::Equal && new[index] >= known_to_reference);
        order.extend(further.map(|index| [None, Some(index)]));
    }
    order
}

/// The hyperparameters that differ.
pub fn settings<'a>([old, new]: &[Flat; 2]) -> Vec<Item<'a>> {
    if old.settings == new.settings {
        return Vec::new();
    }
    let values = [old, new]
        .map(|side| side.settings.iter().map(|(name, value)| (name, *value)).collect::<HashMap<_, _>>());
    let further = new.settings.iter().filter(|(name, _)| !values[0].contains_key(name));
    let differing =
        old.settings.iter().chain(further).filter(|(name, _)| values[0].get(name) != values[1].get(name));
    let item = |name| Item::Setting {
        name: str::to_owned(name),
        values: values
            .each_ref()
            .map(|side| side.get(&std::borrow::Cow::from(name)).map(|value| value.to_string())),
    };
    differing.map(|(name, _)| item(name)).collect()
}
