//! A sample of tokens' rows, of a fixed size, which two runs choose alike however they arrange their tokens.
//!
//! Ids are ranked by a hash, and the first are kept. Of an id that is too frequent, the rows with the least keys are.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::wire::PackedTable;
use super::{OddTokens, Token, Tokens};
use crate::fingerprint::Dtype;

/// The norm of a row, and three sums of its elements under fixed random signs.
pub type Sketch = [f64; 4];

/// Pairing takes the square of this for each id.
const MOST_OF_ONE_ID: usize = 128;
/// However large a model is, there is room for so many tokens.
const LEAST_ROWS: usize = 8;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(into = "PackedTable", try_from = "PackedTable")]
pub struct Table {
    pub outputs: Vec<Output>,
    /// By [`rank_of`] their ids.
    pub groups: BTreeMap<u64, Group>,
    /// The first id that has found no room. No id after it is kept either.
    pub first_left_out: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Output {
    pub name: String,
    pub width: u64,
    pub dtype: Dtype,
    /// Whether it depends on a router's choice, which rounding can flip.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_routed: bool,
}

/// The rows of one id.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Group {
    pub rows: Vec<Row>,
    /// The least key that has found no room.
    pub first_left_out: Option<f32>,
}

/// One token.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Row {
    pub token: Token,
    /// It follows from the token's last hidden state, so it is nearly the same in any healthy run.
    pub key: f32,
    /// A sum of [`OddTokens::bit`] and [`Row::IS_LAST`].
    pub marks: u8,
    /// One for each output. A sampler has logits for only some tokens.
    pub sketches: Vec<Option<Sketch>>,
    /// The log-probabilities of the ids that may have come next. Only `--check-sampler` has them.
    pub next: Vec<(u32, f32)>,
    /// No log holds it.
    pub step: u64,
}

pub fn rank_of(id: u32) -> u64 {
    Tokens::term(id) << 32 | u64::from(id)
}

impl Row {
    /// It ends its sequence, as far as its call has it.
    pub const IS_LAST: u8 = 8;

    pub fn is_last(&self) -> bool {
        self.marks & Self::IS_LAST > 0
    }

    pub fn is(&self, kind: OddTokens) -> bool {
        self.marks & kind.bit() > 0
    }
}

impl Table {
    /// How many rows fit into `bytes`, and how many of them one id may have.
    pub fn room(outputs: usize, is_wide: bool, bytes: usize) -> [usize; 2] {
        const BYTES_OF_NAME: usize = 64;
        let rows = bytes.saturating_sub(BYTES_OF_NAME * outputs) / PackedTable::row_bytes(outputs, is_wide);
        let rows = rows.max(LEAST_ROWS);
        [rows, (rows / 4).min(MOST_OF_ONE_ID)]
    }

    pub fn is_wide(&self) -> bool {
        self.outputs.iter().any(|output| output.dtype == Dtype::Float64)
    }

    pub fn rows(&self) -> impl Iterator<Item = &Row> {
        self.groups.values().flat_map(|group| &group.rows)
    }

    pub fn push(&mut self, row: Row) {
        self.groups.entry(rank_of(row.token.id)).or_default().rows.push(row);
    }

    /// Whether this id would be here, if it had occurred.
    pub fn covers(&self, id: u32) -> bool {
        self.first_left_out.is_none_or(|first| rank_of(id) < rank_of(first))
    }

    pub(super) fn add(&mut self, other: &Self, bytes: usize) {
        self.first_left_out =
            self.first_left_out.into_iter().chain(other.first_left_out).min_by_key(|&id| rank_of(id));
        let places = self.make_places(&other.outputs);
        for (&rank, more) in &other.groups {
            if !self.covers(rank as u32) {
                break;
            }
            let group = self.groups.entry(rank).or_default();
            group.first_left_out =
                group.first_left_out.into_iter().chain(more.first_left_out).reduce(f32::min);
            for row in &more.rows {
                let mut sketches = vec![None; self.outputs.len()];
                places.iter().zip(&row.sketches).for_each(|(&place, sketch)| sketches[place] = *sketch);
                group.rows.push(Row { sketches, next: row.next.clone(), ..*row });
            }
        }
        self.shrink_to(bytes);
    }

    /// Where each of these outputs is. One that is new goes after the one before it.
    fn make_places(&mut self, outputs: &[Output]) -> Vec<usize> {
        let find = |known: &[Output], output: &Output, from: usize| {
            (from..known.len()).chain(0..from).find(|&place| known[place] == *output)
        };
        let shared = outputs.iter().find_map(|output| find(&self.outputs, output, 0));
        let mut next = shared.unwrap_or(self.outputs.len());
        for output in outputs {
            next = 1 + find(&self.outputs, output, next).unwrap_or_else(|| {
                self.outputs.insert(next, output.clone());
                let rows = self.groups.values_mut().flat_map(|group| &mut group.rows);
                rows.for_each(|row| row.sketches.insert(next, None));
                next
            });
        }
        let place = |next: &mut usize, output| {
            *next = 1 + find(&self.outputs, output, *next)?;
            Some(*next - 1)
        };
        outputs.iter().scan(0, place).collect()
    }

    fn shrink_to(&mut self, bytes: usize) {
        let [mut room, of_one_id] = Self::room(self.outputs.len(), self.is_wide(), bytes);
        let end = self.first_left_out.map_or(u64::MAX, rank_of);
        for (&rank, Group { rows, first_left_out }) in self.groups.range_mut(..end) {
            rows.retain(|row| first_left_out.is_none_or(|first| row.key <= first));
            if rows.len() > of_one_id {
                rows.sort_by(|one, other| one.key.total_cmp(&other.key));
                *first_left_out = Some(rows[of_one_id].key);
                rows.truncate(of_one_id);
            }
            let Some(left) = room.checked_sub(rows.len()) else {
                self.first_left_out = Some(rank as u32);
                break;
            };
            room = left;
        }
        self.groups.split_off(&self.first_left_out.map_or(u64::MAX, rank_of));
    }
}
