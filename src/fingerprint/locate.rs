//! Recovers a single changed word from two fingerprints.

use super::{Bits, keys};

/// The one 32-bit word in which two tensors differ.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ChangedWord {
    pub index: u64,
    pub old: u32,
    pub new: u32,
}

/// Finds the changed word of a tensor of `words` words, if exactly one changed.
///
/// `name` is the tensor's name when `old` and `new` belong to a set that it was absorbed into.
pub(crate) fn locate(old: &Bits, new: &Bits, words: u64, name: Option<&str>) -> Option<ChangedWord> {
    let change = new.sum.wrapping_sub(old.sum);
    if change == 0 || (change as i64).unsigned_abs() > u64::from(u32::MAX) {
        return None;
    }
    // Σ word² changed by (new − old)(new + old), and new + old is below the period of at least 2^33.
    let (total, period) = divide(new.squares.wrapping_sub(old.squares), change)?;
    let doubled_new = total.wrapping_add(change);
    let new_word = u32::try_from(doubled_new / 2).ok().filter(|_| doubled_new % 2 == 0)?;
    let old_word = u32::try_from(u64::from(new_word).wrapping_sub(change)).ok()?;

    let (position, _) = divide(new.weighted.wrapping_sub(old.weighted), change)?;
    let set_key = name.map_or(1, |name| keys::for_name(name).digest);
    let digest_change = new.digest.wrapping_sub(old.digest);
    std::iter::successors(Some(position), |position| position.checked_add(period?))
        .take(MOST_CANDIDATES)
        .filter_map(|position| position.checked_sub(1))
        .take_while(|&index| index < words)
        .find(|&index| {
            let (key, _, _) = keys::for_index(index);
            key.wrapping_mul(set_key).wrapping_mul(change) == digest_change
        })
        .map(|index| ChangedWord { index, old: old_word, new: new_word })
}

/// Candidates lie at least 32 GiB apart, so this covers tensors of 32 TiB.
const MOST_CANDIDATES: usize = 1024;

/// The least `x` with `x · divisor = product` modulo 2^64, and the period of the other solutions.
fn divide(product: u64, divisor: u64) -> Option<(u64, Option<u64>)> {
    let twos = divisor.trailing_zeros();
    if product.trailing_zeros() < twos {
        return None;
    }
    let odd = divisor >> twos;
    // Newton's iteration doubles the correct bits of the inverse, from 3 to 96.
    let inverse = (0..5)
        .fold(odd, |inverse: u64, _| inverse.wrapping_mul(2u64.wrapping_sub(odd.wrapping_mul(inverse))));
    let least = (product >> twos).wrapping_mul(inverse) & (u64::MAX >> twos);
    Some((least, 1u64.checked_shl(64 - twos)))
}
