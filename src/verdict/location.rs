//! Where a difference or a fault is, and what was seen there.

use serde::Serialize;

use crate::fingerprint::Dtype;
use crate::log::import::Point;
use crate::log::tokens::{StaleWeight, Token, TokenDifference};
use crate::log::{Mismatch, Number, Phase, Role, Shape, Slot, SumKind, Unseen};

/// One difference between two runs, or one fault of a run.
#[derive(Clone, Debug, PartialEq)]
pub struct Location {
    /// [`crate::log::import::UNDATED`] stands for a mean over the whole run.
    pub step: u64,
    pub rank: u32,
    /// False for a tensor that all ranks make up together.
    pub is_rank_known: bool,
    /// The node, in a file that holds the runs of several.
    pub node: Option<String>,
    pub microbatch: Option<u32>,
    /// Most other tools' logs do not tell the phase.
    pub phase: Option<Phase>,
    pub group: Option<String>,
    /// This is unknown only when every tensor of a role had already drifted.
    pub tensor: Option<String>,
    /// The run's name for it, if that is another.
    pub in_run: Option<String>,
    /// The class of its module, if that has a mere number for a name.
    pub class: Option<String>,
    /// The class of its module, with the file and the line of its `forward`, and perhaps the same of its caller.
    pub sources: Vec<(String, String)>,
    /// The index of the only element that changed.
    pub element: Option<Vec<u64>>,
    /// The only bit of that element that changed, counting from the least significant.
    pub bit: Option<u32>,
    pub old: Option<Number>,
    pub new: Option<Number>,
    /// An estimate of ‖run − reference‖ / ‖reference‖, if that is finite.
    pub relative_l2: Option<f64>,
    /// Whether `relative_l2` describes this tensor or, between check steps, its whole role.
    pub measured_over: Option<Scope>,
    /// The operator that `bisect` blames, and the autograd node that ran it in backward.
    pub operator: Option<(String, Option<String>)>,
    pub detail: Detail,
}

/// What a distance was measured over.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Scope {
    Tensor,
    Role,
}

/// What was seen at a location. Pairs hold the reference's side first.
#[derive(Clone, Debug, PartialEq)]
pub enum Detail {
    OnlyIn(super::Side),
    Form([Form; 2]),
    /// A hyperparameter, or a value of a checkpoint that is no tensor, as its source spells it.
    Setting([Option<String>; 2]),
    /// A value differs that must not be shown, since its name is that of a secret.
    Secret,
    Values(ValueChange),
    /// The batch is split differently, though the accumulated gradients agree in every bit.
    SplitOnly,
    /// A widened run has computed this in a narrow dtype.
    StayedNarrow(Unseen),
    /// Over all ranks and microbatches, the output's norm differs by the location's `relative_l2`.
    TotalNorm,
    /// Over all ranks, the step has other samples. These are their counts, if those differ.
    OtherSamples(Option<[u64; 2]>),
    /// The sides have the same tokens, in other calls or other places.
    Rearranged,
    /// These are each side's numbers of tokens, and one that only the reference has.
    OtherTokens {
        counts: [u64; 2],
        token: Option<Token>,
    },
    Rows(Box<TokenDifference>),
    /// One of a sampler's weights is of another age than the others.
    StaleWeight(StaleWeight),
    /// All of a sampler's weights are so many steps old.
    Lag(u64),
    /// The relative errors against float64, of the old run and of the new.
    Error {
        old: f64,
        new: f64,
    },
    /// The largest relative error against float64 before this output, and its own.
    Jump {
        before: f64,
        after: f64,
    },
    /// This share of a weight's true change is missing.
    LostUpdate(f64),
    Metric([Point; 2]),
    Hash([String; 2]),
    NonFiniteValues {
        nan: u64,
        infinite: u64,
        is_first_in_step: bool,
    },
    /// The value is the location's `new`.
    NonFiniteMetric,
    Overflow {
        magnitude: f64,
        format: String,
        largest: f64,
    },
    /// These are the medians before and after.
    LossShift([f64; 2]),
    Spike(Spike),
    /// Every group's update is at least this many times that of the step before.
    UpdateJump(f64),
    /// One sum of a light log differs. These are its norms.
    Sum(SumKind, [f64; 2]),
    /// Another node has seen it, and has said so in these words.
    Elsewhere(String),
    /// A guard has computed this twice.
    Mismatch(Box<Mismatch>),
}

/// A tensor's dtype and shape.
pub type Form = (Dtype, Shape);

/// How the bits of a tensor changed.
#[derive(Clone, Debug, PartialEq)]
pub struct ValueChange {
    pub role: Role,
    pub is_float: bool,
    pub size: Size,
}

/// How large a change is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Size {
    Unknown,
    Relative(f64),
    /// Only the norm is known, which has changed by this share.
    OfNorm(f64),
    /// The change is too small for a sketch of this resolution.
    BelowResolution(f64),
    /// The run has nothing but zeros.
    Zeroed,
    /// The reference is all zeros, so only this absolute distance is known.
    FromZeros(f64),
    /// These are each side's counts of NaN and of infinities.
    NonFinite([[u64; 2]; 2]),
}

/// A value far above all that its kind has had lately.
#[derive(Clone, Debug, PartialEq)]
pub struct Spike {
    pub subject: SpikeSubject,
    pub value: f64,
    pub times_recent_peak: f64,
}

/// The values among which a spike is the largest.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum SpikeSubject {
    Activations,
    Gradients,
    NormBeforeClipping,
    ReceivedGradients,
    Parameters,
    GradientsOfGroup(String),
}

impl Location {
    /// A place in a phase, with nothing else known.
    pub fn new(step: u64, rank: u32, phase: impl Into<Option<Phase>>, detail: Detail) -> Self {
        Self {
            step,
            rank,
            is_rank_known: true,
            node: None,
            microbatch: None,
            phase: phase.into(),
            group: None,
            tensor: None,
            in_run: None,
            class: None,
            sources: Vec::new(),
            element: None,
            bit: None,
            old: None,
            new: None,
            relative_l2: None,
            measured_over: None,
            operator: None,
            detail,
        }
    }

    /// The place of one tensor of a step.
    pub fn of_slot(step: u64, rank: u32, slot: &Slot, detail: Detail) -> Self {
        Self {
            microbatch: slot.microbatch,
            group: Some(slot.group.clone()),
            tensor: Some(slot.name.clone()),
            ..Self::new(step, rank, slot.phase, detail)
        }
    }

    /// Sorts locations of different ranks by when they happened.
    pub fn moment(&self) -> (u64, u32, Option<Phase>) {
        let outside_passes = if self.phase == Some(Phase::State) { 0 } else { u32::MAX };
        (self.step, self.microbatch.unwrap_or(outside_passes), self.phase)
    }
}
