//! One side's step as a list of whole tensors, which the stages rename, add up and leave out.

use std::borrow::Cow;

use crate::compare::evidence::Tensor;
use crate::fingerprint::Fingerprint;
use crate::log::{Phase, Role, Slot, Step};

pub type RoleKey<'a> = (Phase, Option<u32>, &'a Role);

pub fn role_key(slot: &Slot) -> RoleKey<'_> {
    (slot.phase, slot.microbatch, &slot.role)
}

#[derive(Default)]
pub struct Flat<'a> {
    pub tensors: Vec<Tensor<'a>>,
    pub roles: Vec<LoggedRole<'a>>,
    /// Each hyperparameter's name and value.
    pub settings: Vec<(Cow<'a, str>, &'a str)>,
}

/// What a log holds of a role as a whole.
pub struct LoggedRole<'a> {
    /// The slot that stands out most.
    pub peak: &'a Slot,
    /// The sum of its tensors under their names in the log, and their number.
    pub sum: Option<(Cow<'a, Fingerprint>, usize)>,
    /// Whether it has any NaN, and any infinity.
    pub non_finite: [bool; 2],
}

impl<'a> Flat<'a> {
    pub fn of(step: &'a Step) -> Self {
        let roles = step.layout.roles.iter().zip(&step.roles).map(|(members, role)| LoggedRole {
            peak: &step.layout.slots[role.peak],
            sum: Some((Cow::Borrowed(&role.fingerprint), members.len())),
            non_finite: non_finite(&role.fingerprint),
        });
        Self {
            tensors: (0..step.tags.len()).map(|slot| Tensor::of(step, slot, 0)).collect(),
            roles: roles.collect(),
            settings: settings_of(step).collect(),
        }
    }

    pub fn role(&self, slot: &Slot) -> Option<&LoggedRole<'a>> {
        self.roles.iter().find(|role| role_key(role.peak) == role_key(slot))
    }
}

pub fn non_finite(fingerprint: &Fingerprint) -> [bool; 2] {
    [fingerprint.values.nan > 0, fingerprint.values.infinite > 0]
}

pub fn settings_of(step: &Step) -> impl Iterator<Item = (Cow<'_, str>, &str)> {
    step.layout.settings.iter().zip(&step.settings).map(|(name, value)| (name.into(), value.as_str()))
}
