//! Other tools' logs, recognised by content. `docs/other-logs.md` lists the formats.

mod blanks;
mod cell;
mod console;
mod crash;
mod delimited;
mod hugging_face;
mod json;
mod megatron;
pub mod mlflow;
pub mod names;
mod piranha;
mod points;
mod rows;
mod scalars;
mod steps;
mod superbench;
pub mod tensorboard;
#[cfg(test)]
mod tests;
mod torchtitan;
pub mod wandb;

use std::io::{BufReader, Read};
use std::path::Path;

use anyhow::{Result, ensure};
use regex::Regex;

pub use cell::Precision;
pub use points::{Point, Points};
pub use scalars::{Format, Kind, Scalars, Series, UNDATED, Unread, Values};
pub use steps::{Hints, Numbering, StepFrom, StepSource};

use super::compression::{self, Input};
use crate::text;

/// A text's format is told by this much of it.
const HEAD: u64 = 8 << 20;
/// A log of any format but console output is held in memory.
const LARGEST_TEXT: u64 = 256 << 20;
/// One record of a binary log is held in memory.
const LARGEST_RECORD: u64 = 256 << 20;
/// How far down a header or a first record may be.
const MOST_TITLE_LINES: usize = 100;

/// The file is of no format that samerun knows.
#[derive(Debug, thiserror::Error)]
#[error(
    "it is not a samerun log, nor console output with repeated lines of names and numbers, nor CSV or TSV with a \
     column named step, nor a log of SuperBench, Megatron-LM, torchtitan, Hugging Face, TensorBoard, \
     Weights & Biases, MLflow or Piranha; make one with --generate-log"
)]
pub struct Unrecognised;

/// Why a log that could be read is not that of a whole run.
#[derive(Debug, thiserror::Error)]
enum ImportFailure {
    #[error("an event file is cut off inside a record: its run was killed or is still going")]
    EventsCutOff,
    #[error("its run has crashed, as line {line} shows; if the training was whole by then, remove that")]
    Crashed { line: usize },
    #[error(
        "its run has not finished: it was killed or is still going; to compare a part, end --steps at a step that both have"
    )]
    NoExit,
    #[error(
        "its run was set back, and then ends at step {last}, short of the {end} that it had reached; let it finish"
    )]
    UnfinishedRestart { last: u64, end: u64 },
    #[error("its run has ended with exit code {0}; run it again")]
    ExitCode(i32),
    #[error(
        "its run has not finished: MLflow has it as {0}; to compare a part, end --steps at a step that both have"
    )]
    Status(String),
    #[error(
        "{0} is 0 in every step, which is how the Trainer logs NaN; run it with logging_nan_inf_filter=False"
    )]
    OnlyZeros(String),
    #[error("the benchmark failed: {metric} is {value}; run it again")]
    BenchmarkFailed { metric: String, value: String },
    #[error(
        "{name} ends at step {last} while the rows go on to {end}; if it became NaN, save the file with nan for the blanks"
    )]
    LossStops { name: String, last: u64, end: u64 },
    #[error(
        "{unit} {number} has no {name}, where one belongs; if it was NaN, save the file with nan for the blanks, as \
         to_csv(na_rep=\"nan\") does"
    )]
    BlankLoss { name: String, unit: &'static str, number: usize },
}

/// `start` is a copy of the first bytes of `input`.
pub fn read(start: &[u8], input: Input, name: &str, hints: &Hints) -> Result<Vec<Scalars>> {
    let nodes = match () {
        _ if tensorboard::recognises(start) => vec![tensorboard::read_file(input)?],
        _ if wandb::recognises(start) => vec![wandb::read_file(input, hints)?],
        _ if mlflow::database::recognises(start) => mlflow::database::read_copy(input, None)?,
        _ => read_file(input, Path::new(name), hints)?,
    };
    named(nodes, name)
}

/// Reads what is no stream of bytes: a folder, or runs in a database. `None` for any other path.
pub fn read_in_place(path: &Path, hints: &Hints) -> Result<Option<Vec<Scalars>>> {
    let choice = mlflow::database::split_choice(path);
    let (file, choice) = choice.as_ref().map_or((path, None), |(file, choice)| (file, Some(*choice)));
    let nodes = if path.is_dir() {
        vec![read_folder(path, hints)?]
    } else if mlflow::database::is_in_place(file) {
        mlflow::database::read(file, choice)?
    } else if choice.is_some() {
        let (start, input) = compression::peek(compression::open(file)?, 16)?;
        ensure!(
            mlflow::database::recognises(&start),
            "only a database of MLflow takes a run after #; leave that out"
        );
        mlflow::database::read_copy(input, choice)?
    } else {
        return Ok(None);
    };
    named(nodes, &path.display().to_string()).map(Some)
}

/// Whether the folder is that of one run of MLflow or of Weights & Biases.
pub fn is_tracked_run(folder: &Path) -> bool {
    mlflow::files::metrics_folder(folder).is_some() || wandb::run_files(folder).len() == 1
}

fn read_folder(folder: &Path, hints: &Hints) -> Result<Scalars> {
    match mlflow::files::metrics_folder(folder) {
        Some(metrics) => mlflow::files::read_folder(&metrics),
        None => wandb::read_folder(folder, hints)?.map_or_else(|| tensorboard::read_folder(folder), Ok),
    }
}

fn named(mut nodes: Vec<Scalars>, name: &str) -> Result<Vec<Scalars>> {
    ensure!(
        nodes.iter().any(|node| !node.series.is_empty()),
        "it holds no number; check that the run logged any"
    );
    for node in &mut nodes {
        node.name = name.into();
        // A report shows the settings that differ, and a script may have logged its keys among them.
        node.config.retain(|name, value| !(value.is_string() && crate::secret::names_a_secret(name)));
        hugging_face::unmask_nan(node);
    }
    Ok(nodes)
}

fn read_file(input: Input, path: &Path, hints: &Hints) -> Result<Vec<Scalars>> {
    let mut input = text::as_utf8(input);
    let mut bytes = Vec::new();
    let mut is_whole = (input.by_ref().take(HEAD).read_to_end(&mut bytes)? as u64) < HEAD;
    if !is_whole && has_known_format(&plain_text(&bytes), hints) {
        input.by_ref().take(LARGEST_TEXT - HEAD + 1).read_to_end(&mut bytes)?;
        is_whole = bytes.len() as u64 <= LARGEST_TEXT;
        // JSON Lines are console output too.
        ensure!(
            is_whole || bytes.trim_ascii_start().starts_with(b"{\""),
            "it is larger than the limit of {} MiB for a table; split it by steps",
            LARGEST_TEXT >> 20
        );
    }
    if !is_whole {
        let scalars = console::read(BufReader::new(std::io::Cursor::new(bytes).chain(input)), hints)?;
        return Ok(vec![scalars.ok_or(Unrecognised)?]);
    }
    let text = plain_text(&bytes);
    let mut nodes = read_text(&text, path, hints, || console::read(&bytes[..], hints))?;
    if std::str::from_utf8(&bytes).is_err() {
        nodes.iter_mut().for_each(|node| node.mark_damaged_names(&text));
    }
    Ok(nodes)
}

/// Joined files leave byte-order marks in the middle. Without its NULs, UTF-16 that has no such mark is plain text.
fn plain_text(bytes: &[u8]) -> String {
    let text = text::with_unix_line_ends(String::from_utf8_lossy(bytes).replace(['\0', '\u{feff}'], ""));
    text.split_inclusive('\n').map(text::without_controls).collect()
}

fn has_known_format(head: &str, hints: &Hints) -> bool {
    let head = head.rsplit_once('\n').map_or(head, |(whole_lines, _)| whole_lines);
    [superbench::is_console, piranha::recognises, json::recognises, mlflow::files::recognises]
        .iter()
        .any(|is| is(head))
        || matches!(delimited::read(head, hints), Ok(Some(_)))
        || matches!(torchtitan::read(head), Ok(Some(_)))
}

fn read_text(
    text: &str,
    path: &Path,
    hints: &Hints,
    read_console: impl FnOnce() -> Result<Option<Scalars>>,
) -> Result<Vec<Scalars>> {
    // Read as plain JSON Lines, it could pass on its loss alone.
    ensure!(
        !text.contains("\"seal\":"),
        "it is a samerun log that was edited or damaged in its header; restore it or generate it again"
    );
    if mlflow::files::recognises(text) {
        return Ok(vec![mlflow::files::read_file(text, path)?]);
    }
    for read in [superbench::read_console, piranha::read] {
        if let Some(mut nodes) = read(text)? {
            if let Some((line, _)) = crash::last(text).filter(|(_, rest)| !matches!(read(rest), Ok(Some(_))))
            {
                for node in &mut nodes {
                    node.failure.get_or_insert_with(|| ImportFailure::Crashed { line }.into());
                }
            }
            return Ok(nodes);
        }
    }
    // Console output often holds a piece of JSON, or a line that looks like a header.
    let is_json = json::recognises(text);
    let table = json::read(text, hints)
        .and_then(|nodes| nodes.map_or_else(|| delimited::read(text, hints), |nodes| Ok(Some(nodes))));
    let is_settled = match &table {
        Ok(nodes) => nodes.iter().flatten().any(|node| !node.series.is_empty()),
        Err(_) => is_json,
    };
    // The lines that spoil a table must not be compared in its place.
    let has_table = |log: &Scalars| {
        delimited::losses(text, hints).iter().all(|loss| log.series.iter().any(|series| series.name == *loss))
    };
    if !is_settled && let Some(scalars) = read_console()?.filter(has_table) {
        return Ok(vec![scalars]);
    }
    Ok(table?.map_or_else(|| torchtitan::read(text), |nodes| Ok(Some(nodes)))?.ok_or(Unrecognised)?)
}

/// The lines that are not blank, trimmed, with their numbers.
fn lines(text: &str) -> impl Iterator<Item = (usize, &str)> + Clone {
    let trimmed = text.lines().map(str::trim);
    (1..).zip(trimmed).filter(|(_, line)| !line.is_empty())
}

fn regex(pattern: &str) -> Regex {
    Regex::new(pattern).expect("the pattern is a constant")
}
