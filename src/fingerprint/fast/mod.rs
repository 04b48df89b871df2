//! The fast paths: one kernel, compiled for each instruction set and chosen at run time.

pub(crate) mod decode;
mod values;
mod words;

use fearless_simd::{Level, Simd, dispatch};

use super::keys::ROW;
use super::{Bits, Dtype, Fingerprint, Values};

/// Float32 sums move into float64 after this many rows, which keeps their error near one ε.
const ROWS_PER_BLOCK: usize = 16;

pub fn fingerprint(level: Level, dtype: Dtype, bytes: &[u8]) -> Fingerprint {
    dispatch!(level, simd => in_blocks(simd, dtype, bytes))
}

#[inline(always)]
fn in_blocks<S: Simd>(simd: S, dtype: Dtype, bytes: &[u8]) -> Fingerprint {
    let (mut bits, mut values) = (Bits::default(), Values::default());
    let mut scratch = None;
    let row_bytes = ROW * dtype.real().size();
    let block_bytes = ROWS_PER_BLOCK * row_bytes;
    for (index, block) in bytes.chunks(block_bytes).enumerate() {
        let first_word_row = index * block_bytes / words::ROW_BYTES;
        let first_row = index * ROWS_PER_BLOCK;
        let mut sums = values::VectorSums::new(simd);
        // Both halves read the same bytes in turn, so only the first waits for memory.
        let stride = row_bytes.max(words::ROW_BYTES);
        for (part, part_bytes) in block.chunks(stride).enumerate() {
            for (row, row_bytes) in part_bytes.chunks(words::ROW_BYTES).enumerate() {
                let row = first_word_row + part * (stride / words::ROW_BYTES) + row;
                bits.add(&words::of_row(simd, row as u64, row_bytes));
            }
            for (row, bytes) in part_bytes.chunks(row_bytes).enumerate() {
                let row = first_row + part * (stride / row_bytes) + row;
                sums.add_row(dtype, row as u64, bytes, &mut scratch);
            }
        }
        match sums.finish(dtype, first_row as u64, block) {
            Some(block_values) => values.add(&block_values),
            None => {
                for (row, bytes) in (first_row as u64..).zip(block.chunks(row_bytes)) {
                    values.add(&values::carefully(dtype, row, 0, bytes));
                }
            }
        }
    }
    Fingerprint { bits, values }
}
