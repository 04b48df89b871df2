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
pub use scalars::{Format, Kind, Point, Scalars, Series, UNDATED, Unread};

use super::compression::Input;
use crate::text::{self, Decoded};

/// Such a log is held in memory.
const LARGEST_TEXT: u64 = 256 << 20;
/// How far down a header or a first record may be.
const MOST_TITLE_LINES: usize = 100;

static COLOUR_CODES: LazyLock<Regex> = LazyLock::new(|| regex(r"\x1b\[[0-9;?]*[A-Za-z]"));

/// The file is of no format that samerun knows.
#[derive(Debug, thiserror::Error)]
#[error(
    "it is not a samerun log, nor one of SuperBench, Megatron-LM, torchtitan, Hugging Face, TensorBoard or \
     Piranha, nor CSV, TSV or JSON Lines with a column named step; make one with --generate-log"
)]
pub struct Unrecognised;

/// Why a log that could be read is not that of a whole run.
#[derive(Debug, thiserror::Error)]
enum ImportFailure {
    #[error("an event file is cut off inside a record: its run was killed or is still going")]
    EventsCutOff,
    #[error("the benchmark failed: {metric} is {value}; run it again")]
    BenchmarkFailed { metric: String, value: String },
    #[error(
        "{name} ends at step {last} while the rows go on to {end}; if it became NaN, save the file with nan for the blanks"
    )]
    LossStops { name: String, last: u64, end: u64 },
}

/// `start` is a copy of the first bytes of `input`.
pub fn read(start: &[u8], input: Input, name: &str) -> Result<Vec<Scalars>> {
    let mut nodes = match tensorboard::recognises(start) {
        true => vec![tensorboard::read_file(input)?],
        false => read_file(input)?,
    };
    ensure!(
        nodes.iter().any(|node| !node.series.is_empty()),
        "it holds no number; check that the run logged any"
    );
    nodes.iter_mut().for_each(|node| node.name = name.into());
    Ok(nodes)
}

fn read_file(input: Input) -> Result<Vec<Scalars>> {
    let mut bytes = Vec::new();
    input.take(LARGEST_TEXT + 1).read_to_end(&mut bytes)?;
    ensure!(
        bytes.len() as u64 <= LARGEST_TEXT,
        "it is larger than the limit of {} MiB for another tool's log; split it by steps",
        LARGEST_TEXT >> 20
    );
    let Decoded { text, has_stray_bytes } = text::decode(&bytes);
    // Without its NULs, UTF-16 that has no byte-order mark is plain text.
    let text = text::with_unix_line_ends(COLOUR_CODES.replace_all(&text.replace('\0', ""), "").into_owned());
    let mut nodes = read_text(&text)?;
    if has_stray_bytes {
        nodes.iter_mut().for_each(|node| node.mark_damaged_names(&text));
    }
    Ok(nodes)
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
