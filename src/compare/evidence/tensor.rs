//! One tensor, as far as one side's log knows it.

use std::borrow::Cow;

use crate::fingerprint::Fingerprint;
use crate::log::{Slot, Step, element_count};

#[derive(Clone)]
pub struct Tensor<'a> {
    pub slot: Cow<'a, Slot>,
    pub shape: Cow<'a, [u64]>,
    /// That of the whole tensor, if this is a shard which is keyed by it.
    pub whole_shape: Option<&'a [u64]>,
    /// Tags do not add, so a sum of shards has one only on check steps.
    pub tag: Option<u32>,
    pub norm: Option<f64>,
    pub own: Option<Cow<'a, Fingerprint>>,
    /// Whether its elements are keyed by the same indices as on the other side.
    pub is_keyed: bool,
    /// Whether its values have been divided by a loss scale, which its bits still have.
    pub is_unscaled: bool,
    /// Its name in its log, if it is compared under another.
    pub logged_as: Option<String>,
    pub twins: Option<TwinNoise>,
    /// The first rank that holds it.
    pub rank: u32,
}

/// How far a calibration's twins were from a tensor, each as a relative size.
#[derive(Clone, Copy, Default)]
pub struct TwinNoise {
    pub norm: f64,
    pub role: f64,
    /// It is 0 between check steps.
    pub distance: f64,
}

impl<'a> Tensor<'a> {
    pub fn of(step: &'a Step, slot: usize, rank: u32) -> Self {
        let (layout, own) = (&step.layout, step.own_fingerprint(slot));
        let exact_norm = own.filter(|_| layout.slots[slot].dtype.needs_f64()).map(Fingerprint::norm);
        Self {
            slot: Cow::Borrowed(&layout.slots[slot]),
            shape: Cow::Borrowed(&step.shapes[slot]),
            whole_shape: layout.parts.get(&slot).filter(|part| part.at.is_some()).map(|part| &part.whole[..]),
            tag: Some(step.tags[slot]),
            norm: exact_norm.or_else(|| step.norm(slot).map(f64::from)),
            own: own.map(Cow::Borrowed),
            is_keyed: true,
            is_unscaled: false,
            logged_as: None,
            twins: step.calibration.as_ref().map(|noise| TwinNoise {
                norm: noise.norms[slot].size(),
                role: noise.roles[layout.role_of[slot]].size(),
                distance: noise.distances.get(slot).map_or(0.0, |noise| noise.size()),
            }),
            rank,
        }
    }

    pub fn count(&self) -> u64 {
        element_count(&self.shape)
    }

    /// The root mean square of its values.
    pub fn typical_magnitude(&self) -> Option<f64> {
        Some(self.norm? / (self.slot.value_count(&self.shape).max(1) as f64).sqrt())
    }

    pub fn is_constant(&self) -> bool {
        self.own.as_ref().is_some_and(|own| own.values.min == own.values.max)
    }

    /// Takes in another part of the same tensor.
    pub fn add(&mut self, part: &Self) {
        self.shape = vec![self.count().saturating_add(part.count())].into();
        self.norm = self.norm.zip(part.norm).map(|(own, other)| libm::hypot(own, other));
        self.own = self.own.take().zip(part.own.as_ref()).map(|(mut own, other)| {
            own.to_mut().add(other);
            own
        });
        self.tag = self.own.as_ref().map(|own| own.tag());
    }

    /// Whether the two hold the same values in some order, as far as sums without an index can tell.
    pub fn has_values_of(&self, other: &Self) -> bool {
        let Some((own, others)) = self.own.as_ref().zip(other.own.as_ref()) else { return false };
        let is_close = |a: f64, b: f64, scale: f64| (a - b).abs() <= 2e-6 * scale;
        // Smaller values share their words, and so change these sums with their order.
        let has_same_words = self.slot.dtype.size() < 4
            || (own.bits.sum, own.bits.squares) == (others.bits.sum, others.bits.squares);
        (self.count(), self.slot.dtype) == (other.count(), other.slot.dtype)
            && (own.values.min, own.values.max) == (others.values.min, others.values.max)
            && has_same_words
            && is_close(own.norm(), others.norm(), own.norm())
            && is_close(own.values.sum, others.values.sum, own.norm() * (self.count() as f64).sqrt())
    }
}
