//! A step of a light log: one digest for each kind of tensor, whatever the size of the model.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD as BASE64;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::{Guarded, Layout, Number, Phase, Role, Slot, Step};
use crate::fingerprint::{Dtype, Fingerprint};

const SKIPPED: &str = "skipped_for_overflow";

/// In the order in which a step comes by them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SumKind {
    Inputs,
    Added,
    Losses,
    /// The hyperparameters.
    Settings,
    /// Those that the optimizer received.
    Gradients,
    Parameters,
    Buffers,
}

/// A step that was left out on purpose has none.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sums {
    pub step: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub loss: Option<Number>,
    #[serde(default, rename = "final", skip_serializing_if = "std::ops::Not::not")]
    pub is_final: bool,
    /// Whether a loss scaler has skipped the step.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub overflow: bool,
    pub sums: BTreeMap<SumKind, Sum>,
    /// Only a guard's fault is kept.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub guard: Option<Box<Guarded>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Sum {
    pub digest: u64,
    pub norm: f32,
    largest: f32,
    /// They stop at the largest count that fits.
    nan: u8,
    infinite: u8,
}

impl SumKind {
    fn of(role: &Role) -> Option<Self> {
        Some(match role {
            Role::Input => Self::Inputs,
            Role::Custom => Self::Added,
            Role::Loss => Self::Losses,
            Role::ReceivedGradient => Self::Gradients,
            Role::Parameter => Self::Parameters,
            Role::Buffer => Self::Buffers,
            _ => return None,
        })
    }

    /// The place of this sum in a step, as if it were one tensor.
    pub fn slot(self, step: &Sums) -> Slot {
        let (name, phase, role) = match self {
            Self::Inputs => ("inputs", Phase::Data, Role::Input),
            Self::Added => ("added", Phase::Forward, Role::Custom),
            Self::Losses => ("losses", Phase::Loss, Role::Loss),
            Self::Settings => ("settings", Phase::Optimizer, Role::Custom),
            Self::Gradients => ("gradients", Phase::Optimizer, Role::ReceivedGradient),
            Self::Parameters => ("parameters", Phase::Optimizer, Role::Parameter),
            Self::Buffers => ("buffers", Phase::Buffers, Role::Buffer),
        };
        let phase = match step.step {
            _ if step.is_final => Phase::Final,
            0 => Phase::Init,
            _ => phase,
        };
        Slot {
            name: name.into(),
            phase,
            role,
            microbatch: None,
            group: "other".into(),
            dtype: Dtype::Float32,
        }
    }
}

impl Sums {
    /// A step of a full log gives the same sums as one that was recorded lightly.
    pub fn of(step: &Step) -> Self {
        if let Some(sums) = &step.sums {
            return (**sums).clone();
        }
        let mut sums = BTreeMap::<_, Sum>::new();
        for role in &step.roles {
            let slot = &step.layout.slots[role.peak];
            if let Some(kind) = SumKind::of(&slot.role) {
                sums.entry(kind).or_default().add(&role.fingerprint, slot.microbatch.unwrap_or(0));
            }
        }
        if !step.settings.is_empty() {
            let mut hash = Sha256::new();
            for (name, value) in step.layout.settings.iter().zip(&step.settings) {
                [name, "=", value, "\n"].iter().for_each(|part| hash.update(part));
            }
            let digest = hash.finalize().first_chunk().copied().map_or(0, u64::from_le_bytes);
            sums.insert(SumKind::Settings, Sum { digest, ..Sum::default() });
        }
        Self {
            step: step.number,
            loss: step.loss,
            is_final: step.is_final(),
            overflow: step.was_skipped(),
            sums,
            guard: step.guarded.clone().filter(|guarded| guarded.mismatch.is_some()),
        }
    }

    /// A step in which each sum stands as one tensor.
    pub fn into_step(self) -> Result<Step> {
        let tensors = || self.sums.iter().filter(|(kind, _)| **kind != SumKind::Settings);
        let slots: Vec<_> = tensors().map(|(kind, _)| kind.slot(&self)).collect();
        let shapes = vec![Vec::new(); slots.len()];
        let layout = Layout::new(slots, Vec::from_iter(self.overflow.then(|| SKIPPED.into())), Vec::new())?;
        let step = Step::of_tensors(
            self.step,
            layout,
            shapes,
            tensors().map(|(_, sum)| sum.fingerprint()).collect(),
        );
        Ok(Step {
            loss: self.loss,
            settings: Vec::from_iter(self.overflow.then(|| "True".into())),
            guarded: self.guard.clone(),
            sums: Some(self.into()),
            ..step
        })
    }
}

impl Sum {
    fn add(&mut self, Fingerprint { bits, values }: &Fingerprint, microbatch: u32) {
        // An odd factor loses no bit, and tells the microbatches apart.
        self.digest = self.digest.wrapping_add(bits.digest.wrapping_mul(2 * u64::from(microbatch) + 1));
        self.norm = self.norm.hypot(values.norm() as f32);
        self.largest = self.largest.max(values.max_abs() as f32);
        let count = |count: u64| u8::try_from(count).unwrap_or(u8::MAX);
        self.nan = self.nan.saturating_add(count(values.nan));
        self.infinite = self.infinite.saturating_add(count(values.infinite));
    }

    fn fingerprint(&self) -> Fingerprint {
        let mut fingerprint = Fingerprint::default();
        let values = &mut fingerprint.values;
        (values.min, values.max) = (-f64::from(self.largest), self.largest.into());
        (values.ordinary.norm, values.nan, values.infinite) =
            (self.norm.into(), self.nan.into(), self.infinite.into());
        fingerprint.bits.digest = self.digest;
        fingerprint
    }
}

impl From<Sum> for String {
    fn from(Sum { digest, norm, largest, nan, infinite }: Sum) -> Self {
        BASE64.encode(
            [&digest.to_le_bytes()[..], &norm.to_le_bytes(), &largest.to_le_bytes(), &[nan, infinite]]
                .concat(),
        )
    }
}

impl TryFrom<String> for Sum {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        let unpack = |bytes: Vec<u8>| {
            let (digest, rest) = bytes.split_first_chunk()?;
            let (norm, rest) = rest.split_first_chunk()?;
            let (largest, &[nan, infinite]) = rest.split_first_chunk()? else { return None };
            let [norm, largest] = [*norm, *largest].map(f32::from_le_bytes);
            Some(Self { digest: u64::from_le_bytes(*digest), norm, largest, nan, infinite })
        };
        BASE64.decode(&text).ok().and_then(unpack).with_context(|| format!("the sum {text} is malformed"))
    }
}
