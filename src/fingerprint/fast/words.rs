//! The integer sums over consecutive rows of words.

use fearless_simd::{prelude::*, u8x64, u64x8};

use super::lookahead::Lookahead;
use crate::fingerprint::Bits;
use crate::fingerprint::keys::{self, ROW};

pub const ROW_BYTES: usize = 4 * ROW;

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

/// Each lane holds an even and an odd word.
pub struct WordSums<S: Simd> {
    simd: S,
    first_row: u64,
    rows: u64,
    vectors: u64,
    digest: u64x8<S>,
    /// Of the row in progress, which its key has yet to multiply.
    row_digest: u64x8<S>,
    squares: u64x8<S>,
    /// Of both words as one number, and of the odd word. The even word's follows from them.
    sums: [u64x8<S>; 2],
    /// The sums of those sums, taken after each vector.
    running_sums: [u64x8<S>; 2],
}

impl<S: Simd> WordSums<S> {
    #[inline(always)]
    pub fn new(simd: S, first_row: u64) -> Self {
        let zero = u64x8::splat(simd, 0);
        Self {
            simd,
            first_row,
            rows: 0,
            vectors: 0,
            digest: zero,
            row_digest: zero,
            squares: zero,
            sums: [zero; 2],
            running_sums: [zero; 2],
        }
    }

    /// The row that comes next.
    #[inline(always)]
    pub fn row(&self) -> u64 {
        self.first_row + self.rows
    }

    /// A whole row, or the start of the last one.
    #[inline(always)]
    pub fn add_row(&mut self, bytes: &[u8]) {
        let (vectors, rest) = bytes.as_chunks::<64>();
        for (index, vector) in vectors.iter().enumerate() {
            Lookahead::after(bytes).fetch(self.simd, index);
            self.add(index, vector);
        }
        if !rest.is_empty() {
            let mut padded = [0; 64];
            padded[..rest.len()].copy_from_slice(rest);
            self.add(vectors.len(), &padded);
        }
        self.end_row(bytes.len().div_ceil(64));
    }

    /// Must see the vectors of a row in order.
    #[inline(always)]
    pub fn add(&mut self, index: usize, bytes: &[u8; 64]) {
        let simd = self.simd;
        // The masks let the compiler use its 32 × 32 → 64 bit multiplication.
        let low = u64::from(u32::MAX);
        let [even_keys, odd_keys] = &COLUMN_KEYS.0[index % COLUMN_KEYS.0.len()];
        let pairs: u64x8<S> = u8x64::from_slice(simd, bytes).bitcast();
        let (even, odd) = (pairs & low, pairs >> 32);
        self.row_digest += even * (u64x8::from_slice(simd, even_keys) & low)
            + odd * (u64x8::from_slice(simd, odd_keys) & low);
        self.squares += even * even + odd * odd;
        self.sums = [self.sums[0] + pairs, self.sums[1] + odd];
        self.running_sums = [self.running_sums[0] + self.sums[0], self.running_sums[1] + self.sums[1]];
    }

    #[inline(always)]
    pub fn end_row(&mut self, vectors: usize) {
        self.digest += self.row_digest * keys::for_row(self.row()).digest;
        self.row_digest = u64x8::splat(self.simd, 0);
        self.rows += 1;
        self.vectors += vectors as u64;
    }

    #[inline(always)]
    pub fn finish(self) -> Bits {
        let ([pairs, odd], [running_pairs, running_odd]) = (self.sums, self.running_sums);
        let (lanes, running) = (pairs - (odd << 32) + odd, running_pairs - (running_odd << 32) + running_odd);
        // Of n vectors, vector v entered the running sums n − v times, which gives Σ v · word with no
        // multiplication in the loop. Its lane k holds the words at positions 16v + 2k + 1 and + 2.
        let sum = lanes.reduce_sum();
        let by_lane = lanes * u64x8::from_fn(self.simd, |lane| 2 * lane as u64 + 1) + odd;
        let end = self.first_row * ROW as u64 + 16 * self.vectors;
        Bits {
            digest: self.digest.reduce_sum(),
            sum,
            weighted: sum.wrapping_mul(end).wrapping_add((by_lane - (running << 4)).reduce_sum()),
            squares: self.squares.reduce_sum(),
        }
    }
}
