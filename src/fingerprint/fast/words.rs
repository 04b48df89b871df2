//! The integer sums over one row of words.

use fearless_simd::{prelude::*, u8x64, u64x8};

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

#[inline(always)]
pub fn of_row<S: Simd>(simd: S, row: u64, bytes: &[u8]) -> Bits {
    let zero = u64x8::splat(simd, 0);
    let mut lanes = Lanes { digest: zero, squares: zero, sum: zero, odd_sum: zero, running_sums: zero };
    let (vectors, rest) = bytes.as_chunks::<64>();
    for (vector, keys) in vectors.iter().zip(&COLUMN_KEYS.0) {
        lanes.add(simd, vector, keys);
    }
    if !rest.is_empty() {
        let mut padded = [0; 64];
        padded[..rest.len()].copy_from_slice(rest);
        lanes.add(simd, &padded, &COLUMN_KEYS.0[vectors.len()]);
    }

    // Of n vectors, vector v entered `running_sums` n − v times, which gives Σ v · word with no
    // multiplication in the loop. Its lane k holds the words at positions 16v + 2k + 1 and + 2.
    let sum = lanes.sum.reduce_sum();
    let by_vector = bytes.len().div_ceil(64) as u64 * sum - lanes.running_sums.reduce_sum();
    let by_lane = (lanes.sum * u64x8::from_fn(simd, |lane| 2 * lane as u64 + 1) + lanes.odd_sum).reduce_sum();
    Bits {
        digest: lanes.digest.reduce_sum().wrapping_mul(keys::for_row(row).digest),
        sum,
        weighted: sum.wrapping_mul(row * ROW as u64).wrapping_add(16 * by_vector + by_lane),
        squares: lanes.squares.reduce_sum(),
    }
}

struct Lanes<S: Simd> {
    digest: u64x8<S>,
    squares: u64x8<S>,
    sum: u64x8<S>,
    odd_sum: u64x8<S>,
    running_sums: u64x8<S>,
}

impl<S: Simd> Lanes<S> {
    #[inline(always)]
    fn add(&mut self, simd: S, bytes: &[u8; 64], [even_keys, odd_keys]: &[[u64; 8]; 2]) {
        // The masks on the keys let the compiler use its 32 × 32 → 64 bit multiplication.
        let low = u64::from(u32::MAX);
        let pairs: u64x8<S> = u8x64::from_slice(simd, bytes).bitcast();
        let (even, odd) = (pairs & low, pairs >> 32);
        self.digest += even * (u64x8::from_slice(simd, even_keys) & low)
            + odd * (u64x8::from_slice(simd, odd_keys) & low);
        self.squares += even * even + odd * odd;
        self.sum += even + odd;
        self.odd_sum += odd;
        self.running_sums += self.sum;
    }
}
