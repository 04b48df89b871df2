//! One step's record, and the record that ends a log.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::tokens::{SamplerCheck, Tokens};
use super::{Calibration, Context, Guarded, Layout, Number, Phase, Role, Shape, Sums};
use crate::fingerprint::Fingerprint;
use crate::fingerprint::keys::mix;

/// The metric that holds the norm which `clip_grad_norm_` has measured.
pub const NORM_BEFORE_CLIPPING: &str = "grad_norm_before_clipping";

/// One optimizer step, or the initial state. Its lists run parallel to those of its layout.
#[derive(Clone, Debug)]
pub struct Step {
    /// Counts from 1; 0 is the initial state.
    pub number: u64,
    /// The names.
    pub layout: Arc<Layout>,
    /// One per slot.
    pub shapes: Arc<Vec<Shape>>,
    /// One per slot.
    pub tags: Vec<u32>,
    /// One per slot, as read from a log of format 2. [`Step::norm`] has those of any step.
    pub norms: Vec<f32>,
    /// It is there in a log that was made with `--calibrate`.
    pub calibration: Option<Calibration>,
    /// One per role.
    pub roles: Vec<RoleSummary>,
    /// One per hyperparameter, as text.
    pub settings: Vec<String>,
    /// One per metric, unless the reader was told to skip them.
    pub metrics: Vec<Number>,
    /// The sum of the microbatches' losses.
    pub loss: Option<Number>,
    /// What is known of each microbatch.
    pub microbatches: Vec<Microbatch>,
    /// One per slot. A log keeps them on check steps only.
    pub detail: Option<Vec<Fingerprint>>,
    /// One for each of the layout's added values, where a log of format 2 has no detail.
    pub added: Vec<Fingerprint>,
    /// How long the step took. Never compared.
    pub milliseconds: Option<f32>,
    /// It is there under `--guard`, if anything was computed twice.
    pub guarded: Option<Box<Guarded>>,
    /// They are there under `--by-token`.
    pub tokens: Option<Box<Tokens>>,
    /// It is there under `--check-sampler`, if the step trains on fresh samples.
    pub sampler: Option<Box<SamplerCheck>>,
    /// It is there if the step is one of a light log, or was left out on purpose.
    pub sums: Option<Box<Sums>>,
    pub context: Context,
}

/// All tensors of one role together.
#[derive(Clone, Debug, PartialEq)]
pub struct RoleSummary {
    /// The tensors' fingerprints, keyed by name and added up.
    pub fingerprint: Fingerprint,
    /// The slot that went non-finite first, or else the one with the largest magnitude.
    pub peak: usize,
    /// As read from a log, for a role that has shards. [`Step::share`] has that of any role.
    pub share: Option<Box<Share>>,
}

/// What one rank adds to the sum of a role over all ranks.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Share {
    /// The shards that no earlier rank holds.
    pub shards: Fingerprint,
    /// The tensors that it holds whole, which count once however many ranks do.
    pub whole: Fingerprint,
}

/// One input's samples, which are its rows, in no order.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Samples {
    pub input: String,
    /// The first dimension counts the samples.
    pub shape: Shape,
    /// The sum of their mixed digests, less its top bits, which a reader of JSON may not keep.
    pub sum: u64,
}

impl Samples {
    pub const MASK: u64 = (1 << 53) - 1;
}

impl RoleSummary {
    /// Takes one fingerprint for each slot.
    pub fn of_each(layout: &Layout, fingerprints: &[Fingerprint]) -> Vec<Self> {
        let height = |slot: usize| match &fingerprints[slot].values {
            values if values.non_finite() > 0 => f64::INFINITY,
            values => values.max_abs(),
        };
        let summarise = |members: &Vec<usize>| {
            let (mut total, mut peak) = (Fingerprint::default(), members[0]);
            for &slot in members {
                total.absorb(&layout.slots[slot].name, &fingerprints[slot]);
                if height(slot) > height(peak) {
                    peak = slot;
                }
            }
            let needs_f64 = members.iter().any(|&slot| layout.slots[slot].dtype.needs_f64());
            Self { fingerprint: if needs_f64 { total } else { total.rounded_to_f32() }, peak, share: None }
        };
        layout.roles.iter().map(summarise).collect()
    }
}

/// One forward and backward pass.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Microbatch {
    /// The value that backward started from.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub loss: Option<Number>,
    /// The size of the first dimension of its inputs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub samples: Option<u64>,
    /// All its tokens.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tokens: Option<u64>,
    /// The tokens that generate loss.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub loss_tokens: Option<u64>,
    /// What its mean loss was multiplied by.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub weight: Option<Number>,
    /// By these, runs that deal out their samples otherwise can tell whether they had the same.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub inputs: Vec<Samples>,
}

/// A further process of a rank, which goes on with the run.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Attempt {
    /// The rank's first process is attempt 1.
    pub number: u32,
    /// The step whose weights it began with.
    pub resumed_from: u64,
    /// An elastic restart may have another number of ranks than the header.
    pub world_size: u32,
}

/// The last line of a log.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ending {
    /// How the run ended.
    pub outcome: Outcome,
    /// Why it did not finish.
    pub reason: Option<String>,
    /// It finished, and yet may have been cut short by a scheduler that will queue it again.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub may_continue: bool,
}

/// How a run ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    /// It took all its steps.
    Finished,
    /// samerun stopped it, having found what it was looking for.
    Stopped,
    /// An error or a signal ended it.
    Failed,
}

impl Ending {
    /// The ending of a run that took all its steps.
    pub const FINISHED: Self = Self { outcome: Outcome::Finished, reason: None, may_continue: false };

    /// The ending of a run that an error or a signal cut short.
    pub fn failed(reason: impl Into<String>) -> Self {
        Self { outcome: Outcome::Failed, reason: Some(reason.into()), may_continue: false }
    }
}

impl Step {
    /// A step that holds these tensors, one for each slot, and nothing else.
    pub fn of_tensors(
        number: u64,
        layout: Layout,
        shapes: Vec<Shape>,
        fingerprints: Vec<Fingerprint>,
    ) -> Self {
        Self {
            number,
            shapes: Arc::new(shapes),
            tags: fingerprints.iter().map(Fingerprint::tag).collect(),
            norms: Vec::new(),
            calibration: None,
            roles: RoleSummary::of_each(&layout, &fingerprints),
            settings: Vec::new(),
            metrics: Vec::new(),
            loss: None,
            microbatches: Vec::new(),
            detail: Some(fingerprints),
            added: Vec::new(),
            milliseconds: None,
            guarded: None,
            tokens: None,
            sampler: None,
            context: Context::default(),
            sums: None,
            layout: Arc::new(layout),
        }
    }

    /// Whether it is the models' state after the last step. It has the next number, and counts as no step.
    pub fn is_final(&self) -> bool {
        self.layout.slots.first().is_some_and(|slot| slot.phase == Phase::Final)
    }

    /// Whether it stands for a step that was left out on purpose.
    pub fn is_left_out(&self) -> bool {
        self.sums.as_ref().is_some_and(|sums| sums.sums.is_empty())
    }

    /// Whether the two cut their batch into other microbatches.
    pub fn is_split_unlike(&self, other: &Self) -> bool {
        let [own, others] =
            [self, other].map(|step| step.microbatches.iter().map(|microbatch| microbatch.samples));
        let is_recut = own.clone().ne(others.clone())
            && own.flatten().map(u128::from).sum::<u128>() == others.flatten().map(u128::from).sum::<u128>();
        is_recut || self.layout.microbatch_count() != other.layout.microbatch_count()
    }

    /// Whether it holds only what a script added after its last optimizer step.
    pub fn is_closing(&self) -> bool {
        !self.layout.added.is_empty() && self.layout.added.len() == self.layout.slots.len()
    }

    /// The fingerprint of one tensor, if the step has kept it.
    pub fn own_fingerprint(&self, slot: usize) -> Option<&Fingerprint> {
        match &self.detail {
            Some(detail) => detail.get(slot),
            None => self.added.get(self.layout.added.binary_search(&slot).ok()?),
        }
    }

    /// The L2 norm of one tensor, to the digits that a log keeps. Format 1 has it on check steps only.
    pub fn norm(&self, slot: usize) -> Option<f32> {
        self.norms.get(slot).copied().or_else(|| Some(self.own_fingerprint(slot)?.norm() as f32))
    }

    pub fn share(&self, role: usize) -> Option<Share> {
        let (layout, summary) = (&self.layout, &self.roles[role]);
        if !self.has_shards(role) {
            return Some(Share { whole: summary.fingerprint, ..Share::default() });
        }
        let Some(detail) = &self.detail else { return summary.share.as_deref().cloned() };
        let mut share = Share::default();
        for &slot in &layout.roles[role] {
            match layout.parts.get(&slot) {
                None => share.whole.absorb(&layout.slots[slot].name, &detail[slot]),
                Some(part) if !part.is_copy => share.shards.absorb(&layout.slots[slot].name, &detail[slot]),
                Some(_) => {}
            }
        }
        Some(share)
    }

    pub fn has_shards(&self, role: usize) -> bool {
        !self.layout.parts.is_empty()
            && self.layout.roles[role].iter().any(|slot| self.layout.parts.contains_key(slot))
    }

    /// The shape by whose indices the slot's tensor is keyed.
    pub fn keyed_shape(&self, slot: usize) -> &[u64] {
        self.layout
            .parts
            .get(&slot)
            .filter(|part| part.at.is_some())
            .map_or(&self.shapes[slot], |part| &part.whole)
    }

    /// One number that changes with any bit of any tensor.
    pub fn digest(&self) -> u64 {
        self.roles.iter().fold(0, |digest, role| mix(digest ^ role.fingerprint.digest()))
    }

    /// A metric's value, if the step has it.
    pub fn metric(&self, name: &str) -> Option<f64> {
        Some(self.metrics.get(self.layout.metrics.iter().position(|known| known == name)?)?.0)
    }

    /// One metric of each group but `all`.
    pub fn group_metrics<'a>(&'a self, metric: &'a str) -> impl Iterator<Item = (&'a str, f64)> {
        let groups = self
            .layout
            .metrics
            .iter()
            .map(move |name| name.strip_prefix("group:")?.strip_suffix(metric)?.strip_suffix(':'));
        groups
            .zip(&self.metrics)
            .filter_map(|(group, value)| Some((group.filter(|&group| group != "all")?, value.0)))
    }

    /// A hyperparameter's value, if the step has it.
    pub fn setting(&self, name: &str) -> Option<&str> {
        Some(&self.settings[self.layout.settings.iter().position(|known| known == name)?])
    }

    /// It is 1 without a loss scaler.
    pub fn loss_scale(&self) -> f64 {
        self.setting("loss_scale").and_then(|scale| scale.parse().ok()).unwrap_or(1.0)
    }

    /// Gradients add up over microbatches, so the last of their roles holds them all.
    pub fn find_last_role(&self, role: &Role) -> Option<usize> {
        self.layout.roles.iter().rposition(|slots| self.layout.slots[slots[0]].role == *role)
    }

    /// Whether a loss scaler left the parameters as they were.
    pub fn was_skipped(&self) -> bool {
        self.layout.settings.iter().any(|name| name.ends_with("skipped_for_overflow"))
    }

    /// The first role of this kind.
    pub fn find_role(&self, role: &Role) -> Option<usize> {
        self.layout.roles.iter().position(|slots| self.layout.slots[slots[0]].role == *role)
    }

    /// How many real values the slot's tensor holds.
    pub fn value_count(&self, slot: usize) -> u64 {
        self.layout.slots[slot].value_count(&self.shapes[slot])
    }

    /// How many real values the role's tensors hold.
    pub fn role_value_count(&self, role: usize) -> u64 {
        self.layout.roles[role].iter().fold(0, |count, &slot| count.saturating_add(self.value_count(slot)))
    }

    /// Whether any tensor holds a NaN or an infinity where no mask can be.
    pub fn has_non_finite(&self) -> bool {
        self.layout.roles.iter().zip(&self.roles).any(|(slots, summary)| {
            let values = &summary.fingerprint.values;
            let may_be_mask = self.layout.slots[slots[0]].role.may_be_mask();
            values.nan > 0 || (values.infinite > 0 && !may_be_mask)
        })
    }
}
