//! What `--by-token` keeps of a step. `docs/tokens.md` explains it, and `docs/log-format.md` has its fields.

mod findings;
mod table;
mod wire;

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

pub use findings::{
    OddTokens, SampledRows, SampledWeights, SamplerCheck, StaleWeight, Token, TokenCount, TokenDifference,
};
pub use table::{Group, Output, Row, Sketch, Table, rank_of};

use super::{Number, Samples};
use crate::fingerprint::keys::mix;

/// The bytes that one step may spend on each table, which keeps its line under 200 KB.
pub const MODULE_BYTES: usize = 105_000;
const END_BYTES: usize = 27_000;
const SEQUENCE_BYTES: usize = 6_000;

/// The tokens of one call of a model, or of many calls together. Those that a mask hides are not among them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tokens {
    pub count: u64,
    /// The sum of [`Tokens::term`] over their ids, which is the same in any order.
    pub sum: u64,
    pub sequences: u64,
    /// A digest of the calls' shapes, ids and masks, in their order.
    pub arrangement: u64,
    /// An id that seems to be padding, though no mask hides it, and how often it fills the edge of a batch.
    pub padding: Option<(u32, u64)>,
    pub has_masked: bool,
    /// How many tokens have each been added alone to a sequence that an earlier call began.
    pub decoded: u64,
    /// The outermost modules whose outputs have neither a row for each token nor one for each sequence.
    pub without_rows: BTreeSet<String>,
    /// One sketch over the last hidden states of all tokens, for a fault that no kept row has.
    pub total: [Number; 4],
    /// A few tokens, at every module.
    pub modules: Table,
    /// More tokens, at the last hidden state and the model's output.
    pub ends: Table,
    /// The outputs that have a row for each sequence, as a classifier's has. A row's id stands for all its sequence's.
    pub pooled: Table,
}

impl Tokens {
    pub fn term(id: u32) -> u64 {
        mix(u64::from(id) + 1)
    }

    /// Takes later calls. `steps` says how many steps' worth of rows there is room for.
    pub fn add(&mut self, other: &Self, steps: usize) {
        self.count = self.count.saturating_add(other.count);
        self.sum = self.sum.wrapping_add(other.sum) & Samples::MASK;
        self.sequences = self.sequences.saturating_add(other.sequences);
        self.arrangement = mix(self.arrangement ^ mix(other.arrangement)) & Samples::MASK;
        self.padding = match (self.padding, other.padding) {
            (Some((id, own)), Some((other, more))) if id == other => Some((id, own.saturating_add(more))),
            (own, other) => own.into_iter().chain(other).max_by_key(|&(id, votes)| (votes, id)),
        };
        self.has_masked |= other.has_masked;
        self.decoded = self.decoded.saturating_add(other.decoded);
        self.without_rows.extend(other.without_rows.iter().cloned());
        self.add_to_total(other.total.map(|number| number.0));
        self.modules.add(&other.modules, steps * MODULE_BYTES);
        self.ends.add(&other.ends, steps * END_BYTES);
        self.pooled.add(&other.pooled, steps * SEQUENCE_BYTES);
    }

    pub fn add_to_total(&mut self, [norm, sums @ ..]: Sketch) {
        self.total[0].0 = self.total[0].0.hypot(norm);
        self.total[1..].iter_mut().zip(sums).for_each(|(total, sum)| total.0 += sum);
    }

    /// Whether these may lack the last token of each of the `other`'s sequences, as a sampler's do.
    pub fn may_lack_ends_of(&self, other: &Self) -> bool {
        self.decoded > 0 && self.decoded >= other.sequences / 2
    }

    pub fn is_padded(&self) -> bool {
        self.has_masked || self.padding.is_some()
    }

    /// Gives each row the number of its step.
    pub fn date(&mut self, step: u64) {
        let tables = [&mut self.modules, &mut self.ends, &mut self.pooled];
        let groups = tables.into_iter().flat_map(|table| table.groups.values_mut());
        groups.flat_map(|group| &mut group.rows).for_each(|row| row.step = step);
    }
}
