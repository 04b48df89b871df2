//! The pseudo-random keys. Every log depends on them: they must never change.

use super::BUCKETS;

/// Words and values are laid out in rows of this length, and a key is row key × column key.
pub const ROW: usize = 1024;

/// The three numbers that one pseudo-random draw gives to a row, a column or a name.
#[derive(Clone, Copy)]
pub struct Key {
    /// Odd, so that multiplying by it modulo 2^64 loses nothing.
    pub digest: u64,
    /// Near 1 or −1. With signs alone, two swapped values would cancel exactly once in 32 times.
    pub weight: f32,
    /// XORed into the bucket.
    pub turn: usize,
}

/// One output of the SplitMix64 generator whose state is `state`.
pub const fn mix(state: u64) -> u64 {
    let mut z = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
    z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    z ^ (z >> 31)
}

const fn key(seed: u64) -> Key {
    let draw = mix(seed);
    let magnitude = 0.875 + ((draw >> 4) & 0xffff) as f32 / 262_144.0;
    Key {
        digest: draw | 1,
        weight: if (draw >> 20) & 1 == 0 { magnitude } else { -magnitude },
        turn: (draw & 15) as usize,
    }
}

pub const fn for_row(row: u64) -> Key {
    key(row.wrapping_add(ROW as u64))
}

/// The turn of each run of 16 columns. Being non-linear, it spreads columns and diagonals alike.
pub const TURNS: [usize; BUCKETS] = [12, 5, 6, 11, 9, 0, 10, 13, 3, 14, 15, 8, 4, 7, 1, 2];

/// A column's digest key has 32 bits, which every vector unit can multiply.
pub const fn for_column(column: usize) -> Key {
    let own = key(column as u64);
    Key {
        digest: (own.digest >> 32) | 1,
        weight: own.weight,
        turn: TURNS[column / BUCKETS % BUCKETS] ^ (column % BUCKETS),
    }
}

pub fn for_name(name: &str) -> Key {
    key(hash_name(name))
}

/// 64-bit FNV-1a.
pub fn hash_name(name: &str) -> u64 {
    name.bytes()
        .fold(0xcbf2_9ce4_8422_2325, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3))
}

/// The digest key, the sketch weight and the bucket at `index` of a tensor.
pub fn for_index(index: u64) -> (u64, f64, usize) {
    let row = for_row(index / ROW as u64);
    let column = for_column((index % ROW as u64) as usize);
    (
        row.digest.wrapping_mul(column.digest),
        f64::from(row.weight) * f64::from(column.weight),
        row.turn ^ column.turn,
    )
}
