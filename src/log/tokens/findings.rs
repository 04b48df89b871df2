//! What a comparison of tokens has found. `--check-sampler` compares within the job, so its steps carry this.

use serde::{Deserialize, Serialize};

use crate::log::Number;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Token {
    pub id: u32,
    /// Its place in its sequence, from 0.
    pub position: Option<u32>,
}

/// Tokens that an arrangement treats otherwise than the rest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum OddTokens {
    InPaddedRows,
    AfterBorder,
    Decoded,
}

impl OddTokens {
    pub const ALL: [Self; 3] = [Self::InPaddedRows, Self::Decoded, Self::AfterBorder];

    pub fn bit(self) -> u8 {
        1 << self as u8
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TokenCount {
    /// All the reference's.
    pub total: u64,
    pub paired: u64,
    pub paired_at_every_module: u64,
    /// Those that a router has sent elsewhere, and that are compared only up to it.
    pub flipped_routes: u64,
}

impl TokenCount {
    pub fn add(&mut self, other: Self) {
        self.total = self.total.saturating_add(other.total);
        self.paired = self.paired.saturating_add(other.paired);
        self.paired_at_every_module =
            self.paired_at_every_module.saturating_add(other.paired_at_every_module);
        self.flipped_routes = self.flipped_routes.saturating_add(other.flipped_routes);
    }
}

/// The first output at which paired tokens differ.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TokenDifference {
    pub output: String,
    /// The first of the affected tokens, with its step and its relative distance. A pooled output has none.
    pub token: Option<Token>,
    pub step: u64,
    pub distance: Number,
    pub affected: u64,
    pub paired: u64,
    /// The narrowest kinds that all the affected tokens are of, and some others are not.
    pub only: Vec<OddTokens>,
    /// False if rounding could have caused it.
    pub is_certain: bool,
}

/// One step's sampler, held to its trainer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SamplerCheck {
    pub weights: SampledWeights,
    /// They are compared only where the weights are the trainer's of this step.
    pub rows: Option<SampledRows>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SampledWeights {
    /// How many steps old most of them are.
    pub lag: u64,
    /// How many are the trainer's of that age.
    pub proved: u64,
    pub stale: Option<StaleWeight>,
    /// Those that nothing of the trainer's is known to stand for.
    pub unproved: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StaleWeight {
    pub name: String,
    /// How many steps old it is, if the trainer has ever had it.
    pub lag: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SampledRows {
    pub count: TokenCount,
    /// A token of the trainer's for which the sampler has no row.
    pub lacking: Option<Token>,
    pub difference: Option<TokenDifference>,
    /// The absolute differences of the log-probabilities of the sampled tokens: their number, their sum and the largest.
    pub mismatch: (u64, Number, Number),
    /// The output at which the rows' distance rises most.
    pub steepest: Option<String>,
}
