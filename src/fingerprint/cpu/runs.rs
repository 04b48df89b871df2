//! The fast path for a shard whose runs begin and end anywhere in the rows of its whole tensor.

use std::ops::Range;

use fearless_simd::prelude::*;

use super::values::{VectorSums, carefully};
use super::words::{ROW_BYTES, WordSums};
use super::{ROWS_PER_BLOCK, decode, in_float64};
use crate::fingerprint::keys::ROW;
use crate::fingerprint::{BUCKETS, Dtype, Fingerprint, Placement, Values};

/// Reads a range of the shard's bytes. `at` counts bytes.
#[inline(always)]
pub fn in_runs<S: Simd>(
    simd: S,
    dtype: Dtype,
    bytes: &[u8],
    at: Placement,
    range: Range<usize>,
) -> Fingerprint {
    let size = dtype.real().size();
    let mut words = WordSums::new(simd, at.index(range.start as u64) / ROW_BYTES as u64);
    let (mut values, mut scratch) = (Values::default(), None);
    let (mut sums, mut block) = (VectorSums::new(simd), Vec::new());
    let mut pieces = at.runs(range).flat_map(|run| cut_at(run, (ROW * size).min(ROW_BYTES))).peekable();
    let mut block_bytes = 0;
    while let Some((offset, range)) = pieces.next() {
        let piece = &bytes[range];
        words.add_at(offset, piece);

        let first = offset / size as u64;
        let (row, column) = (first / ROW as u64, first as usize % ROW);
        let (head, rest) = piece.split_at((column.wrapping_neg() % BUCKETS * size).min(piece.len()));
        let (middle, tail) = rest.split_at(rest.len() / (BUCKETS * size) * (BUCKETS * size));
        let after_head = column + head.len() / size;
        for (column, edge) in [(column, head), (after_head + middle.len() / size, tail)] {
            if !edge.is_empty() {
                values.add(&carefully(dtype, row, column, edge));
            }
        }
        if middle.len() == ROW * size {
            sums.add_row(dtype, row, middle, &mut scratch);
        } else if !dtype.needs_f64() {
            let decoded = decode::to_f32(dtype, middle, scratch.get_or_insert([0.0; ROW]));
            sums.add_vectors(row, after_head / BUCKETS, decoded.as_chunks().0);
        }
        block.push((row, after_head, middle));
        block_bytes += piece.len();

        if block_bytes >= ROWS_PER_BLOCK * ROW * size || pieces.peek().is_none() {
            match std::mem::replace(&mut sums, VectorSums::new(simd)).finish(dtype, 0, &[]) {
                Some(of_block) => values.add(&of_block),
                None => block
                    .iter()
                    .for_each(|&(row, column, bytes)| values.add(&in_float64(dtype, row, column, bytes))),
            }
            block.clear();
            block_bytes = 0;
        }
    }
    Fingerprint { bits: words.finish(), values }
}

/// Cuts a run at the multiples of `length` in the whole tensor, which is a power of two.
fn cut_at(
    (mut offset, mut range): (u64, Range<usize>),
    length: usize,
) -> impl Iterator<Item = (u64, Range<usize>)> {
    std::iter::from_fn(move || {
        let count = range.len().min(length - (offset as usize & (length - 1)));
        let piece = (offset, range.start..range.start + count);
        (offset, range.start) = (offset + count as u64, range.start + count);
        (count > 0).then_some(piece)
    })
}
