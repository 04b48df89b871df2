//! The likely reason for a difference or a fault.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Location, Side};
use crate::log::Phase;
use crate::log::tokens::OddTokens;

/// The kinds of reason that the JSON report names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum CauseKind {
    Corruption,
    Rounding,
    Init,
    Data,
    Rng,
    Hyperparameter,
    LossWeighting,
    BatchStatistics,
    NonFinite,
    Restore,
    GradientScale,
    Precision,
    StaleWeights,
    Unknown,
}

/// What the evidence points to. `report/wording/cause.rs` has a sentence for each.
#[derive(Clone, Debug, PartialEq)]
pub enum Cause {
    OtherStart,
    OtherStructure,
    OtherData,
    OtherGeneratorState,
    /// The generator agreed at the end of the step before this one, and nothing else has differed since.
    StrayDraw(Parting),
    /// The data differs, after a generator has come into another state.
    DataAfterDraw(Parting),
    /// A resume from this step began with something other than the reference had.
    Restore {
        from: u64,
        lost: Lost,
    },
    /// The run counts from step 0, with the weights that the reference has after this step.
    UnnumberedResume(u64),
    /// The same, with weights that are at about this distance from those.
    NearLaterStep {
        step: u64,
        distance: f64,
    },
    /// Every gradient is this many times the reference's.
    GradientScale {
        factor: f64,
        is_after_backward: bool,
    },
    OtherHyperparameter,
    /// A plain number of this module, or of one that holds it, differs.
    OtherSetting {
        module: String,
        difference: Box<SettingDifference>,
    },
    /// The mathematics is right, and the real run loses too much of it.
    LostPrecision,
    /// The same, where only the new run is compiled.
    Compiler,
    /// The same, since the new run has moved to a lower dtype as a whole.
    LowerDtype,
    OtherForm,
    OtherState,
    NoGradient,
    OneElement,
    OneSmallElement,
    OneSpike,
    NonFiniteOnOneSide,
    RunningStatistics,
    /// A loss scaler has multiplied each side's gradients by these.
    OtherLossScale([f64; 2]),
    BeyondTolerance,
    BeyondRounding,
    /// Widened runs differ.
    OtherMathematics,
    /// The same tokens have other rows, perhaps only those of one kind.
    OtherRows(Vec<OddTokens>),
    /// A sampler has not been given one of the trainer's weights.
    NotSynchronised,
    /// A sampler is further behind its trainer than the user allows.
    Lag(u64),
    /// An output of a widened run differs, and all that the step has trained agrees.
    WithoutEffect,
    /// Widened runs draw in their forward passes, and cannot have drawn alike.
    OtherMasks,
    /// Widened runs agree as far as what has stayed narrow lets them.
    StayedNarrow,
    BeyondDrift,
    RoundingWithoutReason,
    LateOnset {
        identical_steps: u64,
    },
    /// The norm is `factor` times the reference's, and may differ by a relative `limit`.
    OtherNorm {
        factor: f64,
        limit: f64,
    },
    /// Between backward and the optimizer, one gradient got this factor beyond that of the others.
    ScaledAfterBackward(f64),
    /// On this side a weight stands still.
    Standstill(Side),
    /// A weight's norm has suddenly grown otherwise than the reference's.
    OtherUpdate,
    /// The run has computed in a coarser dtype than the reference.
    LowerPrecision,
    /// It is beyond the limits of rounding, which may yet have caused it.
    Undecided,
    OtherFrozenWeight,
    /// A model that no gradient reaches differs.
    OtherCompanion,
    AfterLastStep,
    /// The logs have only sums, or lack the steps from this one up to the difference.
    NotRecorded {
        first_left_out: Option<u64>,
    },
    /// A gradient is this many times the reference's, which is the number of all ranks or of a group, or its inverse.
    FactorOfRanks {
        factor: f64,
        is_world_size: bool,
        is_of_all: bool,
    },
    /// `splits` are each side's microbatches per step, if they differ.
    Rounding {
        splits: Option<[u32; 2]>,
        changes: Vec<SettingDifference>,
    },
    /// The difference began at the size of rounding with no reason, and outgrew it here.
    SmallBeginning(Box<Location>),

    NonFiniteMetricOnOneSide,
    OtherLearningRate,
    OtherLoss,
    OtherMetric,
    /// The `differing` nodes of `count` part from their reference, the first of them for this cause.
    OnNodes {
        cause: Box<Cause>,
        differing: Vec<String>,
        count: usize,
    },

    OneBitOfCheckpoint,
    OtherCheckpoint,
    NonFiniteCheckpoint,

    /// Non-finite values begin in this phase. In the optimizer's, they may have come with the gradients.
    NonFiniteFrom {
        phase: Phase,
        was_received: bool,
    },
    NonFiniteInLog,
    /// `fixed` holds the total and the fraction bits of a fixed-point format.
    Overflow {
        fixed: Option<[u8; 2]>,
        integer_bits_needed: u32,
    },
    LossShift,
    LoneSpike,
    BroadSpike,
    /// Only the gradients' norm tells of it.
    SpikeBeforeClipping,
    /// These are the learning rates before and after.
    LearningRateJump([f64; 2]),
    UpdateJump,
    /// One of two computations of the same thing went wrong.
    OneOff,
    /// Checkpointing has never given back what the forward pass computed.
    OtherRecomputation,
    Replicas {
        rank: u32,
        base: u32,
        drift: ReplicaDrift,
    },

    /// Another node has found it, and has said so in these words.
    Elsewhere(CauseKind, String),

    /// Two of three runs did not have the fault, which had looked like this kind.
    Transient(CauseKind),
    /// Other weights of the microbatches bring the gradient's `distance` down to the `residual`.
    LossWeighting {
        distance: f64,
        residual: f64,
        needs_token_shares: bool,
        base_is_split: bool,
    },
    SplitChangesData {
        input: String,
    },
    SplitChangesRandomDraws {
        layer: String,
    },
    LayerMixesSamples {
        layer: String,
    },
    RouterLoss {
        layer: String,
    },
    /// Its rows differ where they are padded otherwise, so either the padding or the other samples reach them.
    LayerSeesPaddingOrSamples {
        layer: String,
    },
    /// So many outputs agree, and the others could not be compared.
    UnexplainedSplit {
        agreeing: usize,
        not_compared: Vec<String>,
    },
}

/// A generator's states agreed at the end of the step before this one, and have not since.
#[derive(Clone, Debug, PartialEq)]
pub struct Parting {
    pub generator: String,
    pub step: u64,
}

/// What a resume has not brought back.
#[derive(Clone, Debug, PartialEq)]
pub enum Lost {
    Weights,
    OptimizerState,
    /// The optimizer had no such state at all.
    Optimizer,
    Hyperparameter,
    /// These are each side's counts of its schedulers' steps.
    Schedule([Vec<i64>; 2]),
    LossScale([f64; 2]),
    Generator,
    DataPosition,
}

/// How two replicas came apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReplicaDrift {
    NeverAlike,
    Corruption,
    /// The optimizers were given other gradients.
    NotReduced,
    Unknown,
}

impl Cause {
    pub fn kind(&self) -> CauseKind {
        match self {
            Self::OnNodes { cause, .. } => cause.kind(),
            // Rounding would have repeated.
            Self::Transient(CauseKind::Rounding) => CauseKind::Unknown,
            Self::Transient(kind) | Self::Elsewhere(kind, _) => *kind,
            Self::OtherStart
            | Self::OtherStructure
            | Self::UnnumberedResume(_)
            | Self::Replicas { drift: ReplicaDrift::NeverAlike, .. } => CauseKind::Init,
            Self::Restore { .. } | Self::NearLaterStep { .. } => CauseKind::Restore,
            Self::GradientScale { .. }
            | Self::OtherLossScale(_)
            | Self::FactorOfRanks { is_of_all: true, .. } => CauseKind::GradientScale,
            Self::OtherData | Self::DataAfterDraw(_) | Self::LossShift | Self::SplitChangesData { .. } => {
                CauseKind::Data
            }
            Self::OtherGeneratorState
            | Self::OtherMasks
            | Self::StrayDraw(_)
            | Self::SplitChangesRandomDraws { .. } => CauseKind::Rng,
            Self::LostPrecision | Self::Compiler | Self::LowerDtype => CauseKind::Precision,
            Self::OtherHyperparameter
            | Self::OtherSetting { .. }
            | Self::OtherLearningRate
            | Self::LearningRateJump(_) => CauseKind::Hyperparameter,
            Self::OneElement
            | Self::OneSpike
            | Self::OneBitOfCheckpoint
            | Self::LoneSpike
            | Self::OneOff
            | Self::Replicas { drift: ReplicaDrift::Corruption, .. } => CauseKind::Corruption,
            Self::NonFiniteOnOneSide
            | Self::NonFiniteMetricOnOneSide
            | Self::NonFiniteCheckpoint
            | Self::NonFiniteFrom { .. }
            | Self::NonFiniteInLog
            | Self::Overflow { .. } => CauseKind::NonFinite,
            Self::RunningStatistics | Self::LayerMixesSamples { .. } | Self::RouterLoss { .. } => {
                CauseKind::BatchStatistics
            }
            Self::Rounding { .. } | Self::StayedNarrow => CauseKind::Rounding,
            Self::LossWeighting { .. } => CauseKind::LossWeighting,
            Self::NotSynchronised | Self::Lag(_) => CauseKind::StaleWeights,
            Self::OtherForm
            | Self::OtherState
            | Self::NoGradient
            | Self::OneSmallElement
            | Self::BeyondTolerance
            | Self::BeyondRounding
            | Self::OtherMathematics
            | Self::OtherRows(_)
            | Self::WithoutEffect
            | Self::BeyondDrift
            | Self::RoundingWithoutReason
            | Self::LateOnset { .. }
            | Self::OtherNorm { .. }
            | Self::ScaledAfterBackward(_)
            | Self::Standstill(_)
            | Self::OtherUpdate
            | Self::LowerPrecision
            | Self::Undecided
            | Self::OtherFrozenWeight
            | Self::OtherCompanion
            | Self::AfterLastStep
            | Self::FactorOfRanks { .. }
            | Self::SmallBeginning(_)
            | Self::OtherLoss
            | Self::OtherMetric
            | Self::OtherCheckpoint
            | Self::BroadSpike
            | Self::SpikeBeforeClipping
            | Self::UpdateJump
            | Self::OtherRecomputation
            | Self::NotRecorded { .. }
            | Self::Replicas { drift: ReplicaDrift::Unknown | ReplicaDrift::NotReduced, .. }
            | Self::LayerSeesPaddingOrSamples { .. }
            | Self::UnexplainedSplit { .. } => CauseKind::Unknown,
        }
    }
}

/// A setting that differs between two runs. A side that lacks it has null.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct SettingDifference {
    /// `config`, `environment`, `code`, or in a vote `setup`.
    pub section: &'static str,
    pub name: String,
    pub reference: Value,
    pub run: Value,
    /// It is there for a flag that has changed during a run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub from_step: Option<u64>,
}

impl SettingDifference {
    pub fn new(section: &'static str, name: &str, [reference, run]: [Value; 2]) -> Self {
        Self { section, name: name.into(), reference, run, from_step: None }
    }
}
