//! Both halves of the fingerprint in one loop, for the two dtypes that most bytes are of.

use fearless_simd::{prelude::*, u8x32, u8x64, u16x16, u32x16};

use super::values::VectorSums;
use super::words::{ROW_BYTES, WordSums};
use crate::fingerprint::Bits;

#[inline(always)]
pub fn float32<S: Simd>(simd: S, values: &mut VectorSums<S>, row: u64, bytes: &[u8; ROW_BYTES]) -> Bits {
    let (mut words, mut sums) = (WordSums::new(simd), values.start_row());
    let vectors = bytes.as_chunks::<64>().0;
    for (index, vector) in vectors.iter().enumerate() {
        words.add(index, vector);
        sums.add(index, u8x64::from_slice(simd, vector).bitcast());
    }
    values.end_row(row, sums);
    words.finish(row, vectors.len())
}

/// A row of words is two rows of values.
#[inline(always)]
pub fn bfloat16<S: Simd>(simd: S, values: &mut VectorSums<S>, row: u64, bytes: &[u8; ROW_BYTES]) -> Bits {
    let mut words = WordSums::new(simd);
    let vectors = bytes.as_chunks::<64>().0;
    for (half, part) in vectors.as_chunks::<32>().0.iter().enumerate() {
        let mut sums = values.start_row();
        for (index, vector) in part.iter().enumerate() {
            words.add(half * part.len() + index, vector);
            for (side, raw) in vector.as_chunks::<32>().0.iter().enumerate() {
                let (low, high) = u8x32::from_slice(simd, raw).bitcast::<u16x16<S>>().widen();
                let widened: u32x16<S> = low.combine(high);
                sums.add(2 * index + side, (widened << 16).bitcast());
            }
        }
        values.end_row(2 * row + half as u64, sums);
    }
    words.finish(row, vectors.len())
}
