//! MLflow's file store: a file for each metric, with a time, a value and a step on each line.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use walkdir::WalkDir;

use crate::log::import::cell::{self, Reading};
use crate::log::import::{Format, Scalars, json, lines};
use crate::text;

/// Times are in milliseconds, and MLflow is younger than this one.
const EARLIEST: u64 = 1_000_000_000_000;
/// `meta.yaml` has the status as a number, from 1.
const STATUSES: [&str; 5] = ["RUNNING", "SCHEDULED", "FINISHED", "FAILED", "KILLED"];

/// Whether this is the text of one metric's file.
pub fn recognises(text: &str) -> bool {
    lines(text).next().is_some_and(|(_, line)| match line.split(' ').collect::<Vec<_>>()[..] {
        [time, value, ref rest @ ..] => {
            time.parse().is_ok_and(|time: u64| time >= EARLIEST)
                && Reading::parse(value).is_some()
                && rest.first().is_none_or(|step| step.parse::<i64>().is_ok())
        }
        _ => false,
    })
}

/// The metric has the name of its file, with the folders below `metrics`.
pub fn read_file(text: &str, path: &Path) -> Result<Scalars> {
    let folder = path.ancestors().skip(1).find(|folder| folder.ends_with("metrics")).or(path.parent());
    let mut scalars = Scalars::new(Format::Mlflow);
    add_metric(text, &name_below(folder.unwrap_or(path), path), &mut scalars)?;
    Ok(super::finish(scalars, folder.filter(|folder| folder.ends_with("metrics")).and_then(status)))
}

/// The folder of metrics, if `path` is that or the folder of its run.
pub fn metrics_folder(path: &Path) -> Option<PathBuf> {
    let starts_as_metric = |file: &PathBuf| text::read(file).is_ok_and(|text| recognises(&text));
    let folders = [path.join("metrics"), std::path::absolute(path).ok()?];
    let folders = folders.into_iter().filter(|folder| folder.ends_with("metrics"));
    folders.into_iter().find(|folder| {
        folder.is_dir() && files(folder).flatten().next().as_ref().is_some_and(starts_as_metric)
    })
}

pub fn read_folder(folder: &Path) -> Result<Scalars> {
    let mut scalars = Scalars::new(Format::Mlflow);
    for file in files(folder) {
        let file = file?;
        add_metric(&text::read(&file)?, &name_below(folder, &file), &mut scalars)
            .with_context(|| format!("in {}", file.display()))?;
    }
    let parameters = folder.with_file_name("params");
    for file in files(&parameters).flatten() {
        let setting = text::read(&file).ok().map(|text| json::setting(text.trim()));
        scalars.config.extend(setting.map(|setting| (name_below(&parameters, &file), setting)));
    }
    Ok(super::finish(scalars, status(folder)))
}

fn status(metrics: &Path) -> Option<&'static str> {
    let meta = text::read(&metrics.with_file_name("meta.yaml")).ok()?;
    let status = meta.lines().find_map(|line| line.strip_prefix("status:"))?.trim();
    let known = (1..).zip(STATUSES).find(|&(number, name)| status.parse() == Ok(number) || status == name);
    Some(known.map_or("unknown", |(_, name): (u8, _)| name))
}

fn files(folder: &Path) -> impl Iterator<Item = Result<PathBuf, walkdir::Error>> {
    let is_hidden = |entry: &walkdir::DirEntry| {
        entry.depth() > 0 && entry.file_name().as_encoded_bytes().starts_with(b".")
    };
    let entries =
        WalkDir::new(folder).sort_by_file_name().into_iter().filter_entry(move |entry| !is_hidden(entry));
    entries
        .map(|entry| entry.map(walkdir::DirEntry::into_path))
        .filter(|path| !path.as_ref().is_ok_and(|path| path.is_dir()))
}

fn name_below(folder: &Path, file: &Path) -> String {
    file.strip_prefix(folder).unwrap_or(file).display().to_string()
}

fn add_metric(text: &str, name: &str, scalars: &mut Scalars) -> Result<()> {
    for (number, line) in lines(text) {
        let (value, step) = match line.split_whitespace().collect::<Vec<_>>()[..] {
            [_, value] => (value, 0),
            // MLflow allows a negative step, which scripts use for what comes before training.
            [_, value, step, ..] if step.parse().is_ok_and(|step: i64| step < 0) => (value, 0),
            [_, value, step, ..] => (value, cell::require_step(step, number)?),
            _ => bail!("line {number} is not a time, a value and a step; mend or remove it"),
        };
        scalars.add(name, step, Reading::require(value, number)?)?;
    }
    Ok(())
}
