//! MLflow's SQLite store, which holds every run of every experiment.

use std::collections::HashMap;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rusqlite::config::DbConfig;
use rusqlite::limits::Limit;
use rusqlite::{Connection, ErrorCode, OpenFlags};

use crate::log::compression::Input;
use crate::log::import::cell::Reading;
use crate::log::import::{Format, Scalars, Unrecognised, json};
use crate::spelling::Suggestion;

const MAGIC: &[u8] = b"SQLite format 3\0";
/// A job cannot write while a query runs, so each query is short.
const ROWS_AT_ONCE: i64 = 20_000;
const LONGEST_WAIT: Duration = Duration::from_secs(30);
const LONGEST_VALUE: i32 = 1 << 20;
const LARGEST_COPY: u64 = 4 << 30;

/// A parent run without metrics only groups its children, and is left out.
const RUNS: &str =
    "SELECT run_uuid, coalesce(runs.name, ''), coalesce(experiments.name, ''), coalesce(status, 'unknown')
    FROM runs LEFT JOIN experiments USING (experiment_id)
    WHERE runs.lifecycle_stage IS NOT 'deleted'
    AND (EXISTS (SELECT 1 FROM metrics WHERE metrics.run_uuid = runs.run_uuid)
        OR run_uuid NOT IN (SELECT value FROM tags WHERE key = 'mlflow.parentRunId' AND value NOT NULL))
    ORDER BY start_time, run_uuid";
const METRICS: &str = "SELECT rowid, key, step, value, is_nan FROM metrics
    WHERE run_uuid = ?1 AND rowid > ?2 ORDER BY rowid LIMIT ?3";
const PARAMETERS: &str = "SELECT key, value FROM params WHERE run_uuid = ?1 ORDER BY key";

struct Run {
    id: String,
    name: String,
    experiment: String,
    status: String,
}

pub fn recognises(start: &[u8]) -> bool {
    start.starts_with(MAGIC)
}

/// The file and the runs that a path such as `mlflow.db#baseline` names, unless a file has that very name.
pub fn split_choice(path: &Path) -> Option<(PathBuf, &str)> {
    let text = path.to_str().filter(|_| !path.exists())?;
    let mut splits = text.match_indices('#').map(|(end, _)| (PathBuf::from(&text[..end]), &text[end + 1..]));
    splits.find(|(file, _)| file.is_file())
}

/// Whether SQLite can open the file where it lies, and so see what a job has only put into its journal.
pub fn is_in_place(path: &Path) -> bool {
    let mut start = [0; MAGIC.len()];
    path.is_file()
        && std::fs::File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok()
        && recognises(&start)
}

/// Reads a store that is compressed, or comes through a pipe.
pub fn read_copy(input: Input, choice: Option<&str>) -> Result<Vec<Scalars>> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("store");
    let size = std::io::copy(&mut input.take(LARGEST_COPY + 1), &mut std::fs::File::create(&path)?)?;
    ensure!(
        size <= LARGEST_COPY,
        "it is larger than the limit of {} GiB for a copy; name the plain file",
        LARGEST_COPY >> 30
    );
    read(&path, choice)
}

/// The runs that have `choice` for their name, their ID or their experiment, or else all.
pub fn read(path: &Path, choice: Option<&str>) -> Result<Vec<Scalars>> {
    read_runs(path, choice).map_err(|error| {
        let Some(cause) = error.downcast_ref::<rusqlite::Error>() else { return error };
        let remedy = match cause.sqlite_error_code() {
            Some(ErrorCode::DatabaseBusy | ErrorCode::DatabaseLocked) => "try again when its job writes less",
            Some(ErrorCode::ReadOnly | ErrorCode::CannotOpen) => {
                "open it once with MLflow, which settles its journal, or copy it to a folder of your own"
            }
            _ => "it is damaged, or not as MLflow writes it; copy it again while no job writes to it",
        };
        anyhow::anyhow!("SQLite says \"{cause}\"; {remedy}")
    })
}

fn read_runs(path: &Path, choice: Option<&str>) -> Result<Vec<Scalars>> {
    let store = open(path)?;
    // The status is read first, so a run that has finished by then has all its metrics.
    let run = |row: &rusqlite::Row| {
        Ok(Run { id: row.get(0)?, name: row.get(1)?, experiment: row.get(2)?, status: row.get(3)? })
    };
    let all: Vec<_> = store.prepare(RUNS)?.query_map([], run)?.collect::<Result<_, _>>()?;
    let is_chosen = |run: &&Run| {
        choice.is_none_or(|choice| [&run.id, &run.name, &run.experiment].iter().any(|own| *own == choice))
    };
    let runs: Vec<_> = all.iter().filter(is_chosen).collect();
    if let Some(choice) = choice {
        let suggestion = Suggestion::new(choice, all.iter().map(|run| run.name.as_str()));
        ensure!(!runs.is_empty(), "it has no run or experiment named {choice}{suggestion}");
    }
    let mut namesakes = HashMap::<_, usize>::new();
    runs.iter().for_each(|run| *namesakes.entry(&run.name).or_default() += 1);
    let read = |run: &&Run| {
        let mut scalars = read_run(&store, run).with_context(|| format!("in run {}", run.id))?;
        let is_named = namesakes[&run.name] == 1 && !run.name.is_empty();
        scalars.host = Some(if is_named { &run.name } else { &run.id }.clone());
        Ok(scalars)
    };
    runs.iter().map(read).collect()
}

fn open(path: &Path) -> Result<Connection> {
    // SQLite would take a relative path that starts with `file:` for an address with options.
    let store = Connection::open_with_flags(std::path::absolute(path)?, OpenFlags::SQLITE_OPEN_READ_ONLY)?;
    store.busy_timeout(LONGEST_WAIT)?;
    // A view is a program, and may never end.
    store.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_VIEW, false)?;
    store.set_db_config(DbConfig::SQLITE_DBCONFIG_TRUSTED_SCHEMA, false)?;
    store.set_limit(Limit::SQLITE_LIMIT_LENGTH, LONGEST_VALUE)?;
    store.pragma_update(None, "cell_size_check", true)?;
    let tables = "SELECT count(*) FROM sqlite_master WHERE type = 'table' AND name IN ('runs', 'metrics')";
    ensure!(store.query_row(tables, [], |row| row.get::<_, i64>(0))? == 2, Unrecognised);
    Ok(store)
}

fn read_run(store: &Connection, run: &Run) -> Result<Scalars> {
    let mut scalars = Scalars::new(Format::Mlflow);
    let (mut metrics, mut last) = (store.prepare(METRICS)?, i64::MIN);
    loop {
        let (mut rows, mut count) = (metrics.query((&run.id, last, ROWS_AT_ONCE))?, 0);
        while let Some(row) = rows.next()? {
            let (position, name, step): (i64, String, i64) = (row.get(0)?, row.get(1)?, row.get(2)?);
            ensure!(position > last, "the index of its metrics is damaged; copy the file again");
            (last, count) = (position, count + 1);
            // SQL has neither NaN nor infinity, so MLflow writes a flag for one and the largest number for the other.
            let value = match row.get::<_, f64>(3)? {
                _ if row.get(4)? => f64::NAN,
                value if value.abs() == f64::MAX => value * f64::INFINITY,
                value => value,
            };
            scalars.add(&name, step.max(0) as u64, Reading::float64(value))?;
        }
        if count < ROWS_AT_ONCE {
            break;
        }
    }
    let setting = |row: &rusqlite::Row| Ok((row.get(0)?, json::setting(&row.get::<_, String>(1)?)));
    scalars.config = store.prepare(PARAMETERS)?.query_map([&run.id], setting)?.collect::<Result<_, _>>()?;
    Ok(super::finish(scalars, Some(&run.status)))
}
