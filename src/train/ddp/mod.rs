//! Data parallelism: each rank trains on its share of the samples, and rank 0 judges the steps of all.

mod relay;
mod team;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

pub use relay::Relay;
pub use team::Team;

/// How a run is spread over processes.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Ddp {
    pub backend: Backend,
    pub ranks: u32,
}

/// What carries the gradients.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Backend {
    Gloo,
    Nccl,
}
