//! Compares two splits of a step whose microbatches are padded to other lengths, in the part that their rows share.

use std::collections::HashMap;
use std::path::Path;

use serde::Deserialize;

use super::reruns::read_trace;

/// One input or output of one microbatch, as `_rows.py` writes it.
#[derive(Deserialize)]
struct Part {
    name: String,
    is_input: bool,
    /// How many values each position has.
    width: u64,
    rows: Vec<Row>,
}

/// One number for each position of a sample.
type Row = Vec<f64>;

#[derive(Clone, Copy)]
enum Padding {
    Left,
    Right,
}

/// The relative distance of each output that could be compared.
pub type Distances = HashMap<String, f64>;

/// `None` unless the first input shows that both sides have the same samples in the same order.
pub fn distances(logs: [&Path; 2], rank: u32) -> Option<Distances> {
    let [whole, split]: [Vec<Part>; 2] = [read_trace(logs[0], rank).ok()?, read_trace(logs[1], rank).ok()?];
    let tokens = whole.iter().find(|part| part.is_input)?;
    let tokens = paired([&whole, &split], tokens)?;
    let padding = [Padding::Right, Padding::Left]
        .into_iter()
        .find(|padding| tokens.iter().all(|rows| padding.common(*rows).all(|[old, new]| old == new)))?;
    let pad = tokens.iter().find_map(|rows| padding.value(*rows));

    let distance = |part: &Part| {
        let (mut change, mut norm) = (0.0, 0.0);
        for (rows, tokens) in paired([&whole, &split], part)?.into_iter().zip(&tokens) {
            let has_positions = rows.map(Vec::len) == tokens.map(Vec::len);
            for ([old, new], [token, _]) in padding.common(rows).zip(padding.common(*tokens)) {
                // What a model computes for the padding itself may well depend on its length.
                if !has_positions || Some(token) != pad {
                    (change, norm) = (f64::hypot(change, new - old), f64::hypot(norm, old));
                }
            }
        }
        Some((part.name.clone(), change / norm.max(f64::MIN_POSITIVE)))
    };
    Some(whole.iter().filter(|part| !part.is_input).filter_map(distance).collect())
}

/// Each sample's row on both sides, over all microbatches.
fn paired<'a>(sides: [&'a [Part]; 2], like: &Part) -> Option<Vec<[&'a Row; 2]>> {
    let [old, new] = sides.map(|parts| {
        let own = parts.iter().filter(|part| {
            (&part.name, part.is_input, part.width) == (&like.name, like.is_input, like.width)
        });
        own.flat_map(|part| &part.rows).collect::<Vec<_>>()
    });
    (old.len() == new.len()).then(|| old.into_iter().zip(new).map(Into::into).collect())
}

impl Padding {
    fn common(self, rows: [&Row; 2]) -> impl Iterator<Item = [f64; 2]> {
        let length = rows[0].len().min(rows[1].len());
        let [old, new] = rows.map(|row| match self {
            Self::Left => &row[row.len() - length..],
            Self::Right => &row[..length],
        });
        old.iter().zip(new).map(|(old, new)| [*old, *new])
    }

    /// What the longer of two rows is padded with.
    fn value(self, [old, new]: [&Row; 2]) -> Option<f64> {
        let longer =
            Some(if old.len() > new.len() { old } else { new }).filter(|_| old.len() != new.len())?;
        match self {
            Self::Left => longer.first().copied(),
            Self::Right => longer.last().copied(),
        }
    }
}
