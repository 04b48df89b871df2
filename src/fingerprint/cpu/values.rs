//! The statistics and the sketch: in float32 vectors where that is safe, else in float64.

use fearless_simd::{f32x16, prelude::*};

use super::{by_turns, decode};
use crate::fingerprint::keys::{self, Key, ROW};
use crate::fingerprint::{BUCKETS, Band, Dtype, LARGE, Values};

/// The squares of a block whose largest magnitude is below this would underflow in float32.
const TINY: f32 = 1e-17;

#[repr(align(64))]
pub struct ColumnWeights(pub [[f32; BUCKETS]; ROW / BUCKETS]);

pub static COLUMN_WEIGHTS: ColumnWeights = {
    let mut weights = [[0.0; BUCKETS]; ROW / BUCKETS];
    let mut column = 0;
    while column < ROW {
        weights[column / BUCKETS][column % BUCKETS] = keys::for_column(column).weight;
        column += 1;
    }
    ColumnWeights(weights)
};

/// The same with the even columns of each two vectors in the first, and the odd ones in the second.
pub static WEIGHTS_APART: ColumnWeights = {
    let mut weights = [[0.0; BUCKETS]; ROW / BUCKETS];
    let mut column = 0;
    while column < ROW {
        let place = place_apart(column);
        weights[place / BUCKETS][place % BUCKETS] = keys::for_column(column).weight;
        column += 1;
    }
    ColumnWeights(weights)
};

/// Where a column's weight lies in [`WEIGHTS_APART`].
#[inline(always)]
pub const fn place_apart(column: usize) -> usize {
    column / 32 * 32 + column % 2 * 16 + column % 32 / 2
}

/// Sums over the whole vectors of a block, made on the bet that all its values are ordinary.
pub struct VectorSums<S: Simd> {
    simd: S,
    min: f32x16<S>,
    max: f32x16<S>,
    sum: f32x16<S>,
    squares: f32x16<S>,
    /// Lane `lane` of `sketch[turn]` belongs to bucket `turn ^ lane`.
    sketch: [f32x16<S>; BUCKETS],
}

/// The same over one row, small enough for the registers of AVX-512.
pub struct RowSums<S: Simd> {
    min: f32x16<S>,
    max: f32x16<S>,
    sum: f32x16<S>,
    squares: f32x16<S>,
    /// Every 16th vector has the same turn.
    weighted: [f32x16<S>; BUCKETS],
}

impl<S: Simd> RowSums<S> {
    #[inline(always)]
    pub fn add(&mut self, index: usize, values: f32x16<S>) {
        (self.min, self.max) = (self.min.min(values), self.max.max(values));
        self.add_weighted(&COLUMN_WEIGHTS, index, values);
    }

    /// Two vectors, given as their even and their odd columns. The row must end [`Self::interleaved`],
    /// and its extremes are left to [`VectorSums::bound`].
    #[inline(always)]
    pub fn add_apart(&mut self, pair: usize, [even, odd]: [f32x16<S>; 2]) {
        self.add_weighted(&WEIGHTS_APART, 2 * pair, even);
        self.add_weighted(&WEIGHTS_APART, 2 * pair + 1, odd);
    }

    #[inline(always)]
    pub fn interleaved(mut self) -> Self {
        for [even, odd] in self.weighted.as_chunks_mut().0 {
            (*even, *odd) = even.interleave(*odd);
        }
        self
    }

    #[inline(always)]
    fn add_weighted(&mut self, weights: &ColumnWeights, index: usize, values: f32x16<S>) {
        let weights = f32x16::from_slice(values.simd, &weights.0[index % weights.0.len()]);
        self.sum += values;
        self.squares = values.mul_add(values, self.squares);
        self.weighted[index % BUCKETS] = values.mul_add(weights, self.weighted[index % BUCKETS]);
    }
}

impl<S: Simd> VectorSums<S> {
    #[inline(always)]
    pub fn new(simd: S) -> Self {
        let zero = f32x16::splat(simd, 0.0);
        Self {
            simd,
            min: f32x16::splat(simd, f32::INFINITY),
            max: f32x16::splat(simd, f32::NEG_INFINITY),
            sum: zero,
            squares: zero,
            sketch: [zero; BUCKETS],
        }
    }

    /// A row of any dtype, or the start of one.
    #[inline(always)]
    pub fn add_row(&mut self, dtype: Dtype, row: u64, bytes: &[u8], scratch: &mut Option<[f32; ROW]>) {
        if dtype.needs_f64() {
            return;
        }
        if let (Dtype::Bfloat16, Ok(whole)) = (dtype, bytes.try_into()) {
            return by_turns::bfloat16(self.simd, self, row, whole);
        }
        let values = decode::to_f32(dtype, bytes, scratch.get_or_insert([0.0; ROW]));
        if let Ok(whole) = values.try_into() {
            return by_turns::float32(self.simd, self, row, whole);
        }
        let mut sums = self.start_row();
        for (index, vector) in values.as_chunks::<BUCKETS>().0.iter().enumerate() {
            sums.add(index, f32x16::from_slice(self.simd, vector));
        }
        self.end_row(row, sums);
    }

    /// Whole vectors of one row, from its vector `first` on.
    #[inline(always)]
    pub fn add_vectors(&mut self, row: u64, first: usize, vectors: &[[f32; BUCKETS]]) {
        let (key, zero) = (keys::for_row(row), f32x16::splat(self.simd, 0.0));
        let (mut min, mut max, mut sum, mut squares) = (self.min, self.max, zero, zero);
        for (index, vector) in (first..).zip(vectors) {
            let values = f32x16::from_slice(self.simd, vector);
            let weights = f32x16::from_slice(self.simd, &COLUMN_WEIGHTS.0[index % COLUMN_WEIGHTS.0.len()]);
            (min, max) = (min.min(values), max.max(values));
            sum += values;
            squares = values.mul_add(values, squares);
            let total = &mut self.sketch[(keys::TURNS[index % BUCKETS] ^ key.turn) % BUCKETS];
            *total = values.mul_add(weights * key.weight, *total);
        }
        (self.min, self.max) = (min, max);
        self.add_sums(sum, squares);
    }

    #[inline(always)]
    pub fn start_row(&self) -> RowSums<S> {
        let zero = f32x16::splat(self.simd, 0.0);
        RowSums { min: self.min, max: self.max, sum: zero, squares: zero, weighted: [zero; BUCKETS] }
    }

    #[inline(always)]
    pub fn end_row(&mut self, row: u64, sums: RowSums<S>) {
        let key = keys::for_row(row);
        for (weighted, turn) in sums.weighted.into_iter().zip(keys::TURNS) {
            let total = &mut self.sketch[(turn ^ key.turn) % BUCKETS];
            *total = weighted.mul_add(f32x16::splat(self.simd, key.weight), *total);
        }
        (self.min, self.max) = (sums.min, sums.max);
        self.add_sums(sums.sum, sums.squares);
    }

    /// `weighted` starts at `column`, and lacks only the weight of its row's key.
    #[inline(always)]
    pub fn add_to_sketch(&mut self, key: Key, column: usize, weighted: S::f32s) {
        let turn = (keys::TURNS[column / BUCKETS] ^ key.turn) % BUCKETS;
        let lanes = &mut self.sketch[turn].as_mut_slice()[column % BUCKETS..][..S::f32s::LEN];
        weighted.mul_add(key.weight, S::f32s::from_slice(self.simd, lanes)).store_slice(lanes);
    }

    #[inline(always)]
    pub fn add_sums(&mut self, sum: f32x16<S>, squares: f32x16<S>) {
        self.sum += sum;
        self.squares += squares;
    }

    #[inline(always)]
    pub fn bound(&mut self, min: f32x16<S>, max: f32x16<S>) {
        (self.min, self.max) = (self.min.min(min), self.max.max(max));
    }

    /// The block's values, or nothing if the bet was lost.
    #[inline(always)]
    pub fn finish(self, dtype: Dtype, first_row: u64, block: &[u8]) -> Option<Values> {
        let (min, max, sum) = (self.min.reduce_min(), self.max.reduce_max(), self.sum.reduce_sum());
        let peak = max.max(-min);
        if dtype.needs_f64() || sum.is_nan() || peak >= LARGE as f32 || (peak < TINY && peak != 0.0) {
            return None;
        }
        let mut turned = self.sketch;
        undo_turn::<_, 8>(&mut turned);
        undo_turn::<_, 4>(&mut turned);
        undo_turn::<_, 2>(&mut turned);
        undo_turn::<_, 1>(&mut turned);
        let sketch = std::array::from_fn(|bucket| turned[0].as_slice()[bucket].into());
        let mut values = Values {
            min: min.into(),
            max: max.into(),
            sum: sum.into(),
            ordinary: Band { norm: f64::from(self.squares.reduce_sum()).sqrt(), sketch },
            ..Values::default()
        };
        let size = dtype.real().size();
        let done = block.len() / (BUCKETS * size) * BUCKETS;
        if done * size < block.len() {
            values.add(&carefully(dtype, first_row + (done / ROW) as u64, done % ROW, &block[done * size..]));
        }
        Some(values)
    }
}

/// Adds the sums whose turn has this highest bit to those whose turn lacks it.
#[inline(always)]
fn undo_turn<S: Simd, const BIT: usize>(sums: &mut [f32x16<S>; BUCKETS]) {
    for turn in 0..BIT {
        let other = sums[turn + BIT];
        sums[turn] += f32x16::from_fn(other.simd, |lane| other.as_slice()[lane ^ BIT]);
    }
}

/// Part of one row, in float64 and with no assumption about its values.
pub fn carefully(dtype: Dtype, row: u64, first_column: usize, bytes: &[u8]) -> Values {
    let mut values = Values::default();
    // Squares are summed relative to each band's peak: float64 values can overflow them too.
    let mut peaks = [0.0f64; 2];
    let band_of = |value: f64| usize::from(value.abs() >= LARGE);
    for value in dtype.values(bytes) {
        if value.is_finite() {
            peaks[band_of(value)] = peaks[band_of(value)].max(value.abs());
            values.min = values.min.min(value);
            values.max = values.max.max(value);
            values.sum += value;
        } else {
            values.nan += u64::from(value.is_nan());
            values.infinite += u64::from(value.is_infinite());
        }
    }
    let key = keys::for_row(row);
    let mut bands = [Band::default(); 2];
    for (column, value) in (first_column..).zip(dtype.values(bytes)) {
        if value.is_finite() && value != 0.0 {
            let (vector, lane) = (column / BUCKETS, column % BUCKETS);
            let weight = f64::from(key.weight) * f64::from(COLUMN_WEIGHTS.0[vector][lane]);
            let band = &mut bands[band_of(value)];
            band.sketch[keys::TURNS[vector % BUCKETS] ^ lane ^ key.turn] += weight * value;
            band.norm += (value / peaks[band_of(value)]).powi(2);
        }
    }
    for (band, peak) in bands.iter_mut().zip(peaks) {
        band.norm = band.norm.sqrt() * peak;
    }
    [values.ordinary, values.large] = bands;
    values
}
