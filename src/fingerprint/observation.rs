//! What is kept of a tensor. That of a GPU's tensor arrives only after its step has ended.

use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, ensure};
use smallvec::SmallVec;

use super::{Change, Dtype, Fingerprint, Part, TensorView, element_count};

#[derive(Clone)]
pub struct Observation(Arc<Inner>);

struct Inner {
    dtype: Dtype,
    shape: SmallVec<[u64; 5]>,
    part: Option<Box<Part>>,
    outcome: OnceLock<Outcome>,
}

pub(crate) struct Outcome {
    pub fingerprint: Fingerprint,
    /// All zeros unless the tensor was followed.
    pub change: Change,
}

impl Outcome {
    fn new(dtype: Dtype, exact: Fingerprint, change: Change) -> Self {
        Self { fingerprint: if dtype.needs_f64() { exact } else { exact.rounded_to_f32() }, change }
    }
}

impl Observation {
    /// Reads the tensor at once, on this thread.
    pub fn of(tensor: TensorView) -> Result<Self> {
        tensor.check()?;
        Ok(Self::known(tensor, None, Fingerprint::of(tensor.dtype, tensor.bytes), Change::default()))
    }

    pub(super) fn known(tensor: TensorView, part: Option<&Part>, exact: Fingerprint, change: Change) -> Self {
        let outcome = Outcome::new(tensor.dtype, exact, change).into();
        Self(Arc::new(Inner {
            dtype: tensor.dtype,
            shape: tensor.shape.into(),
            part: part.cloned().map(Box::new),
            outcome,
        }))
    }

    pub(super) fn awaited(dtype: Dtype, shape: &[u64], part: Option<&Part>) -> Self {
        Self(Arc::new(Inner {
            dtype,
            shape: shape.into(),
            part: part.cloned().map(Box::new),
            outcome: OnceLock::new(),
        }))
    }

    pub(super) fn settle(&self, exact: Fingerprint, change: Change) {
        _ = self.0.outcome.set(Outcome::new(self.dtype(), exact, change));
    }

    pub(crate) fn dtype(&self) -> Dtype {
        self.0.dtype
    }

    pub(crate) fn shape(&self) -> &[u64] {
        &self.0.shape
    }

    pub(crate) fn part(&self) -> Option<&Part> {
        self.0.part.as_deref()
    }

    pub fn has_arrived(&self) -> bool {
        self.0.outcome.get().is_some()
    }

    pub(crate) fn outcome(&self) -> Result<&Outcome> {
        self.0.outcome.get().context("internal error, please report it: a device's fingerprint never arrived")
    }

    /// The digest, and how many values are NaN and how many infinite.
    pub fn summary(&self) -> Result<(u64, u64, u64)> {
        let Fingerprint { bits, values } = &self.outcome()?.fingerprint;
        Ok((bits.digest, values.nan, values.infinite))
    }

    pub fn norm(&self) -> Result<f64> {
        Ok(self.outcome()?.fingerprint.norm())
    }

    /// One number for these tensors, whatever their order. Those of two lists add up.
    pub fn sum_of_samples(samples: &[Self]) -> Result<u64> {
        samples.iter().try_fold(0u64, |sum, seen| Ok(sum.wrapping_add(super::keys::mix(seen.summary()?.0))))
    }

    /// Whether the two tensors were the same.
    pub fn same_bits(&self, other: &Self) -> Result<bool> {
        Ok(self.outcome()?.fingerprint.same_bits(&other.outcome()?.fingerprint))
    }

    /// An estimate of the relative L2 distance of the `other` from this one.
    pub fn distance(&self, other: &Self) -> Result<f64> {
        Ok(super::Distance::between(
            &self.outcome()?.fingerprint.values,
            &other.outcome()?.fingerprint.values,
        )
        .relative())
    }

    /// The value of a tensor that has just one. So a loss leaves its GPU with the step's other results.
    pub fn number(&self) -> Result<f64> {
        let dtype = self.dtype();
        ensure!(
            element_count(self.shape()) == 1 && dtype == dtype.real(),
            "internal error, please report it: {dtype}{:?} is no single real number",
            self.shape()
        );
        // The value has at most two words, and the second counts twice in the weighted sum.
        let bits = self.outcome()?.fingerprint.bits;
        let high = bits.weighted.wrapping_sub(bits.sum);
        Ok(dtype.decode(high << 32 | bits.sum.wrapping_sub(high)))
    }
}
