//! MLflow's file store: a file for each metric, with a time, a value and a step on each line.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use walkdir::WalkDir;

use super::cell::{self, Reading};
use super::{Format, Scalars, json, lines};
use crate::text;

/// Times are in milliseconds, and MLflow is younger than this one.
const EARLIEST: u64 = 1_000_000_000_000;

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
    Ok(scalars.finish())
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
        // A parameter that is a text is often the path of this one run, which would keep it from any vote.
        let number = text::read(&file).ok().filter(|text| Reading::parse(text).is_some());
        scalars
            .config
            .extend(number.map(|text| (name_below(&parameters, &file), json::setting(text.trim()))));
    }
    ensure!(!scalars.series.is_empty(), "it holds no number; check that the run logged any");
    Ok(scalars.finish())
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
    let mut points = Vec::new();
    for (number, line) in lines(text) {
        let (value, step) = match line.split_whitespace().collect::<Vec<_>>()[..] {
            [_, value] => (value, 0),
            // MLflow allows a negative step, which scripts use for what comes before training.
            [_, value, step, ..] if step.parse().is_ok_and(|step: i64| step < 0) => (value, 0),
            [_, value, step, ..] => (value, cell::require_step(step, number)?),
            _ => bail!("line {number} is not a time, a value and a step; mend or remove it"),
        };
        points.push((step, Reading::require(value, number)?));
    }
    // A script that gives no step leaves 0 on every line.
    let has_steps = points.len() == 1 || points.iter().any(|&(step, _)| step > 0);
    for (position, (step, reading)) in (0..).zip(points) {
        scalars.add(name, if has_steps { step } else { position }, reading)?;
    }
    Ok(())
}
