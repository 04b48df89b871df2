//! Where a shard lies in its whole tensor. Keyed by their indices there, the shards' fingerprints add up to it.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{Dtype, Shape, element_count};

/// A shard's elements come in runs of `run`, and run `k` begins at the whole tensor's element `start + k * stride`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Placement {
    pub start: u64,
    pub run: u64,
    pub stride: u64,
}

/// What a rank holds of a larger tensor.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Part {
    pub whole: Shape,
    /// Without it, the shard is keyed by its own indices.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub at: Option<Placement>,
    /// Whether an earlier rank holds the same part.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_copy: bool,
    /// Whether it is a term of a sum over ranks, and no part of the elements.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_term: bool,
}

impl Placement {
    /// That of a tensor which is whole.
    pub(super) const WHOLE: Self = Self { start: 0, run: u64::MAX, stride: u64::MAX };

    /// The same for `count` elements, in units of which each has `factor`. Runs that touch become one.
    pub(super) fn in_units(self, count: u64, factor: usize) -> Self {
        let Self { start, run, stride } = self;
        let [start, run, stride] = [start, run, stride].map(|number| number.saturating_mul(factor as u64));
        match self.run == 0 || self.run >= count || self.run >= self.stride {
            true => Self { start, ..Self::WHOLE },
            false => Self { start, run, stride },
        }
    }

    pub(super) fn in_bytes(self, dtype: Dtype, bytes: usize) -> Self {
        self.in_units((bytes / dtype.size()) as u64, dtype.size())
    }

    /// The index in the whole tensor of the shard's unit `local`.
    pub(super) fn index(&self, local: u64) -> u64 {
        self.start.wrapping_add((local / self.run).wrapping_mul(self.stride)).wrapping_add(local % self.run)
    }

    /// Cuts a range of the shard's units where its runs end. Each piece comes with its index in the whole tensor.
    pub(super) fn runs(self, range: Range<usize>) -> impl Iterator<Item = (u64, Range<usize>)> {
        let (mut local, mut index) = (range.start, self.index(range.start as u64));
        let mut left_in_run = self.run - local as u64 % self.run;
        std::iter::from_fn(move || {
            let length = left_in_run.min((range.end - local) as u64) as usize;
            let piece = (index, local..local + length);
            (local, index) =
                (local + length, index.wrapping_add(left_in_run).wrapping_add(self.stride - self.run));
            left_in_run = self.run;
            (length > 0).then_some(piece)
        })
    }
}

impl Part {
    /// Whether a shard of this shape holds the whole tensor's element of this index.
    pub(crate) fn holds(&self, shape: &[u64], index: &[u64]) -> bool {
        let flat = index
            .iter()
            .zip(&self.whole)
            .fold(0u64, |flat, (at, size)| flat.wrapping_mul(*size).wrapping_add(*at));
        let count = element_count(shape);
        self.at.map(|at| at.in_units(count, 1)).is_some_and(|Placement { start, run, stride }| {
            flat.checked_sub(start).is_some_and(|offset| {
                offset % stride < run && offset / stride * run + offset % stride < count
            })
        })
    }
}
