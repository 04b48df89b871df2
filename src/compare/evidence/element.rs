//! Turns a changed word into the element that it belongs to.

use super::Pair;
use crate::fingerprint::{ChangedWord, Dtype};

/// In a smaller tensor, any cause may happen to change just one element.
const TELLING_SIZE: u64 = 16;

/// The only element of a tensor that changed.
pub struct Element {
    pub index: Vec<u64>,
    pub bit: Option<u32>,
    /// Old and new. Unknown for elements wider than a word, of which only the changed word is seen.
    pub values: Option<(f64, f64)>,
    /// Whether the tensor is large enough for a lone change to be remarkable.
    pub is_telling: bool,
}

impl Element {
    pub fn of(pair: &Pair) -> Option<Self> {
        let ChangedWord { index, old, new } = pair.word?;
        let (dtype, tensor) = (pair.slot().dtype, &pair.sides[0]);
        let element_bits = 8 * dtype.size() as u128;
        let flipped = old ^ new;
        let position = |bit: u32| u128::from(index) * 32 + u128::from(bit);
        let (lowest, highest) = (position(flipped.trailing_zeros()), position(flipped.checked_ilog2()?));
        let flat_index = lowest / element_bits;
        if flat_index != highest / element_bits {
            return None;
        }

        let decode = |word: u32| {
            let shift = (flat_index * element_bits % 32) as u32;
            dtype.decode(u64::from(word >> shift) & (u64::MAX >> (64 - element_bits)))
        };
        let has_values = element_bits <= 32 && dtype != Dtype::Complex32;
        Some(Self {
            index: unravel(u64::try_from(flat_index).ok()?, tensor.whole_shape.unwrap_or(&tensor.shape))?,
            bit: (lowest == highest).then_some((lowest % element_bits) as u32),
            values: has_values.then(|| (decode(old), decode(new))),
            is_telling: tensor.count() >= TELLING_SIZE,
        })
    }
}

fn unravel(mut flat_index: u64, shape: &[u64]) -> Option<Vec<u64>> {
    let mut index = vec![0; shape.len()];
    for (coordinate, &size) in index.iter_mut().zip(shape).rev() {
        *coordinate = flat_index.checked_rem(size)?;
        flat_index /= size;
    }
    (flat_index == 0).then_some(index)
}
