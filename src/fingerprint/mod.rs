//! Bytes in, fingerprint out. `docs/fingerprint.md` is the specification.

mod change;
mod cpu;
mod cuda;
mod distance;
mod dtype;
pub(crate) mod keys;
mod locate;
mod observation;
mod placement;
mod reader;
mod reference;
mod tensor;
#[cfg(test)]
mod tests;

pub(crate) use change::Change;
pub use change::{Followed, Subject};
pub use cuda::compiler::compile as compile_kernel;
pub(crate) use distance::Distance;
pub use dtype::Dtype;
pub(crate) use locate::{ChangedWord, locate};
pub use observation::Observation;
pub(crate) use observation::Outcome;
pub use placement::{Part, Placement};
pub use reader::{KernelUse, Reader, Reading, Round};
pub use tensor::{LiveTensor, Location, Shape, TensorView, element_count};

/// The number of sums in a sketch.
pub(crate) const BUCKETS: usize = 16;

/// Values of this magnitude and above are summed apart, so that a mask cannot drown the rest.
pub(crate) const LARGE: f64 = 8192.0;

/// What one pass over a tensor's bytes tells about it.
///
/// ```
/// use samerun::{Dtype, Fingerprint};
///
/// let bytes = |values: [f32; 2]| values.map(f32::to_le_bytes).concat();
/// let first = Fingerprint::of(Dtype::Float32, &bytes([3.0, 4.0]));
/// let swapped = Fingerprint::of(Dtype::Float32, &bytes([4.0, 3.0]));
/// assert!(!first.same_bits(&swapped));
/// assert!((first.norm() - 5.0).abs() < 1e-5);
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Fingerprint {
    pub(crate) bits: Bits,
    pub(crate) values: Values,
}

/// Sums over the raw 32-bit words, modulo 2^64. These alone decide equality.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Bits {
    pub digest: u64,
    pub sum: u64,
    pub weighted: u64,
    pub squares: u64,
}

/// Statistics over the finite values, and counts of the others.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Values {
    pub min: f64,
    pub max: f64,
    pub sum: f64,
    pub nan: u64,
    pub infinite: u64,
    pub ordinary: Band,
    pub large: Band,
}

/// The L2 norm and the sketch of the values on one side of [`LARGE`].
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Band {
    pub norm: f64,
    pub sketch: [f64; BUCKETS],
}

impl Fingerprint {
    /// Fingerprints a tensor's elements, given as little-endian bytes in row-major order.
    pub fn of(dtype: Dtype, bytes: &[u8]) -> Self {
        Self::in_threads(dtype, bytes, 1)
    }

    /// The same in every bit, from up to this many threads.
    pub fn in_threads(dtype: Dtype, bytes: &[u8], threads: usize) -> Self {
        cpu::fingerprint(fearless_simd::Level::new(), dtype, bytes, threads)
    }

    /// That of a shard, keyed by its indices in the whole tensor.
    pub fn of_shard(dtype: Dtype, bytes: &[u8], at: Placement, threads: usize) -> Self {
        cpu::of_shard(fearless_simd::Level::new(), dtype, bytes, at.in_bytes(dtype, bytes.len()), threads)
    }

    /// Adds another part of the same tensor.
    pub(crate) fn add(&mut self, part: &Self) {
        self.bits.add(&part.bits);
        self.values.add(&part.values);
    }

    /// The order-sensitive 64-bit digest.
    pub fn digest(&self) -> u64 {
        self.bits.digest
    }

    /// Whether two tensors hold the same bits, given that their dtypes and shapes agree.
    pub fn same_bits(&self, other: &Self) -> bool {
        self.bits == other.bits
    }

    /// The L2 norm of the finite values.
    pub fn norm(&self) -> f64 {
        self.values.norm()
    }

    /// The 24 bits that stand for this tensor on every step of a log.
    pub(crate) fn tag(&self) -> u32 {
        (keys::mix(self.bits.digest) >> 40) as u32
    }

    /// Adds a tensor to the fingerprint of a set, keyed by its name so that order does not matter.
    pub(crate) fn absorb(&mut self, name: &str, tensor: &Self) {
        let key = keys::for_name(name);
        self.bits.add(&Bits { digest: tensor.bits.digest.wrapping_mul(key.digest), ..tensor.bits });
        self.values.add(&Values {
            ordinary: tensor.values.ordinary.keyed(key.weight, key.turn),
            large: tensor.values.large.keyed(key.weight, key.turn),
            ..tensor.values
        });
    }

    /// Drops the digits that float32 arithmetic never had, so that a log need not store them.
    pub(crate) fn rounded_to_f32(mut self) -> Self {
        let values = &mut self.values;
        let bands = [&mut values.ordinary, &mut values.large];
        let sums = bands.into_iter().flat_map(|band| band.sketch.iter_mut().chain([&mut band.norm]));
        for value in sums.chain([&mut values.sum]) {
            if (*value as f32).is_normal() {
                *value = f64::from(*value as f32);
            }
        }
        self
    }
}

impl Bits {
    fn add(&mut self, other: &Self) {
        self.digest = self.digest.wrapping_add(other.digest);
        self.sum = self.sum.wrapping_add(other.sum);
        self.weighted = self.weighted.wrapping_add(other.weighted);
        self.squares = self.squares.wrapping_add(other.squares);
    }
}

impl Default for Values {
    fn default() -> Self {
        Self {
            min: f64::INFINITY,
            max: f64::NEG_INFINITY,
            sum: 0.0,
            nan: 0,
            infinite: 0,
            ordinary: Band::default(),
            large: Band::default(),
        }
    }
}

impl Values {
    pub fn norm(&self) -> f64 {
        libm::hypot(self.ordinary.norm, self.large.norm)
    }

    /// The largest finite magnitude, or 0 without any finite value.
    pub fn max_abs(&self) -> f64 {
        self.max.max(-self.min).max(0.0)
    }

    pub fn non_finite(&self) -> u64 {
        self.nan.saturating_add(self.infinite)
    }

    /// The mean of the finite ones among `count` values.
    pub fn mean(&self, count: u64) -> f64 {
        self.sum / count.saturating_sub(self.non_finite()) as f64
    }

    /// Values may cross [`LARGE`] by that, so they all count as ordinary afterwards.
    pub fn divide(&mut self, divisor: f64) {
        self.ordinary.add(&std::mem::take(&mut self.large));
        let band = &mut self.ordinary;
        for value in
            band.sketch.iter_mut().chain([&mut band.norm, &mut self.min, &mut self.max, &mut self.sum])
        {
            *value /= divisor;
        }
    }

    pub fn add(&mut self, other: &Self) {
        self.min = self.min.min(other.min);
        self.max = self.max.max(other.max);
        self.sum += other.sum;
        self.nan = self.nan.saturating_add(other.nan);
        self.infinite = self.infinite.saturating_add(other.infinite);
        self.ordinary.add(&other.ordinary);
        self.large.add(&other.large);
    }
}

impl Band {
    fn add(&mut self, other: &Self) {
        // Most tensors have no large values, and most are read in one part.
        let is_plain_sum = self.norm == 0.0 || other.norm == 0.0;
        self.norm = if is_plain_sum { self.norm + other.norm } else { libm::hypot(self.norm, other.norm) };
        for (sum, addend) in self.sketch.iter_mut().zip(other.sketch) {
            *sum += addend;
        }
    }

    fn keyed(&self, weight: f32, turn: usize) -> Self {
        Self {
            norm: self.norm,
            sketch: std::array::from_fn(|bucket| f64::from(weight) * self.sketch[bucket ^ turn]),
        }
    }
}
