//! What `--guard` has computed twice in one step.

use serde::{Deserialize, Serialize};

use super::Phase;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Guarded {
    /// The activations that checkpointing has computed again, with the same bits.
    pub recomputed: u64,
    /// The operators that an audit has run again, and those that it had to leave alone.
    pub audited: u64,
    pub unaudited: u64,
    /// What was first seen in this step not to repeat, by its nature.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub unrepeatable: Vec<String>,
    /// What has been slightly off the only time that it was recomputed so far.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub undecided: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mismatch: Option<Mismatch>,
}

/// Two computations of one thing that gave other bits.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Mismatch {
    pub kind: MismatchKind,
    pub phase: Phase,
    pub module: Option<String>,
    pub operator: Option<String>,
    /// The autograd node that ran the operator.
    pub backward_of: Option<String>,
    /// A file and a line.
    pub source: Option<String>,
    pub device: String,
    /// A small mismatch in a module's first step is a fault only once a later step has shown that it repeats.
    pub steps_ago: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum MismatchKind {
    Audited,
    Recomputed,
    /// The recomputation was far off, and had never yet agreed.
    NeverRecomputed,
}
