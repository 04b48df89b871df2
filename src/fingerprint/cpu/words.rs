//! The integer sums over consecutive rows of words.

use fearless_simd::prelude::*;

use super::lookahead::{LINE, Lookahead};
use crate::fingerprint::Bits;
use crate::fingerprint::keys::{self, ROW};

pub const ROW_BYTES: usize = 4 * ROW;

/// For each line of a row, the column keys of its even words and of its odd words.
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

/// Each lane holds an even and an odd word. Vectors wider than the machine's would not fit its registers.
pub struct WordSums<S: Simd> {
    simd: S,
    first_row: u64,
    rows: u64,
    lines: u64,
    digest: S::u64s,
    /// Of the row in progress, which its key has yet to multiply.
    row_digest: S::u64s,
    squares: S::u64s,
    /// Of both words as one number, and of the odd word. The even word's follows from them.
    sums: [S::u64s; 2],
    /// The sums of those sums, taken after each vector.
    running_sums: [S::u64s; 2],
}

impl<S: Simd> WordSums<S> {
    #[inline(always)]
    pub fn new(simd: S, first_row: u64) -> Self {
        let zero = S::u64s::splat(simd, 0);
        Self {
            simd,
            first_row,
            rows: 0,
            lines: 0,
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
        let (lines, rest) = bytes.as_chunks::<LINE>();
        // In runs, and with the bound of `run` spelt out, so that each address is a constant offset.
        let (runs, last_lines) = lines.as_chunks::<8>();
        let ahead = Lookahead::after(self.simd, bytes);
        for (run, lines) in runs.iter().enumerate() {
            unrolled!(for offset in [0 1 2 3 4 5 6 7] {
                ahead.fetch(self.simd, 8 * run + offset);
                self.add(8 * (run % 8) + offset, &lines[offset]);
            });
        }
        for (index, line) in (8 * runs.len()..).zip(last_lines) {
            self.add(index, line);
        }
        if !rest.is_empty() {
            self.add_padded(lines.len(), 0, rest);
        }
        self.end_row(bytes.len().div_ceil(LINE));
    }

    /// Bytes that begin at this offset of their tensor, and end in the same row. Zeros count for what lies before.
    #[inline(always)]
    pub fn add_at(&mut self, offset: u64, bytes: &[u8]) {
        let line = offset / LINE as u64;
        // Two runs may share a line, and the sums then go one back.
        let gap = line.wrapping_sub(self.first_row * (ROW_BYTES / LINE) as u64 + self.lines);
        let vectors = gap.wrapping_mul((LINE / 8 / S::u64s::LEN) as u64);
        let ([pairs, odd], [running_pairs, running_odd]) = (self.sums, self.running_sums);
        self.running_sums = [running_pairs + pairs * vectors, running_odd + odd * vectors];
        (self.lines, self.rows) = (self.lines.wrapping_add(gap), offset / ROW_BYTES as u64 - self.first_row);

        let (first, skipped) = (line as usize % (ROW_BYTES / LINE), offset as usize % LINE);
        let (head, rest) = bytes.split_at(((LINE - skipped) % LINE).min(bytes.len()));
        let (lines, tail) = rest.as_chunks::<LINE>();
        let mut index = first;
        if !head.is_empty() {
            self.add_padded(index, skipped, head);
            index += 1;
        }
        let ahead = Lookahead::after(self.simd, bytes);
        for line in lines {
            ahead.fetch(self.simd, index - first);
            self.add(index, line);
            index += 1;
        }
        if !tail.is_empty() {
            self.add_padded(index, 0, tail);
            index += 1;
        }
        self.end_row(index - first);
    }

    #[inline(always)]
    fn add_padded(&mut self, index: usize, skipped: usize, bytes: &[u8]) {
        let mut padded = [0; LINE];
        padded[skipped..][..bytes.len()].copy_from_slice(bytes);
        self.add(index, &padded);
    }

    /// Must see the lines of a row in order.
    #[inline(always)]
    pub fn add(&mut self, index: usize, line: &[u8; LINE]) {
        let (simd, lanes) = (self.simd, S::u64s::LEN);
        // The masks let the compiler use its 32 × 32 → 64 bit multiplication.
        let low = u64::from(u32::MAX);
        let [even_keys, odd_keys] = &COLUMN_KEYS.0[index % COLUMN_KEYS.0.len()];
        for vector in 0..even_keys.len() / lanes {
            let at = vector * lanes;
            let pairs = S::u64s::from_bytes(S::u8s::from_slice(simd, &line[8 * at..][..8 * lanes]));
            let (even, odd) = (pairs & low, pairs >> 32);
            self.row_digest += even * (S::u64s::from_slice(simd, &even_keys[at..][..lanes]) & low)
                + odd * (S::u64s::from_slice(simd, &odd_keys[at..][..lanes]) & low);
            self.squares += even * even + odd * odd;
            self.sums = [self.sums[0] + pairs, self.sums[1] + odd];
            self.running_sums = [self.running_sums[0] + self.sums[0], self.running_sums[1] + self.sums[1]];
        }
    }

    #[inline(always)]
    pub fn end_row(&mut self, lines: usize) {
        self.digest += self.row_digest * keys::for_row(self.row()).digest;
        self.row_digest = S::u64s::splat(self.simd, 0);
        self.rows += 1;
        self.lines += lines as u64;
    }

    #[inline(always)]
    pub fn finish(self) -> Bits {
        let ([pairs, odd], [running_pairs, running_odd]) = (self.sums, self.running_sums);
        let (lanes, running) = (pairs - (odd << 32) + odd, running_pairs - (running_odd << 32) + running_odd);
        // Of n vectors, vector v entered the running sums n − v times, which gives Σ v · word with no
        // multiplication in the loop. Its lane k holds the words at positions width · v + 2k + 1 and + 2.
        let (sum, width) = (lanes.reduce_sum(), S::u32s::LEN as u64);
        let by_lane = lanes * S::u64s::from_fn(self.simd, |lane| 2 * lane as u64 + 1) + odd;
        let end = self.first_row * ROW as u64 + 16 * self.lines;
        Bits {
            digest: self.digest.reduce_sum(),
            sum,
            weighted: sum.wrapping_mul(end).wrapping_add((by_lane - running * width).reduce_sum()),
            squares: self.squares.reduce_sum(),
        }
    }
}
