//! A table as a log holds it, with its rows in base64.

use anyhow::{Context, Error, Result, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use serde::{Deserialize, Serialize};

use super::{Output, Row, Table, Token, rank_of};

/// An id, a position, a key and the marks.
const HEAD_BYTES: usize = 13;
const NO_POSITION: u32 = u32::MAX;
/// No norm is negative.
const NO_SKETCH: [f64; 4] = [-1.0, 0.0, 0.0, 0.0];

#[derive(Serialize, Deserialize)]
pub struct PackedTable {
    outputs: Vec<Output>,
    first_left_out: Option<u32>,
    /// Each id that has more rows than are kept, with the least key that is left out.
    crowded: Vec<(u32, f32)>,
    rows: String,
    /// One list for each row, or none at all.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    next: Vec<Vec<(u32, f32)>>,
}

impl PackedTable {
    pub fn row_bytes(outputs: usize, is_wide: bool) -> usize {
        HEAD_BYTES + outputs * if is_wide { 32 } else { 16 }
    }
}

impl From<Table> for PackedTable {
    fn from(table: Table) -> Self {
        let (mut bytes, is_wide) = (Vec::new(), table.is_wide());
        for Row { token, key, marks, sketches, .. } in table.rows() {
            let head = [token.id, token.position.unwrap_or(NO_POSITION), key.to_bits()];
            bytes.extend(head.into_iter().flat_map(u32::to_le_bytes).chain([*marks]));
            for number in sketches.iter().flat_map(|sketch| sketch.unwrap_or(NO_SKETCH)) {
                match is_wide {
                    true => bytes.extend(number.to_le_bytes()),
                    false => bytes.extend((number as f32).to_le_bytes()),
                }
            }
        }
        let crowded = table.groups.iter().filter_map(|(&rank, own)| Some((rank as u32, own.first_left_out?)));
        let has_next = table.rows().any(|row| !row.next.is_empty());
        Self {
            first_left_out: table.first_left_out,
            crowded: crowded.collect(),
            rows: STANDARD_NO_PAD.encode(bytes),
            next: table.rows().filter(|_| has_next).map(|row| row.next.clone()).collect(),
            outputs: table.outputs,
        }
    }
}

impl TryFrom<PackedTable> for Table {
    type Error = Error;

    fn try_from(PackedTable { outputs, first_left_out, crowded, rows, next }: PackedTable) -> Result<Self> {
        let mut table = Self { outputs, first_left_out, ..Self::default() };
        let bytes = STANDARD_NO_PAD.decode(rows).context("the tokens' rows are not base64")?;
        let (is_wide, mut next) = (table.is_wide(), next.into_iter());
        let rows = bytes.chunks_exact(PackedTable::row_bytes(table.outputs.len(), is_wide));
        ensure!(rows.remainder().is_empty(), "the last token's row is too short");
        for (head, rest) in rows.map(|row| row.split_at(HEAD_BYTES)) {
            let [id, position, key] = [0, 1, 2].map(|word| u32::from_le_bytes(head.as_chunks().0[word]));
            let numbers: Vec<f64> = match is_wide {
                true => rest.as_chunks().0.iter().map(|&own| f64::from_le_bytes(own)).collect(),
                false => rest.as_chunks().0.iter().map(|&own| f32::from_le_bytes(own).into()).collect(),
            };
            table.push(Row {
                token: Token { id, position: (position != NO_POSITION).then_some(position) },
                key: f32::from_bits(key),
                marks: head[HEAD_BYTES - 1],
                sketches: numbers
                    .as_chunks()
                    .0
                    .iter()
                    .map(|&own| (own != NO_SKETCH).then_some(own))
                    .collect(),
                next: next.next().unwrap_or_default(),
                step: 0,
            });
        }
        for (id, key) in crowded {
            table.groups.entry(rank_of(id)).or_default().first_left_out = Some(key);
        }
        Ok(table)
    }
}
