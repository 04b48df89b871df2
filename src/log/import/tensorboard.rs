//! TensorBoard's event files: protocol buffers in records with checksums.

use std::collections::{HashMap, HashSet};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use anyhow::{Context, Result, bail, ensure};
use prost::Message;
use regex::Regex;

use super::ImportFailure;
use super::cell::Reading;
use super::{Format, LARGEST_RECORD, Scalars, Series, regex};
use crate::log::compression::{self, Input};

const DEEPEST_FOLDER: usize = 8;
/// A writer with a `purge_step` begins with a session of this status, which voids that step and the later ones.
const START: i32 = 1;

/// Writers name a folder by the time, as `1798613902.28`, `Dec30_10-03-47_host`, `run_20261230-1003` or `10-03-47`.
static DATE: LazyLock<Regex> = LazyLock::new(|| {
    regex(
        r"^\d{10}(\.\d+)?$|^[A-Z][a-z]{2}\d\d_\d\d-\d\d-\d\d.*|^\d\d-\d\d-\d\d$|20\d\d-?[01]\d-?[0-3]\d([-_T ]?\d\d([-_:]?\d\d){1,2})?",
    )
});

// The fields of `event.proto`, `summary.proto` and `tensor.proto` that hold scalars.
#[derive(Message)]
struct Event {
    #[prost(int64, tag = "2")]
    step: i64,
    #[prost(message, tag = "5")]
    summary: Option<Summary>,
    #[prost(message, tag = "7")]
    session: Option<Session>,
}

#[derive(Message)]
struct Session {
    #[prost(int32, tag = "1")]
    status: i32,
}

#[derive(Message)]
struct Summary {
    #[prost(message, repeated, tag = "1")]
    values: Vec<Tagged>,
}

#[derive(Message)]
struct Tagged {
    #[prost(string, tag = "1")]
    tag: String,
    #[prost(float, optional, tag = "2")]
    simple: Option<f32>,
    #[prost(message, boxed, tag = "8")]
    tensor: Option<Box<Tensor>>,
}

#[derive(Message)]
struct Tensor {
    #[prost(int32, tag = "1")]
    dtype: i32,
    #[prost(bytes, tag = "4")]
    content: Vec<u8>,
    #[prost(float, repeated, tag = "5")]
    floats: Vec<f32>,
    #[prost(double, repeated, tag = "6")]
    doubles: Vec<f64>,
    #[prost(int32, repeated, tag = "7")]
    integers: Vec<i32>,
    #[prost(int64, repeated, tag = "10")]
    longs: Vec<i64>,
}

impl Tensor {
    fn scalar(&self) -> Option<Reading> {
        let content = self.content.as_slice();
        match (&self.floats[..], &self.doubles[..], &self.integers[..], &self.longs[..], self.dtype) {
            (&[value], ..) => Some(Reading::float32(value)),
            (_, &[value], ..) => Some(Reading::float64(value)),
            (_, _, &[value], ..) => Some(Reading::float64(value.into())),
            (.., &[value], _) => Some(Reading::float64(value as f64)),
            (.., 1) => content.try_into().ok().map(f32::from_le_bytes).map(Reading::float32),
            (.., 2) => content.try_into().ok().map(f64::from_le_bytes).map(Reading::float64),
            _ => None,
        }
    }
}

pub(super) fn checksum(bytes: &[u8]) -> [u8; 4] {
    crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
}

pub fn recognises(start: &[u8]) -> bool {
    start.get(..12).is_some_and(|start| checksum(&start[..8]) == start[8..])
}

pub fn is_event_file(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.to_string_lossy().contains("tfevents")) && !path.is_dir()
}

pub(super) fn read_file(input: Input) -> Result<Scalars> {
    let mut scalars = Scalars::new(Format::Tensorboard);
    add_events(input, "", &mut HashSet::new(), &mut scalars)?;
    Ok(scalars.finish())
}

/// The files in order of name, and so of time. Those of a subfolder have its name before their tags.
pub(super) fn read_folder(folder: &Path) -> Result<Scalars> {
    let mut files = Vec::new();
    find_event_files(folder, 0, &mut files)?;
    ensure!(
        !files.is_empty(),
        "it is a folder without TensorBoard events, and no run of Weights & Biases or MLflow; name a log or a run inside it"
    );
    files.sort_by(|one, other| one.file_name().cmp(&other.file_name()));
    // Names are paired with those of another run, whose folders have other dates.
    let prefix = |file: &Path| -> String {
        let inner = file.parent().and_then(|parent| parent.strip_prefix(folder).ok()).into_iter().flatten();
        let undated = inner.map(|name| DATE.replace_all(&name.to_string_lossy(), "").into_owned());
        undated.filter(|name| !name.is_empty()).map(|name| name + "/").collect()
    };
    let is_flat = files.iter().all(|file| prefix(file) == prefix(&files[0]));
    let (mut scalars, mut names) = (Scalars::new(Format::Tensorboard), HashMap::<_, HashSet<_>>::new());
    let mut folders = HashSet::new();
    for file in &files {
        let prefix = if is_flat { String::new() } else { prefix(file) };
        let counts: Vec<_> = scalars.series.iter().map(|series| series.points.len()).collect();
        add_events(compression::open(file)?, &prefix, names.entry(prefix.clone()).or_default(), &mut scalars)
            .with_context(|| format!("in {}", file.display()))?;
        ensure!(
            !folders.insert(file.parent()) || !scalars.series.iter().zip(counts).any(begins_anew),
            "{} begins at the first step again, so it holds another run; name the folder of one run",
            file.parent().unwrap_or(file).display()
        );
    }
    ensure!(!scalars.series.is_empty(), "its events hold no scalar; check that the run logged any");
    Ok(scalars.finish())
}

/// Whether the points after the first `count` run from the first step again. One alone may come from `add_hparams`.
fn begins_anew((series, count): (&Series, usize)) -> bool {
    let mut later = series.points.iter().skip(count).map(|point| point.step);
    count > 0 && later.next() <= series.steps().next() && later.next().is_some()
}

fn find_event_files(folder: &Path, depth: usize, files: &mut Vec<PathBuf>) -> Result<()> {
    let mut entries = folder.read_dir()?.collect::<Result<Vec<_>, _>>()?;
    entries.sort_by_key(|entry| entry.file_name());
    for entry in entries {
        if is_event_file(&entry.path()) {
            files.push(entry.path());
        } else if entry.file_type()?.is_dir() && depth < DEEPEST_FOLDER {
            find_event_files(&entry.path(), depth + 1, files)?;
        }
    }
    Ok(())
}

/// `names` are those of the series that this folder has written so far.
fn add_events(
    mut input: Input,
    prefix: &str,
    names: &mut HashSet<String>,
    scalars: &mut Scalars,
) -> Result<()> {
    let mut take = |count: u64| {
        let mut bytes = Vec::new();
        input.by_ref().take(count).read_to_end(&mut bytes).map(|_| bytes)
    };
    for number in 1.. {
        let damaged = || format!("record {number} is damaged; copy the file again");
        let head = take(12)?;
        let length = match head.first_chunk() {
            _ if head.is_empty() => return Ok(()),
            Some(&length) if recognises(&head) => u64::from_le_bytes(length),
            _ if head.len() < 12 => break,
            _ => bail!(damaged()),
        };
        ensure!(
            length <= LARGEST_RECORD,
            "record {number} is larger than the limit of {} MiB",
            LARGEST_RECORD >> 20
        );
        let record = take(length + 4)?;
        let Some((data, sum)) = record.split_last_chunk().filter(|(data, _)| data.len() as u64 == length)
        else {
            break;
        };
        ensure!(checksum(data) == *sum, damaged());
        let event = Event::decode(data).with_context(damaged)?;
        if event.session.is_some_and(|session| session.status == START) {
            let own = scalars.series.iter_mut().filter(|series| names.contains(&series.name));
            own.for_each(|series| series.points.retain(|point| (point.step as i64) < event.step));
        }
        for Tagged { tag, simple, tensor } in event.summary.into_iter().flat_map(|summary| summary.values) {
            let reading = simple.map(Reading::float32).or_else(|| tensor?.scalar());
            match reading.zip(u64::try_from(event.step).ok()) {
                Some((reading, step)) => {
                    let name = format!("{prefix}{tag}");
                    scalars.add(&name, step, reading)?;
                    names.insert(name);
                }
                None => scalars.leave_out(super::Unread::OtherEvents),
            }
        }
    }
    scalars.failure = Some(ImportFailure::EventsCutOff.into());
    Ok(())
}
