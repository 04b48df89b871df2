//! Other tools' logs, recognised by content. `docs/other-logs.md` lists the formats.

mod cell;
mod delimited;
mod hugging_face;
mod json;
mod megatron;
pub mod names;
mod piranha;
mod rows;
mod scalars;
mod superbench;
pub mod tensorboard;
#[cfg(test)]
mod tests;
mod torchtitan;

use std::io::Read;
use std::sync::LazyLock;

use anyhow::{Result, bail, ensure};
use regex::Regex;

pub use cell::Precision;
pub use scalars::{Format, Kind, Point, Scalars, Series, UNDATED};

use super::compression::Input;

/// Such a log is held in memory.
const LARGEST_TEXT: u64 = 256 << 20;
/// How far down a header or a first record may be.
const MOST_TITLE_LINES: usize = 100;

static TERMINAL_CODES: LazyLock<Regex> = LazyLock::new(|| regex(r"\x1b\[[0-9;?]*[A-Za-z]"));

/// The file is of no format that samerun knows.
#[derive(Debug)]
pub struct Unrecognised;

impl std::fmt::Display for Unrecognised {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str(
            "it is not a samerun log, nor one of SuperBench, Megatron-LM, torchtitan, Hugging Face, TensorBoard or \
             Piranha, nor CSV, TSV or JSON Lines with a column named step; make one with --generate-log",
        )
    }
}

impl std::error::Error for Unrecognised {}

/// `start` is a copy of the first bytes of `input`.
pub fn read(start: &[u8], input: Input, name: &str) -> Result<Vec<Scalars>> {
    let mut nodes = match tensorboard::recognises(start) {
        true => vec![tensorboard::read_file(input)?],
        false => read_text(&decode(start, input)?)?,
    };
    ensure!(
        nodes.iter().any(|node| !node.series.is_empty()),
        "it holds no number; check that the run logged any"
    );
    nodes.iter_mut().for_each(|node| node.name = name.into());
    Ok(nodes)
}

fn decode(start: &[u8], input: Input) -> Result<String> {
    ensure!(!crate::text::is_binary(start), Unrecognised);
    let mut bytes = Vec::new();
    input.take(LARGEST_TEXT + 1).read_to_end(&mut bytes)?;
    ensure!(
        bytes.len() as u64 <= LARGEST_TEXT,
        "it is larger than the limit of {} MiB for another tool's log; split it by steps",
        LARGEST_TEXT >> 20
    );
    let text = crate::text::decode_leniently(&bytes)?;
    Ok(if text.contains('\x1b') { TERMINAL_CODES.replace_all(&text, "").into_owned() } else { text })
}

fn read_text(text: &str) -> Result<Vec<Scalars>> {
    // Read as plain JSON Lines, it could pass on its loss alone.
    ensure!(
        !text.contains("\"seal\":"),
        "it is a samerun log that was edited or damaged in its header; restore it or generate it again"
    );
    for read in [superbench::read_console, piranha::read, json::read, delimited::read, torchtitan::read] {
        if let Some(nodes) = read(text)? {
            return Ok(nodes);
        }
    }
    bail!(Unrecognised)
}

/// The lines that are not blank, trimmed, with their numbers.
fn lines(text: &str) -> impl Iterator<Item = (usize, &str)> + Clone {
    // Joined files leave byte-order marks in the middle.
    let trimmed = text.lines().map(|line| line.trim_start_matches('\u{feff}').trim());
    (1..).zip(trimmed).filter(|(_, line)| !line.is_empty())
}

fn regex(pattern: &str) -> Regex {
    Regex::new(pattern).expect("the pattern is a constant")
}
