//! A log's metrics as CSV, one row per step.

use std::collections::HashMap;
use std::io::Write;
use std::path::Path;

use anyhow::{Result, ensure};

use super::escape;
use crate::log::import::{Scalars, UNDATED};
use crate::log::{Number, Outcome, Reader};

/// Reads the log twice, since a later step may add columns, and holds one step at a time.
pub fn write(log: &Path, mut reader: Reader, only_step: Option<u64>, out: impl Write) -> Result<()> {
    let mut columns = vec!["step".to_owned(), "loss".to_owned()];
    let mut places: HashMap<String, usize> = columns.iter().cloned().zip(0..).collect();
    ensure!(
        log.is_file(),
        "{} can be read only once, and CSV needs it twice; save it to a file",
        log.display()
    );
    let (mut layout, mut has_row) = (None, only_step.is_none());
    // An error shows in the second pass, after the rows that are good.
    while let Ok(Some(step)) = reader.next_step() {
        has_row |= step.number > 0 && only_step == Some(step.number);
        if layout
            .replace(step.layout.clone())
            .is_none_or(|known| !std::sync::Arc::ptr_eq(&known, &step.layout))
        {
            for name in &step.layout.metrics {
                if *places.entry(name.clone()).or_insert(columns.len()) == columns.len() {
                    columns.push(name.clone());
                }
            }
        }
    }

    ensure!(
        has_row,
        "{} has no metrics of step {}; samerun show says which steps it holds",
        log.display(),
        only_step.unwrap_or_default()
    );

    let mut out = csv::Writer::from_writer(out);
    out.write_record(columns.iter().map(|name| escape::cell(name)))?;
    let mut reader = Reader::open(log)?;
    loop {
        let step = match reader.next_step() {
            Ok(Some(step)) => step,
            // A run that samerun stopped at a fault is the very one to plot.
            Err(error) if reader.ending().is_none_or(|ending| ending.outcome != Outcome::Stopped) => {
                return Err(error);
            }
            _ => break,
        };
        if step.number > 0 && only_step.is_none_or(|only| only == step.number) {
            let mut row = vec![String::new(); columns.len()];
            for (name, value) in step.layout.metrics.iter().zip(&step.metrics) {
                places.get(name).into_iter().for_each(|&place| row[place] = value.to_string());
            }
            (row[0], row[1]) =
                (step.number.to_string(), step.loss.map(|loss| loss.to_string()).unwrap_or_default());
            out.write_record(&row)?;
        }
    }
    Ok(out.flush()?)
}

/// Another tool's log. The columns of several nodes are named `NODE - METRIC`.
pub fn write_scalars(nodes: &[Scalars], only_step: Option<u64>, out: impl Write) -> Result<()> {
    let mut columns = vec!["step".to_owned()];
    let mut cells = Vec::new();
    for node in nodes {
        let prefix = node
            .host
            .as_ref()
            .filter(|_| nodes.len() > 1)
            .map(|host| format!("{host} - "))
            .unwrap_or_default();
        for series in &node.series {
            let points = series.latest().filter(|point| only_step.is_none_or(|only| only == point.step));
            cells.push((node, points.peekable()));
            columns.push(escape::cell(&format!("{prefix}{}", series.name)));
        }
    }
    let mut out = csv::Writer::from_writer(out);
    out.write_record(&columns)?;
    while let Some(step) = cells.iter_mut().filter_map(|(_, points)| Some(points.peek()?.step)).min() {
        let mut row = vec![if step == UNDATED { String::new() } else { step.to_string() }];
        for (node, points) in &mut cells {
            let point = std::iter::from_fn(|| points.next_if(|point| point.step == step)).last();
            let text = |point| node.hash(point).map_or_else(|| Number(point.value).to_string(), escape::cell);
            row.push(point.map(text).unwrap_or_default());
        }
        out.write_record(&row)?;
    }
    Ok(out.flush()?)
}

/// Whether the rows failed only because nobody reads them any more.
pub fn is_broken_pipe(error: &anyhow::Error) -> bool {
    let cause = match error.downcast_ref().map(csv::Error::kind) {
        Some(csv::ErrorKind::Io(cause)) => Some(cause),
        _ => error.downcast_ref(),
    };
    cause.is_some_and(|cause| cause.kind() == std::io::ErrorKind::BrokenPipe)
}
