//! One side's step as a list of whole tensors, which can be renamed and added up.

use std::collections::HashMap;

use crate::fingerprint::Fingerprint;
use crate::log::{Noise, Phase, Role, RoleSummary, Shape, Slot, Step, element_count};

pub type RoleKey = (Phase, Option<u32>, Role);

pub fn role_key(slot: &Slot) -> RoleKey {
    (slot.phase, slot.microbatch, slot.role.clone())
}

#[derive(Clone)]
pub struct Tensor {
    pub slot: Slot,
    pub shape: Shape,
    /// Tags do not add, so a sum of shards has one only on check steps.
    pub tag: Option<u32>,
    pub norm: Option<f64>,
    pub own: Option<Fingerprint>,
    /// Whether its elements are keyed by the same indices as on the other side.
    pub is_keyed: bool,
    /// The twins' noise in its norm, in its role and in its distance.
    pub noise: Option<[Option<Noise>; 3]>,
    /// The first rank that holds it.
    pub rank: u32,
}

#[derive(Clone, Default)]
pub struct Flat {
    pub tensors: Vec<Tensor>,
    /// The sum of each role whose tensors have their names in the log, with their number.
    pub sums: HashMap<RoleKey, (Fingerprint, usize)>,
    /// Each role's counts of NaN and of infinities, over all ranks.
    pub non_finite: HashMap<RoleKey, [u64; 2]>,
}

impl Tensor {
    pub fn of(step: &Step, slot: usize, rank: u32) -> Self {
        Self {
            slot: step.layout.slots[slot].clone(),
            shape: step.shapes[slot].clone(),
            tag: Some(step.tags[slot]),
            norm: match step.own_fingerprint(slot) {
                Some(own) if step.layout.slots[slot].dtype.needs_f64() => Some(own.norm()),
                _ => step.norm(slot).map(f64::from),
            },
            own: step.own_fingerprint(slot).copied(),
            is_keyed: true,
            noise: step.calibration.as_ref().map(|noise| {
                [noise.norms.get(slot), noise.roles.get(step.layout.role_of[slot]), noise.distances.get(slot)]
                    .map(Option::<&Noise>::copied)
            }),
            rank,
        }
    }

    pub fn count(&self) -> u64 {
        element_count(&self.shape)
    }

    pub fn is_constant(&self) -> bool {
        self.own.is_some_and(|own| own.values.min == own.values.max)
    }

    /// Takes in another part of the same tensor.
    pub fn add(&mut self, part: &Self) {
        self.shape = vec![self.count().saturating_add(part.count())];
        self.norm = self.norm.zip(part.norm).map(|(own, other)| libm::hypot(own, other));
        self.own = self.own.zip(part.own).map(|(mut own, other)| {
            own.add(&other);
            own
        });
        self.tag = self.own.map(|own| own.tag());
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

impl Flat {
    pub fn of(step: &Step) -> Self {
        let roles = step.layout.roles.iter().zip(&step.roles);
        Self {
            tensors: (0..step.tags.len()).map(|slot| Tensor::of(step, slot, 0)).collect(),
            sums: roles
                .map(|(members, role)| {
                    (role_key(&step.layout.slots[members[0]]), (role.fingerprint, members.len()))
                })
                .collect(),
            non_finite: count_non_finite(std::slice::from_ref(step)),
        }
    }
}

pub fn count_non_finite(steps: &[Step]) -> HashMap<RoleKey, [u64; 2]> {
    let mut counts = HashMap::<_, [u64; 2]>::new();
    for step in steps {
        for RoleSummary { fingerprint, peak, .. } in
            step.roles.iter().filter(|role| role.fingerprint.values.non_finite() > 0)
        {
            let [nan, infinite] = counts.entry(role_key(&step.layout.slots[*peak])).or_default();
            (*nan, *infinite) = (
                nan.saturating_add(fingerprint.values.nan),
                infinite.saturating_add(fingerprint.values.infinite),
            );
        }
    }
    counts
}
