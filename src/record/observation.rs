//! What is kept of a tensor. That of a GPU's arrives only when the step ends.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result};

use super::TensorView;
use super::history::Sums;
use crate::fingerprint::{Dtype, Fingerprint};
use crate::log::Shape;

/// For the whole process, as PyTorch's own count is.
static THREADS: AtomicUsize = AtomicUsize::new(1);

/// Lets large tensors be read by as many threads as the run itself has.
pub fn use_threads(count: usize) {
    THREADS.store(count, Ordering::Relaxed);
}

#[derive(Clone)]
pub struct Observation(Arc<Inner>);

struct Inner {
    dtype: Dtype,
    shape: Shape,
    outcome: OnceLock<Outcome>,
}

pub(super) struct Outcome {
    pub fingerprint: Fingerprint,
    /// Against the previous step, where that is kept.
    pub change: Sums,
}

impl Observation {
    /// Reads the tensor once.
    pub fn of(tensor: TensorView) -> Result<Self> {
        Self::with_change(tensor, Sums::default)
    }

    pub(super) fn with_change(tensor: TensorView, change: impl FnOnce() -> Sums) -> Result<Self> {
        tensor.check()?;
        let observation = Self::awaited(tensor.dtype, tensor.shape.into());
        let fingerprint =
            Fingerprint::in_threads(tensor.dtype, tensor.bytes, THREADS.load(Ordering::Relaxed));
        observation.settle(fingerprint, change());
        Ok(observation)
    }

    /// Of a tensor that a device is still reading.
    pub fn awaited(dtype: Dtype, shape: Shape) -> Self {
        Self(Arc::new(Inner { dtype, shape, outcome: OnceLock::new() }))
    }

    pub(super) fn settle(&self, exact: Fingerprint, change: Sums) {
        let fingerprint = if self.dtype().needs_f64() { exact } else { exact.rounded_to_f32() };
        _ = self.0.outcome.set(Outcome { fingerprint, change });
    }

    pub(super) fn dtype(&self) -> Dtype {
        self.0.dtype
    }

    pub(super) fn shape(&self) -> &Shape {
        &self.0.shape
    }

    pub(super) fn outcome(&self) -> Result<&Outcome> {
        self.0.outcome.get().context("internal error, please report it: a device's fingerprint never arrived")
    }

    /// The digest, and how many values are NaN and how many infinite.
    pub fn summary(&self) -> Result<(u64, u64, u64)> {
        let Fingerprint { bits, values } = &self.outcome()?.fingerprint;
        Ok((bits.digest, values.nan, values.infinite))
    }

    /// Whether the two tensors were the same.
    pub fn same_bits(&self, other: &Self) -> Result<bool> {
        Ok(self.outcome()?.fingerprint.same_bits(&other.outcome()?.fingerprint))
    }
}
