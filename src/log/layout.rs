//! Which tensors a step holds, in the order of execution.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fmt;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::fingerprint::{Dtype, Part, element_count};

const MOST_TENSORS: usize = 1 << 20;
const MOST_DIMENSIONS: usize = 64;

pub(super) fn check_rank(shape: &[u64]) -> Result<()> {
    ensure!(
        shape.len() <= MOST_DIMENSIONS,
        "a tensor has {} dimensions, and the limit is {MOST_DIMENSIONS}",
        shape.len()
    );
    Ok(())
}

/// A part of a step. `Data` to `Backward` repeat for each microbatch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    Init,
    /// What no optimizer updates, as the step has used it.
    State,
    Data,
    Rng,
    Forward,
    Loss,
    Backward,
    Optimizer,
    Buffers,
    /// The models as the script has left them, after its last step.
    Final,
}

/// What a tensor is. The tensors of one role in one phase and microbatch share a full fingerprint.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// An argument of the model, or a target.
    Input,
    /// The state of a random generator.
    Generator,
    /// A module's output.
    Activation,
    /// The value that backward starts from.
    Loss,
    /// The gradient of a module's output.
    ActivationGradient,
    /// A parameter's gradient, as autograd left it.
    Gradient,
    /// A parameter's gradient, as the optimizer received it.
    ReceivedGradient,
    /// A parameter.
    Parameter,
    /// A buffer, such as a running mean.
    Buffer,
    /// A tensor that the user added.
    Custom,
    /// A parameter of a trained model that no optimizer updates.
    Frozen,
    /// A tensor of a model that no gradient reaches, such as an EMA copy or a teacher.
    #[serde(untagged)]
    Companion {
        /// The model's name.
        companion: String,
        /// Whether these are its buffers, and not its parameters.
        buffers: bool,
    },
    /// One kind of optimizer state, such as `exp_avg`.
    #[serde(untagged)]
    State {
        /// The optimizer's name for it.
        state: String,
    },
}

/// One tensor's place in a step.
#[derive(Clone, Debug, PartialEq)]
pub struct Slot {
    pub name: String,
    pub phase: Phase,
    pub role: Role,
    pub microbatch: Option<u32>,
    pub group: String,
    pub dtype: Dtype,
}

impl Slot {
    /// What makes this the same tensor as one in another step or log.
    pub fn identity(&self) -> (Phase, Option<u32>, &Role, &str) {
        (self.phase, self.microbatch, &self.role, &self.name)
    }

    /// The parameter that a gradient or a piece of optimizer state belongs to. Any other tensor is its own.
    pub fn owner(&self) -> &str {
        let owner = match &self.role {
            Role::State { state } => self.name.rsplit_once(&format!(".{state}")).map(|(owner, _)| owner),
            Role::Gradient | Role::ReceivedGradient => self.name.strip_suffix(".grad"),
            _ => None,
        };
        owner.unwrap_or(&self.name)
    }

    /// How many real values a tensor of this slot holds.
    pub fn value_count(&self, shape: &[u64]) -> u64 {
        element_count(shape).saturating_mul((self.dtype.size() / self.dtype.real().size()) as u64)
    }
}

/// The names behind a step's lists. Consecutive steps usually share one.
#[derive(Debug)]
pub struct Layout {
    /// The tensors.
    pub slots: Vec<Slot>,
    /// The hyperparameters.
    pub settings: Vec<String>,
    /// The metrics.
    pub metrics: Vec<String>,
    /// The slots of each role, with roles in the order of their first slot.
    pub roles: Vec<Vec<usize>>,
    /// Each slot's index in `roles`.
    pub role_of: Vec<usize>,
    /// The slots of the values that the script added.
    pub added: Vec<usize>,
    /// The slots that hold only a part of their tensor.
    pub parts: BTreeMap<usize, Part>,
    microbatch_count: u32,
}

impl Layout {
    /// Refuses a layout that names a tensor or a hyperparameter twice.
    pub fn new(slots: Vec<Slot>, settings: Vec<String>, metrics: Vec<String>) -> Result<Self> {
        ensure!(
            slots.len() <= MOST_TENSORS,
            "a step holds {} tensors, and the limit is {MOST_TENSORS}",
            slots.len()
        );
        let mut roles: Vec<Vec<usize>> = Vec::new();
        let mut role_of = Vec::with_capacity(slots.len());
        let (mut role_indices, mut seen) = (HashMap::new(), HashSet::new());
        for (index, slot) in slots.iter().enumerate() {
            ensure!(seen.insert(slot.identity()), "the {} phase holds {} twice", slot.phase, slot.name);
            let role = *role_indices.entry((slot.phase, slot.microbatch, &slot.role)).or_insert(roles.len());
            if role == roles.len() {
                roles.push(Vec::new());
            }
            roles[role].push(index);
            role_of.push(role);
        }
        let distinct: HashSet<_> = settings.iter().collect();
        ensure!(distinct.len() == settings.len(), "a hyperparameter is named twice");
        let last = slots.iter().filter_map(|slot| slot.microbatch).max();
        let microbatch_count = last.map_or(0, |last| last.saturating_add(1));
        let added = (0..slots.len()).filter(|&slot| slots[slot].role == Role::Custom).collect();
        Ok(Self { slots, settings, metrics, roles, role_of, added, parts: BTreeMap::new(), microbatch_count })
    }

    pub fn with_parts(self, parts: BTreeMap<usize, Part>) -> Result<Self> {
        for (&slot, part) in &parts {
            ensure!(slot < self.slots.len(), "there is no tensor {slot}");
            check_rank(&part.whole)?;
        }
        Ok(Self { parts, ..self })
    }

    /// How many microbatches the step was split into.
    pub fn microbatch_count(&self) -> u32 {
        self.microbatch_count
    }
}

impl fmt::Display for Phase {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(formatter)
    }
}

impl Role {
    /// Whether such a tensor may hold −∞ by design.
    pub fn may_be_mask(&self) -> bool {
        matches!(self, Self::Input | Self::Activation | Self::Buffer | Self::Custom) || self.is_untrained()
    }

    /// Whether neither backward nor an optimizer writes such a tensor.
    pub fn is_untrained(&self) -> bool {
        matches!(self, Self::Frozen | Self::Companion { .. })
    }
}
