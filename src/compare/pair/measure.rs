//! Works out what the logs tell of each pair: by its own fingerprints, its norms, or the sum of its role.

use std::rc::Rc;

use super::flat::{Flat, role_key};
use crate::compare::evidence::{Known, Measure, Pair, RESOLUTION, Tensor, Together};
use crate::fingerprint::{ChangedWord, Fingerprint, locate};
use crate::log::{Role, element_count};

pub type Sides<'a> = [Tensor<'a>; 2];

/// The `ignored` tensors still count in the sums that a log holds. `flats` hold those sums.
pub fn pairs<'a>(tensors: Vec<Sides<'a>>, ignored: &[Sides<'a>], flats: &[Flat<'a>; 2]) -> Vec<Pair<'a>> {
    let unknown = Rc::default();
    let mut pairs: Vec<_> = tensors
        .into_iter()
        .map(|sides| Pair {
            known: known(&sides),
            is_named: true,
            word: None,
            role: Rc::clone(&unknown),
            sides,
        })
        .collect();
    let mut roles: Vec<Vec<usize>> = Vec::new();
    for (index, pair) in pairs.iter().enumerate() {
        match roles.iter_mut().rfind(|members| role_key(pairs[members[0]].slot()) == role_key(pair.slot())) {
            Some(members) => members.push(index),
            None => roles.push(vec![index]),
        }
    }
    for members in roles {
        measure_role(&mut pairs, &members, ignored, flats);
    }
    pairs
}

fn known(sides @ [old, new]: &Sides) -> Known {
    let is_keyed = old.is_keyed && new.is_keyed;
    let norms = old.norm.zip(new.norm).map(<[f64; 2]>::from);
    match (own_fingerprints(sides), norms) {
        (Some(own @ [reference, run]), _) if is_keyed => match has_same_words(own) {
            true => Known::SameBits,
            false => Known::Distance(Measure::new(reference, run, old.slot.value_count(&old.shape)).into()),
        },
        _ if has_tags(sides) && old.tag == new.tag => Known::SameBits,
        (Some(_), _) if old.has_values_of(new) => Known::SameNorm,
        (None, Some([old, new])) if !has_tags(sides) && (new - old).abs() <= RESOLUTION * old => {
            Known::SameNorm
        }
        (_, norms) => norms.map_or(Known::Nothing, Known::Norms),
    }
}

fn measure_role<'a>(pairs: &mut [Pair<'a>], members: &[usize], ignored: &[Sides<'a>], flats: &[Flat<'a>; 2]) {
    let first = &pairs[members[0]].sides;
    let logged = [0, 1].map(|side| flats[side].role(&first[side].slot));
    let mut held: Vec<_> = members.iter().map(|&index| &pairs[index].sides).collect();
    let ignored: Vec<_> =
        ignored.iter().filter(|sides| role_key(&sides[0].slot) == role_key(&first[0].slot)).collect();
    let is_detailed = held.iter().all(|sides| own_fingerprints(sides).is_some());
    let includes_ignored =
        !is_detailed && ignored.iter().any(|sides| !matches!(known(sides), Known::SameBits));
    held.extend(ignored.iter().filter(|_| !is_detailed));
    let totals = total(&held, 0, flats).zip(total(&held, 1, flats)).map(<[Fingerprint; 2]>::from);
    let differing = totals.as_ref().filter(|totals| !has_same_words(totals.each_ref()));

    let value_count =
        held.iter().fold(0u64, |count, [old, _]| count.saturating_add(old.slot.value_count(&old.shape)));
    let measure = differing.map(|[old, new]| Measure::new(old, new, value_count));
    // A mask may be among the outputs that only one side has.
    let is_of_pass = matches!(first[0].slot.role, Role::Input | Role::Activation | Role::ActivationGradient);
    let [old, new] = logged.map(|role| role.map(|role| role.non_finite));
    let finiteness_differs =
        measure.map_or(totals.is_none() && !is_of_pass && old != new, |own| own.finiteness_differs());
    let peak = logged[1]
        .map(|role| role.peak)
        .filter(|peak| ignored.iter().all(|sides| sides[1].slot.name != peak.name));
    let peak = peak.filter(|_| measure.is_some()).cloned();

    for &index in members {
        let pair = &mut pairs[index];
        pair.word = match (&pair.known, own_fingerprints(&pair.sides), differing) {
            (Known::Distance(_), Some(own), _) => changed_word(pair, own, None),
            (_, None, Some(totals)) => changed_word(pair, totals.each_ref(), Some(&pair.slot().name)),
            _ => None,
        };
    }
    let has_word = members.iter().any(|&index| pairs[index].word.is_some());
    let is_alike = |pair: &Pair| matches!(pair.known, Known::SameBits | Known::SameNorm);
    // A short tag can collide and a norm can stay, where the role's full digest cannot.
    let is_unplaced = differing.is_some()
        && !is_detailed
        && !includes_ignored
        && members.iter().all(|&index| is_alike(&pairs[index]));
    for &index in members {
        let pair = &mut pairs[index];
        let is_open = !has_tags(&pair.sides) && own_fingerprints(&pair.sides).is_none();
        if is_alike(pair) && (pair.word.is_some() || (is_unplaced && !has_word)) {
            (pair.known, pair.is_named) =
                (pair.norms().map_or(Known::Nothing, Known::Norms), pair.word.is_some());
        } else if is_open && totals.is_some() && pair.word.is_none() && (differing.is_none() || has_word) {
            pair.known = Known::SameBits;
        }
    }
    let changed_tensors =
        members.iter().filter(|&&index| !is_alike(&pairs[index]) && pairs[index].is_named).count();
    let role = Rc::new(Together { measure, includes_ignored, finiteness_differs, changed_tensors, peak });
    members.iter().for_each(|&index| pairs[index].role = role.clone());
}

/// One side's sum over these tensors: that of its log if it holds just them, and else that of their own fingerprints.
fn total(held: &[&Sides], side: usize, flats: &[Flat; 2]) -> Option<Fingerprint> {
    if !held.iter().all(|[old, new]| old.is_keyed && new.is_keyed) {
        return None;
    }
    let logged = flats[side].role(&held[0][side].slot).and_then(|role| role.sum.as_ref());
    let is_as_logged = held.iter().all(|sides| sides[side].logged_as.is_none());
    if let Some((sum, _)) = logged.filter(|(_, count)| is_as_logged && *count == held.len()) {
        return Some(**sum);
    }
    let mut sum = Fingerprint::default();
    for sides in held {
        sum.absorb(&sides[0].slot.name, sides[side].own.as_ref()?);
    }
    Some(sum)
}

fn changed_word(pair: &Pair, [old, new]: [&Fingerprint; 2], name: Option<&str>) -> Option<ChangedWord> {
    let tensor = Some(&pair.sides[0]).filter(|_| !pair.sides.iter().any(|side| side.is_unscaled))?;
    let count = element_count(tensor.whole_shape.unwrap_or(&tensor.shape));
    locate(&old.bits, &new.bits, count.saturating_mul(tensor.slot.dtype.size() as u64).div_ceil(4), name)
}

fn own_fingerprints<'a>([old, new]: &'a Sides) -> Option<[&'a Fingerprint; 2]> {
    old.own.as_deref().zip(new.own.as_deref()).map(Into::into)
}

fn has_tags(sides: &Sides) -> bool {
    sides.iter().all(|side| side.is_keyed && side.tag.is_some())
}

/// Where a shard's edge cuts a word of two values, the sum of squares does not add up. The other three sums do.
fn has_same_words([old, new]: [&Fingerprint; 2]) -> bool {
    (old.bits.digest, old.bits.sum, old.bits.weighted) == (new.bits.digest, new.bits.sum, new.bits.weighted)
}
