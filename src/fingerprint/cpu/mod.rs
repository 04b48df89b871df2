//! The fast paths on a CPU: written once, compiled for each instruction set and chosen at run time.

/// The compiler keeps an array in registers only if every index is a constant, and will not unroll this much.
macro_rules! unrolled {
    (for $index:ident in [$($value:literal)*] $body:block) => {
        $({
            let $index: usize = $value;
            $body
        })*
    };
}

mod by_turns;
pub(super) mod decode;
mod doubles;
mod fused;
pub(super) mod history;
mod lookahead;
mod runs;
mod values;
mod words;

use fearless_simd::{Level, dispatch, prelude::*};

use super::keys::ROW;
use super::{Dtype, Fingerprint, Placement, Values};
use values::VectorSums;
use words::WordSums;

/// Float32 sums move into float64 after this many rows, which keeps their error near one ε.
const ROWS_PER_BLOCK: usize = 16;

/// Parts of this size are summed apart and then added in order, whichever threads read them.
const PART_BYTES: usize = 1 << 20;
/// Fewer would not repay the start of a thread.
const PARTS_PER_THREAD: usize = 2;

pub fn fingerprint(level: Level, dtype: Dtype, bytes: &[u8], threads: usize) -> Fingerprint {
    let of_part = |part: usize| {
        let start = part * PART_BYTES;
        let bytes = &bytes[start..bytes.len().min(start + PART_BYTES)];
        dispatch!(level, simd => in_blocks(simd, suits_fused(simd), dtype, start, bytes))
    };
    in_parts(bytes.len().div_ceil(PART_BYTES), threads, of_part)
}

/// `at` counts bytes.
pub fn of_shard(level: Level, dtype: Dtype, bytes: &[u8], at: Placement, threads: usize) -> Fingerprint {
    let row_bytes = (ROW * dtype.real().size()).max(words::ROW_BYTES) as u64;
    // A part begins with a row of the whole tensor or with a run, so that it cuts no word.
    let edge = |part: usize| match (part * PART_BYTES) as u64 {
        local if local >= bytes.len() as u64 => bytes.len(),
        local => (local - (at.index(local) % row_bytes).min(local % at.run)) as usize,
    };
    let of_part = |part: usize| {
        let (start, end) = (edge(part), edge(part + 1));
        let in_runs = |range| dispatch!(level, simd => runs::in_runs(simd, dtype, bytes, at, range));
        if at.run != Placement::WHOLE.run {
            return in_runs(start..end);
        }
        let first_row = end.min(start + (at.index(start as u64).wrapping_neg() % row_bytes) as usize);
        let (index, rows) = (at.index(first_row as u64) as usize, &bytes[first_row..end]);
        let mut total = dispatch!(level, simd => in_blocks(simd, suits_fused(simd), dtype, index, rows));
        if start < first_row {
            total.add(&in_runs(start..first_row));
        }
        total
    };
    in_parts(bytes.len().div_ceil(PART_BYTES), threads, of_part)
}

fn in_parts(
    parts: usize,
    threads: usize,
    of_part: impl Fn(usize) -> Fingerprint + Copy + Send + Sync,
) -> Fingerprint {
    let share = parts.div_ceil(threads.min(parts / PARTS_PER_THREAD).max(1));
    let mut total = Fingerprint::default();
    if share >= parts {
        (0..parts).for_each(|part| total.add(&of_part(part)));
        return total;
    }
    let of_share = |first: usize| (first..parts.min(first + share)).map(of_part).collect::<Vec<_>>();
    std::thread::scope(|scope| {
        let spawn = |first| (first, std::thread::Builder::new().spawn_scoped(scope, move || of_share(first)));
        let others: Vec<_> = (share..parts).step_by(share).map(spawn).collect();
        of_share(0).iter().for_each(|part| total.add(part));
        for (first, thread) in others {
            // The system may refuse a thread.
            let parts = thread.ok().and_then(|thread| thread.join().ok()).unwrap_or_else(|| of_share(first));
            parts.iter().for_each(|part| total.add(part));
        }
    });
    total
}

/// Fused and not, so that any machine tests both.
#[cfg(test)]
pub fn both_ways(level: Level, dtype: Dtype, bytes: &[u8]) -> [Fingerprint; 2] {
    let other = dispatch!(level, simd => in_blocks(simd, !suits_fused(simd), dtype, 0, bytes));
    [fingerprint(level, dtype, bytes, 1), other]
}

/// With narrower registers the fused loops keep their sums in memory, at less than half the speed.
#[inline(always)]
fn suits_fused<S: Simd>(_: S) -> bool {
    S::u8s::LEN == 64
}

/// Part of a row that float32 sums cannot hold.
#[inline(always)]
fn in_float64(dtype: Dtype, row: u64, column: usize, bytes: &[u8]) -> Values {
    match dtype.real() {
        Dtype::Float64 => doubles::of_row(dtype, row, column, bytes),
        _ => values::carefully(dtype, row, column, bytes),
    }
}

/// `start` is where in their tensor these bytes lie, which must be the start of a row.
#[inline(always)]
fn in_blocks<S: Simd>(simd: S, is_fused: bool, dtype: Dtype, start: usize, bytes: &[u8]) -> Fingerprint {
    let (mut words, mut values) = (WordSums::new(simd, (start / words::ROW_BYTES) as u64), Values::default());
    let mut scratch = None;
    let row_bytes = ROW * dtype.real().size();
    let block_bytes = ROWS_PER_BLOCK * row_bytes;
    for (first_row, block) in (start / row_bytes..).step_by(ROWS_PER_BLOCK).zip(bytes.chunks(block_bytes)) {
        let mut sums = VectorSums::new(simd);
        let stride = row_bytes.max(words::ROW_BYTES);
        for (index, bytes) in block.chunks(stride).enumerate() {
            match (dtype.real(), bytes.try_into()) {
                (Dtype::Float32, Ok(whole)) if is_fused => fused::float32(simd, &mut words, &mut sums, whole),
                (Dtype::Bfloat16, Ok(whole)) if is_fused => {
                    fused::bfloat16(simd, &mut words, &mut sums, whole)
                }
                // Both halves read the same bytes in turn, so only the first waits for memory.
                _ => {
                    for bytes in bytes.chunks(words::ROW_BYTES) {
                        words.add_row(bytes);
                    }
                    for (row, bytes) in
                        (first_row + index * (stride / row_bytes)..).zip(bytes.chunks(row_bytes))
                    {
                        sums.add_row(dtype, row as u64, bytes, &mut scratch);
                    }
                }
            }
        }
        match sums.finish(dtype, first_row as u64, block) {
            Some(block_values) => values.add(&block_values),
            None => {
                for (row, bytes) in (first_row as u64..).zip(block.chunks(row_bytes)) {
                    values.add(&in_float64(dtype, row, 0, bytes));
                }
            }
        }
    }
    Fingerprint { bits: words.finish(), values }
}
