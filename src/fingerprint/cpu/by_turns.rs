//! The values of a whole row, in few registers, for all that the fused loops do not take.
//!
//! Columns a quarter of a row apart share their bucket, so the four go into the sketch together.

use fearless_simd::{f32x16, prelude::*};

use super::decode::even_and_odd_bfloat16;
use super::values::{COLUMN_WEIGHTS, VectorSums, WEIGHTS_APART, place_apart};
use crate::fingerprint::keys::{self, ROW};

const QUARTER: usize = ROW / 4;

#[inline(always)]
pub fn float32<S: Simd>(simd: S, total: &mut VectorSums<S>, row: u64, values: &[f32; ROW]) {
    let (mut sums, key) = (Statistics::new(simd), keys::for_row(row));
    for vector in 0..QUARTER / S::f32s::LEN {
        let column = vector * S::f32s::LEN;
        let values @ [a, b, c, d] = quarters(simd, values, column);
        sums.bound(a.min(b).min(c.min(d)), a.max(b).max(c.max(d)));
        sums.add(values);
        let weights = quarters(simd, COLUMN_WEIGHTS.0.as_flattened(), column);
        total.add_to_sketch(key, column, dot::<S>(values, weights));
    }
    sums.add_to(simd, total);
}

#[inline(always)]
pub fn bfloat16<S: Simd>(simd: S, total: &mut VectorSums<S>, row: u64, bytes: &[u8; 2 * ROW]) {
    let (mut sums, key) = (Statistics::new(simd), keys::for_row(row));
    // Whatever their signs, the least and the largest value are among these three, which need no widening.
    let mut least = S::u8s::from_slice(simd, &bytes[..S::u8s::LEN]).bitcast::<S::u16s>();
    let (mut largest, mut largest_signed) = (least, least.bitcast::<S::i16s>());
    for vector in 0..QUARTER / S::u16s::LEN {
        let column = vector * S::u16s::LEN;
        let [mut even, mut odd] = [[S::f32s::splat(simd, 0.0); 4]; 2];
        for quarter in 0..4 {
            let raw = S::u8s::from_slice(simd, &bytes[2 * (quarter * QUARTER + column)..][..S::u8s::LEN]);
            (least, largest) = (least.min(raw.bitcast::<S::u16s>()), largest.max(raw.bitcast::<S::u16s>()));
            largest_signed = largest_signed.max(raw.bitcast::<S::i16s>());
            [even[quarter], odd[quarter]] = even_and_odd_bfloat16(raw.bitcast());
        }
        sums.add(even);
        sums.add(odd);
        let weights = WEIGHTS_APART.0.as_flattened();
        let (first, second) = dot::<S>(even, quarters(simd, weights, place_apart(column)))
            .interleave(dot::<S>(odd, quarters(simd, weights, place_apart(column + 1))));
        total.add_to_sketch(key, column, first);
        total.add_to_sketch(key, column + S::f32s::LEN, second);
    }
    for extreme in [least, largest, largest_signed.bitcast()] {
        let [even, odd]: [S::f32s; 2] = even_and_odd_bfloat16(extreme.bitcast());
        sums.bound(even.min(odd), even.max(odd));
    }
    sums.add_to(simd, total);
}

#[inline(always)]
fn quarters<S: Simd>(simd: S, row: &[f32], column: usize) -> [S::f32s; 4] {
    let mut vectors = [S::f32s::splat(simd, 0.0); 4];
    for (quarter, vector) in vectors.iter_mut().enumerate() {
        *vector = S::f32s::from_slice(simd, &row[quarter * QUARTER + column..][..S::f32s::LEN]);
    }
    vectors
}

#[inline(always)]
fn dot<S: Simd>([a, b, c, d]: [S::f32s; 4], factors: [S::f32s; 4]) -> S::f32s {
    d.mul_add(factors[3], c.mul_add(factors[2], b.mul_add(factors[1], a * factors[0])))
}

struct Statistics<S: Simd> {
    min: S::f32s,
    max: S::f32s,
    sum: S::f32s,
    squares: S::f32s,
}

impl<S: Simd> Statistics<S> {
    #[inline(always)]
    fn new(simd: S) -> Self {
        let (zero, infinity) = (S::f32s::splat(simd, 0.0), S::f32s::splat(simd, f32::INFINITY));
        Self { min: infinity, max: -infinity, sum: zero, squares: zero }
    }

    #[inline(always)]
    fn bound(&mut self, min: S::f32s, max: S::f32s) {
        (self.min, self.max) = (self.min.min(min), self.max.max(max));
    }

    #[inline(always)]
    fn add(&mut self, values @ [a, b, c, d]: [S::f32s; 4]) {
        self.sum += (a + b) + (c + d);
        self.squares += dot::<S>(values, values);
    }

    #[inline(always)]
    fn add_to(self, simd: S, total: &mut VectorSums<S>) {
        total.bound(padded(simd, self.min, f32::INFINITY), padded(simd, self.max, f32::NEG_INFINITY));
        total.add_sums(padded(simd, self.sum, 0.0), padded(simd, self.squares, 0.0));
    }
}

#[inline(always)]
fn padded<S: Simd>(simd: S, vector: S::f32s, padding: f32) -> f32x16<S> {
    let mut wide = f32x16::splat(simd, padding);
    vector.store_slice(&mut wide.as_mut_slice()[..S::f32s::LEN]);
    wide
}
