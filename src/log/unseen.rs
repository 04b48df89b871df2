//! What a recorder could not see. A log keeps it under a code that never changes.

use serde::{Deserialize, Serialize};

use crate::fingerprint::Dtype;

/// One kind of thing that a recorder could not see.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum UnseenKind {
    CompiledActivations,
    CudaGraph,
    ReplicaActivations,
    /// The subject is the name of one of the optimizer's tensors.
    UnknownStandIn,
    MetaTensor,
    /// The subject is the name of the subclass.
    TensorSubclass,
    FreedStorage,
    StepWithoutBackward,
    StepWithoutModule,
    BackwardAfterLastStep,
    UnknownResumeStep,
    NestedRecording,
    /// Format 1 kept the first take of a repeated step.
    RepeatedWithOtherBits,
    FirstTakeDiffered,
    ChangedOnResume,
    StepsBeforeResume,
    WorldSizeChanged,
    /// The subject is the name of the container's class.
    OpaqueContainer,
    /// The subject is the type of the error.
    UnreadableTensor,
    /// The subject is the name that the script gave to the value.
    AddedNonNumber,
    AddedOutsideStep,
    /// The subject says what a widened run has computed in float32, and where.
    #[serde(rename = "stayed-in-32-bits")]
    StayedIn32Bits,
    #[serde(rename = "stayed-in-16-bits")]
    StayedIn16Bits,
    FixedDropout,
    OperatorsBesideCompiler,
    /// A note of format 1 that has no code of its own. The subject is its text.
    Note,
    /// The code of a later release.
    #[serde(untagged)]
    Later(String),
}

/// Something that a recorder could not see.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Unseen {
    pub code: UnseenKind,
    /// What it was, for the kinds that say so.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub subject: Option<String>,
}

impl From<UnseenKind> for Unseen {
    fn from(code: UnseenKind) -> Self {
        Self { code, subject: None }
    }
}

impl Unseen {
    /// The dtype by which a widened run is judged from here on.
    pub fn narrow_dtype(&self) -> Option<Dtype> {
        match self.code {
            UnseenKind::StayedIn32Bits => Some(Dtype::Float32),
            UnseenKind::StayedIn16Bits => Some(Dtype::Bfloat16),
            _ => None,
        }
    }
}
