//! The definition of the fingerprint, written to be read. Every faster path must equal it.

use super::dtype::little_endian;
use super::{Band, Dtype, Fingerprint, LARGE, Values, keys};

impl Fingerprint {
    /// [`Fingerprint::of`], computed one element at a time.
    #[doc(hidden)]
    pub fn reference(dtype: Dtype, bytes: &[u8]) -> Self {
        let Self { mut bits, mut values } = Self::default();

        for (index, word) in (0..).zip(bytes.chunks(4).map(little_endian)) {
            let (key, _, _) = keys::for_index(index);
            bits.digest = bits.digest.wrapping_add(key.wrapping_mul(word));
            bits.sum = bits.sum.wrapping_add(word);
            bits.weighted = bits.weighted.wrapping_add(word.wrapping_mul(index + 1));
            bits.squares = bits.squares.wrapping_add(word * word);
        }

        for (index, value) in (0..).zip(dtype.values(bytes)) {
            if value.is_nan() {
                values.nan += 1;
            } else if value.is_infinite() {
                values.infinite += 1;
            } else {
                values.min = values.min.min(value);
                values.max = values.max.max(value);
                values.sum += value;
                let band = if value.abs() < LARGE { &mut values.ordinary } else { &mut values.large };
                let (_, weight, bucket) = keys::for_index(index);
                band.norm = libm::hypot(band.norm, value);
                band.sketch[bucket] += weight * value;
            }
        }

        Self { bits, values }
    }

    /// Whether this equals the reference's fingerprint of `count` values: within rounding in the sums of
    /// floats, and exactly in the rest.
    pub(crate) fn agrees_with(&self, reference: &Self, count: usize) -> bool {
        let (own, right) = (&self.values, &reference.values);
        let exact = |values: &Values| (values.min, values.max, values.nan, values.infinite);
        let close = |a: f64, b: f64, scale: f64| {
            (a - b).abs() <= 2e-6 * scale || !scale.is_finite() || !b.is_finite()
        };
        let agree = |own: &Band, right: &Band| {
            close(own.norm, right.norm, right.norm)
                && own.sketch.iter().zip(right.sketch).all(|(&a, b)| close(a, b, right.norm))
        };
        (self.bits, exact(own)) == (reference.bits, exact(right))
            && close(own.sum, right.sum, right.norm() * (count as f64).sqrt())
            && agree(&own.ordinary, &right.ordinary)
            && agree(&own.large, &right.large)
    }
}
