//! The integer sums over one row of words.

use fearless_simd::{prelude::*, u8x64, u64x8};

use crate::fingerprint::Bits;
use crate::fingerprint::keys::{self, ROW};

pub const ROW_BYTES: usize = 4 * ROW;
const PREFETCH_DISTANCE: usize = 2 * ROW_BYTES;

/// For each vector of a row, the column keys of its even words and of its odd words.
#[repr(align(64))]
struct ColumnKeys([[[u64; 8]; 2]; ROW / 16]);

static COLUMN_KEYS: ColumnKeys = {
    let mut table = [[[0; 8]; 2]; ROW / 16];
    let mut column = 0;
    while column < ROW {
        table[column / 16][column % 2][column % 16 / 2] = keys::for_column(column).digest;
        column += 1;
    }
    ColumnKeys(table)
};

#[inline(always)]
pub fn of_row<S: Simd>(simd: S, row: u64, bytes: &[u8]) -> Bits {
    let mut sums = WordSums::new(simd);
    let (vectors, rest) = bytes.as_chunks::<64>();
    for (index, vector) in vectors.iter().enumerate() {
        sums.add(index, vector);
    }
    if !rest.is_empty() {
        let mut padded = [0; 64];
        padded[..rest.len()].copy_from_slice(rest);
        sums.add(vectors.len(), &padded);
    }
    sums.finish(row, bytes.len().div_ceil(64))
}

/// Each lane holds an even and an odd word.
pub struct WordSums<S: Simd> {
    simd: S,
    digest: u64x8<S>,
    squares: u64x8<S>,
    /// Of both words as one number, and of the odd word. The even word's follows from them.
    sums: [u64x8<S>; 2],
    /// The sums of those sums, taken after each vector.
    running_sums: [u64x8<S>; 2],
}

impl<S: Simd> WordSums<S> {
    #[inline(always)]
    pub fn new(simd: S) -> Self {
        let zero = u64x8::splat(simd, 0);
        Self { simd, digest: zero, squares: zero, sums: [zero; 2], running_sums: [zero; 2] }
    }

    /// Must see the vectors of a row in order.
    #[inline(always)]
    pub fn add(&mut self, index: usize, bytes: &[u8; 64]) {
        let simd = self.simd;
        prefetch(simd, bytes.as_ptr().wrapping_add(PREFETCH_DISTANCE));
        // The masks let the compiler use its 32 × 32 → 64 bit multiplication.
        let low = u64::from(u32::MAX);
        let [even_keys, odd_keys] = &COLUMN_KEYS.0[index % COLUMN_KEYS.0.len()];
        let pairs: u64x8<S> = u8x64::from_slice(simd, bytes).bitcast();
        let (even, odd) = (pairs & low, pairs >> 32);
        self.digest += even * (u64x8::from_slice(simd, even_keys) & low)
            + odd * (u64x8::from_slice(simd, odd_keys) & low);
        self.squares += even * even + odd * odd;
        self.sums = [self.sums[0] + pairs, self.sums[1] + odd];
        self.running_sums = [self.running_sums[0] + self.sums[0], self.running_sums[1] + self.sums[1]];
    }

    #[inline(always)]
    pub fn finish(self, row: u64, vectors: usize) -> Bits {
        let ([pairs, odd], [running_pairs, running_odd]) = (self.sums, self.running_sums);
        let (lanes, running) = (pairs - (odd << 32) + odd, running_pairs - (running_odd << 32) + running_odd);
        // Of n vectors, vector v entered the running sums n − v times, which gives Σ v · word with no
        // multiplication in the loop. Its lane k holds the words at positions 16v + 2k + 1 and + 2.
        let sum = lanes.reduce_sum();
        let by_lane = lanes * u64x8::from_fn(self.simd, |lane| 2 * lane as u64 + 1) + odd;
        let within_row = (16 * vectors as u64 * sum).wrapping_add((by_lane - (running << 4)).reduce_sum());
        Bits {
            digest: self.digest.reduce_sum().wrapping_mul(keys::for_row(row).digest),
            sum,
            weighted: sum.wrapping_mul(row * ROW as u64).wrapping_add(within_row),
            squares: self.squares.reduce_sum(),
        }
    }
}

/// The processor's own prefetcher stops at each page, and does not run ahead of this much arithmetic.
#[inline(always)]
#[allow(unused_variables)]
fn prefetch<S: Simd>(simd: S, address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        fearless_simd::kernel!(
            #[inline(always)]
            fn into_second_level(sse2: Sse2, address: *const u8) {
                _mm_prefetch::<_MM_HINT_T1>(address.cast());
            }
        );
        simd.level().as_sse2().into_iter().for_each(|sse2| into_second_level(sse2, address));
    }
}
