//! What was not examined, and whether a run can pass without it.

use super::{Location, Names, Spans, StepRange};
use crate::checkpoint;
use crate::log::{Sampling, Unseen, import};

/// One of the two runs of a comparison.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Reference,
    Run,
}

impl Side {
    pub const BOTH: [Self; 2] = [Self::Reference, Self::Run];

    pub fn other(self) -> Self {
        match self {
            Self::Reference => Self::Run,
            Self::Run => Self::Reference,
        }
    }
}

/// A kind of named thing that one side may lack.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Item {
    Tensor,
    /// The other side's graph hides it, and to allow rounding is to allow a compiler.
    Compiled,
    /// Another layout or other code has no use for it, or bounds its modules otherwise.
    OfOtherCode,
    /// An output inside the model, where other kernels are allowed. What follows it decides.
    InnerOutput,
    /// The ranks hold terms of it, which are not yet summed.
    Term,
    /// A frozen weight, or a tensor of a model that no gradient reaches. It is a [`Item::Tensor`] too once it changes.
    Untrained,
    Metric,
    /// Two tools log different metrics, so neither is expected to have all of the other's.
    MetricOfOtherTool,
    /// A comparison of scalars is about the loss, if either side has one.
    Loss,
    Node,
    /// Only safetensors files have such entries.
    MetadataOfOtherFormat,
}

/// Something that was not examined.
#[derive(Clone, Debug, PartialEq)]
pub enum Gap {
    /// No more specific gap explains why nothing was examined.
    NothingExamined,
    NoCommonStep(StepRange),
    /// `common` is the span of steps that both have. `metric` is set for logs of scalars.
    StepsOnlyIn {
        side: Side,
        steps: Spans,
        common: Option<[u64; 2]>,
        metric: Option<String>,
    },
    /// `--steps` reaches beyond the `common` steps that have a result.
    RangeNotCovered {
        range: StepRange,
        common: [u64; 2],
    },
    OnlyIn {
        side: Side,
        item: Item,
        names: Names,
    },
    /// All that the common steps hold is given to training, or is ignored.
    NoResult(StepRange),
    OnlyInitialState,
    /// The two sides cut these steps differently, and they have no gradient that could be compared.
    SplitWithoutGradients(Spans),
    /// The tensor differs, and the logs do not tell by how much.
    Unsized {
        step: u64,
        tensor: String,
    },
    /// This is neither within the limits of rounding nor clearly a fault, so no later step is verified either.
    Unverified {
        first: Box<Location>,
        is_allowed: bool,
    },
    /// The reference's older recorder has seen this otherwise than today's, or has kept too little of it.
    OlderRecorder {
        step: u64,
        tensor: Option<String>,
    },
    /// One of the questions of `verify` has no answer.
    Unanswered {
        is_allowed: bool,
        /// Whether the real runs differ only by rounding.
        would_pass: bool,
    },
    /// Rounding has flipped a decision in this step, which the optimizer remembers.
    AccuracyAfterFlip(u64),
    /// Widened runs have moved apart steadily, and this tensor is the first over the limit.
    Chaotic {
        step: u64,
        tensor: String,
        steps_verified: u64,
        is_allowed: bool,
    },
    /// Both widened runs have a NaN here, and no mathematics is left to compare.
    BothNotANumber {
        step: u64,
        tensor: String,
    },
    /// A metric is not finite at a step that the other side does not log.
    NonFiniteOnlyIn {
        side: Side,
        metric: String,
        step: u64,
    },
    /// The sides hold different numbers of values of a metric at one step.
    AmbiguousRows {
        metric: String,
        step: u64,
        counts: [usize; 2],
    },
    /// These are each side's metrics that training computed.
    NoCommonMetric {
        names: [Vec<String>; 2],
        needs_superbench_flag: bool,
    },
    /// The run, or a sampler, lacks real tokens of the reference or the trainer.
    TokensUnpaired(Box<Location>),
    /// These results of an inference have no rows that could be paired.
    WithoutRows(Names),
    /// So many tokens of an inference went to other experts, and nothing after that is verified for them.
    FlippedRoutes(u64),
    /// No step has trained on tokens that a sampler had computed with the same weights.
    NoSampler,
    /// Nothing of the trainer's is known to stand for these weights of the sampler.
    Unproved(Names),
    /// A sampler's rows are beyond the limit of rounding, and not clearly faulty.
    SamplerUnverified(Box<Location>),
    NoMetricToCheck,
    NoStepToCheck,
    /// A guard has found no work that it could hold to a second computation.
    NothingComputedTwice,
    /// This was slightly off once, and the run ended before it could show whether that is its nature.
    UndecidedRecomputation(String),
    /// The run had none of the steps that `--every` and `--steps` ask for.
    NoStepSampled,
    /// The runs differ here, and their logs hold too little to tell whether within what the user allows.
    TooThinToSize {
        step: u64,
    },
    ReplicasOfUnequalLength,
    /// The ranks' shards do not cover these tensors.
    ShardsMissing(Names),
    /// A launcher has seen only some ranks of a run that is sharded otherwise than this reference.
    NeedsAllRanks {
        reference: String,
        log: Option<String>,
    },
    /// The comparison ended early, because another rank or a health check had its answer.
    StoppedForAnother,
    NoTwoLogsAlike,
    /// So many logs of a vote could not be compared.
    LogsWithoutVerdict {
        count: usize,
    },
    /// Fewer logs than the user expects were each checked against another.
    LogsMissing {
        checked: usize,
        expected: usize,
    },
    /// No microbatch size of a bisection cut the batch otherwise than this one.
    NoSplit {
        base: u32,
    },
    /// The workload did not split its batch at this size, though it did at a larger one.
    SizeIgnored {
        size: u32,
    },
    /// One node of a file has this gap.
    OnNode {
        node: String,
        gap: Box<Gap>,
    },

    OutsideRange(StepRange),
    /// The reference has these steps, and `--duration` ended the run before them.
    AfterDuration(Spans),
    Ignored {
        pattern: String,
        is_used: bool,
    },
    Unseen(Unseen),
    UnreadInLog(import::Unread),
    UnreadInCheckpoint(checkpoint::Unread),
    /// These are each side's microbatches per step.
    Microbatches([u32; 2]),
    /// Tokens' rows have stood in for the tensors of the forward passes.
    ByToken,
    /// The run of an inference has tokens that the reference has not.
    MoreTokens,
    /// So many steps have trained on the samples of older weights, whose rows are not the trainer's.
    LaggingSteps(u64),
    /// These have passed only when they were measured against the weights of their layer.
    AgainstLayer(Names),
    /// These files are not in git, so an earlier commit has been run with them as they are now.
    SharedFiles(Names),
    /// The sides' loss scales were divided out.
    LossScale,
    /// Across layouts, each rank has its own inputs, activations and losses.
    PassesOfRanks,
    /// It is not known of every step that both sides had the same samples.
    Samples,
    /// These were compared by what needs no index.
    OnlyNorms(Names),
    /// These outputs inside the model have other shapes on the two sides. What follows them decides.
    Reshaped(Names),
    /// These differ between the ranks, as they may, and the first rank's were compared.
    UnlikeOnRanks(Names),
    /// Only this side's script ran to its end.
    FinalStateOnlyIn(Side),
    /// The user named the log of this rank, and not that of rank 0, which stands for all.
    OtherRanks(u32),
    /// A check of number formats reads one rank's log.
    OtherRanksOfRange(u32),
    RanksElsewhere {
        count: u32,
        world_size: u32,
    },
    /// The node of rank 0 has compared all ranks, and knows what it has left out.
    JudgedOnFirstNode,
    NoReplicas,
    /// The user has said that the ranks update their own copies.
    LocalUpdates,
    Sampled(Sampling),
    /// These give other bits from run to run by their nature, so a guard cannot check them.
    Unrepeatable(Names),
    ScalarsOnly,
    Costs(Vec<String>),
    Digits(Vec<String>),
    OnlyMeans,
    RoundingOfScalars,
    StepsBetweenLogs,
    Restart,
    /// Our own `log` has taken the step numbers of the `other`, which counts from 0.
    Renumbered {
        log: String,
        other: String,
    },
    /// Console output does not simply name its steps.
    InferredSteps(import::Numbering),
    CourseOfLoss,
    SizeOfUpdates,
    WarmUp(u64),
    SmallTensorsBetweenCheckSteps,
    NonFiniteByDesign(String),
    LogsAlone(Vec<String>),
    FilesThatAreNoLogs(Vec<String>),
}

impl Gap {
    pub fn of_numbering(log: &import::Scalars) -> Option<Self> {
        log.numbering.clone().filter(import::Numbering::is_inferred).map(Self::InferredSteps)
    }

    /// What the user left out and what neither side could see pass. What could hide a difference does not.
    pub fn withholds_pass(&self) -> bool {
        match self {
            Self::OnlyIn { side, item, .. } => match item {
                Item::Tensor | Item::Metric | Item::Node => *side == Side::Reference,
                Item::Loss => true,
                Item::Compiled
                | Item::OfOtherCode
                | Item::InnerOutput
                | Item::Term
                | Item::Untrained
                | Item::MetricOfOtherTool
                | Item::MetadataOfOtherFormat => false,
            },
            Self::OnNode { gap, .. } => gap.withholds_pass(),
            Self::Unanswered { is_allowed, .. }
            | Self::Unverified { is_allowed, .. }
            | Self::Chaotic { is_allowed, .. } => !is_allowed,
            Self::NothingExamined
            | Self::BothNotANumber { .. }
            | Self::NoCommonStep(_)
            | Self::StepsOnlyIn { .. }
            | Self::RangeNotCovered { .. }
            | Self::NoResult(_)
            | Self::OnlyInitialState
            | Self::SplitWithoutGradients(_)
            | Self::Unsized { .. }
            | Self::OlderRecorder { .. }
            | Self::NonFiniteOnlyIn { .. }
            | Self::AmbiguousRows { .. }
            | Self::NoCommonMetric { .. }
            | Self::TokensUnpaired(_)
            | Self::WithoutRows(_)
            | Self::FlippedRoutes(_)
            | Self::NoSampler
            | Self::Unproved(_)
            | Self::SamplerUnverified(_)
            | Self::NoMetricToCheck
            | Self::NoStepToCheck
            | Self::NothingComputedTwice
            | Self::UndecidedRecomputation(_)
            | Self::NoStepSampled
            | Self::TooThinToSize { .. }
            | Self::ReplicasOfUnequalLength
            | Self::ShardsMissing(_)
            | Self::NeedsAllRanks { .. }
            | Self::StoppedForAnother
            | Self::NoTwoLogsAlike
            | Self::LogsWithoutVerdict { .. }
            | Self::LogsMissing { .. }
            | Self::NoSplit { .. }
            | Self::SizeIgnored { .. } => true,
            Self::OutsideRange(_)
            | Self::AfterDuration(_)
            | Self::Ignored { .. }
            | Self::Unseen(_)
            | Self::UnreadInLog(_)
            | Self::UnreadInCheckpoint(_)
            | Self::Microbatches(_)
            | Self::ByToken
            | Self::MoreTokens
            | Self::LaggingSteps(_)
            | Self::AgainstLayer(_)
            | Self::SharedFiles(_)
            | Self::LossScale
            | Self::PassesOfRanks
            | Self::Samples
            | Self::OnlyNorms(_)
            | Self::Reshaped(_)
            | Self::UnlikeOnRanks(_)
            | Self::FinalStateOnlyIn(_)
            | Self::OtherRanks(_)
            | Self::OtherRanksOfRange(_)
            | Self::RanksElsewhere { .. }
            | Self::AccuracyAfterFlip(_)
            | Self::JudgedOnFirstNode
            | Self::NoReplicas
            | Self::LocalUpdates
            | Self::Sampled(_)
            | Self::Unrepeatable(_)
            | Self::ScalarsOnly
            | Self::Costs(_)
            | Self::Digits(_)
            | Self::OnlyMeans
            | Self::RoundingOfScalars
            | Self::StepsBetweenLogs
            | Self::Restart
            | Self::Renumbered { .. }
            | Self::InferredSteps(_)
            | Self::CourseOfLoss
            | Self::SizeOfUpdates
            | Self::WarmUp(_)
            | Self::SmallTensorsBetweenCheckSteps
            | Self::NonFiniteByDesign(_)
            | Self::LogsAlone(_)
            | Self::FilesThatAreNoLogs(_) => false,
        }
    }
}
