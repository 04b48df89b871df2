//! The statistics and the sketch of float64 values, of which a widened run has nothing else.

use super::values::{COLUMN_WEIGHTS, carefully};
use crate::fingerprint::keys::{self, ROW};
use crate::fingerprint::{BUCKETS, Band, Dtype, LARGE, Values};

/// The squares of values whose largest magnitude is below this would underflow.
const TINY: f64 = 1e-140;

/// Part of one row. `column` is a multiple of the number of buckets.
///
/// The loops are over arrays of a fixed length, which the compiler turns into vectors.
#[inline(always)]
pub fn of_row(dtype: Dtype, row: u64, column: usize, bytes: &[u8]) -> Values {
    let (vectors, rest) = bytes.as_chunks::<{ 8 * BUCKETS }>();
    let (mut min, mut max) = ([f64::INFINITY; BUCKETS], [f64::NEG_INFINITY; BUCKETS]);
    let (mut sum, mut squares) = ([0.0; BUCKETS], [0.0; BUCKETS]);
    // Every 16th vector has the same turn.
    let mut weighted = [[0.0; BUCKETS]; BUCKETS];
    for (index, vector) in (column / BUCKETS..).zip(vectors) {
        let (weights, turned) = (&COLUMN_WEIGHTS.0[index % (ROW / BUCKETS)], &mut weighted[index % BUCKETS]);
        for (lane, raw) in vector.as_chunks().0.iter().enumerate() {
            let value = f64::from_le_bytes(*raw);
            min[lane] = if value < min[lane] { value } else { min[lane] };
            max[lane] = if value > max[lane] { value } else { max[lane] };
            sum[lane] += value;
            squares[lane] += value * value;
            turned[lane] += value * f64::from(weights[lane]);
        }
    }
    let (min, max) =
        (min.into_iter().fold(f64::INFINITY, f64::min), max.into_iter().fold(f64::NEG_INFINITY, f64::max));
    let (sum, peak) = (sum.iter().sum::<f64>(), max.max(-min));
    if sum.is_nan() || peak >= LARGE || (peak < TINY && peak != 0.0) {
        return carefully(dtype, row, column, bytes);
    }
    let (key, mut sketch) = (keys::for_row(row), [0.0; BUCKETS]);
    unrolled!(for index in [0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15] {
        for lane in 0..BUCKETS {
            sketch[lane] += weighted[index][lane ^ keys::TURNS[index]];
        }
    });
    let sketch = std::array::from_fn(|bucket| f64::from(key.weight) * sketch[(bucket ^ key.turn) % BUCKETS]);
    let ordinary = Band { norm: squares.iter().sum::<f64>().sqrt(), sketch };
    let mut values = Values { min, max, sum, ordinary, ..Values::default() };
    if !rest.is_empty() {
        values.add(&carefully(dtype, row, column + vectors.len() * BUCKETS, rest));
    }
    values
}
