//! A log's metrics as CSV, one row per step.

use std::collections::HashMap;
use std::io::Write;
use std::path::Path;

use anyhow::{Result, ensure};

use crate::log::{Outcome, Reader};

/// Reads the log twice, since a later step may add columns, and holds one step at a time.
pub fn write(log: &Path, only_step: Option<u64>, out: impl Write) -> Result<()> {
    let mut columns = vec!["step".to_owned(), "loss".to_owned()];
    let mut places: HashMap<String, usize> = columns.iter().cloned().zip(0..).collect();
    let mut reader = Reader::open(log)?;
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
    // A spreadsheet would run a name that starts like a formula.
    out.write_record(
        columns.iter().map(|name| {
            if name.starts_with(['=', '+', '-', '@']) { format!("'{name}") } else { name.clone() }
        }),
    )?;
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
