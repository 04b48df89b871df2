//! Both halves of the fingerprint in one loop, for the two dtypes that most bytes are of.
//! It is fast only with the registers of AVX-512.

use fearless_simd::{f32x16, i16x32, prelude::*, u8x64, u16x32};

use super::decode::even_and_odd_bfloat16;
use super::lookahead::{LINE, Lookahead};
use super::values::VectorSums;
use super::words::{ROW_BYTES, WordSums};

#[inline(always)]
pub fn float32<S: Simd>(
    simd: S,
    words: &mut WordSums<S>,
    values: &mut VectorSums<S>,
    bytes: &[u8; ROW_BYTES],
) {
    let mut sums = values.start_row();
    let (lines, ahead) = (bytes.as_chunks::<LINE>().0, Lookahead::after(simd, bytes));
    for run in 0..lines.len() / 16 {
        unrolled!(for offset in [0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15] {
            let index = 16 * run + offset;
            ahead.fetch(simd, index);
            words.add(index, &lines[index]);
            sums.add(index, u8x64::from_slice(simd, &lines[index]).bitcast());
        });
    }
    values.end_row(words.row(), sums);
    words.end_row(lines.len());
}

/// A row of words is two rows of values.
#[inline(always)]
pub fn bfloat16<S: Simd>(
    simd: S,
    words: &mut WordSums<S>,
    values: &mut VectorSums<S>,
    bytes: &[u8; ROW_BYTES],
) {
    let (lines, ahead) = (bytes.as_chunks::<LINE>().0, Lookahead::after(simd, bytes));
    // Whatever their signs, the least and the largest value are among these three, which need no widening.
    let mut least: u16x32<S> = u8x64::from_slice(simd, &lines[0]).bitcast();
    let (mut largest, mut largest_signed) = (least, least.bitcast::<i16x32<S>>());
    for half in 0..2 {
        let mut sums = values.start_row();
        for run in 0..lines.len() / 16 {
            unrolled!(for offset in [0 1 2 3 4 5 6 7] {
                let index = 32 * half + 8 * run + offset;
                ahead.fetch(simd, index);
                words.add(index, &lines[index]);
                let raw: u16x32<S> = u8x64::from_slice(simd, &lines[index]).bitcast();
                (least, largest) = (least.min(raw), largest.max(raw));
                largest_signed = largest_signed.max(raw.bitcast::<i16x32<S>>());
                sums.add_apart(8 * run + offset, even_and_odd_bfloat16(raw.bitcast()));
            });
        }
        values.end_row(2 * words.row() + half as u64, sums.interleaved());
    }
    for extreme in [least, largest, largest_signed.bitcast()] {
        let [even, odd]: [f32x16<S>; 2] = even_and_odd_bfloat16(extreme.bitcast());
        values.bound(even.min(odd), even.max(odd));
    }
    words.end_row(lines.len());
}
