//! Compares two files, whichever tools wrote them.

use std::path::Path;

use anyhow::{Result, ensure};

use super::scalars::compare_nodes;
use super::{CompareError, Comparison, Options, compare_sets};
use crate::log::Log;
use crate::log::import::Scalars;

/// Also returns the command that made the reference, if both logs are our own.
pub fn compare_files(
    reference: &Path,
    run: &Path,
    options: &Options,
) -> Result<(Comparison, Option<String>)> {
    match (Log::open(reference, &options.hints)?, Log::open(run, &options.hints)?) {
        (Log::Own(reference_log), Log::Own(run_log)) => {
            ensure!(options.metrics.is_empty(), CompareError::MetricOfOwnLogs);
            let source = reference_log.header().source.clone();
            Ok((compare_sets((reference, *reference_log), (run, *run_log), options)?, Some(source)))
        }
        _ if !options.renames.is_empty() => Err(CompareError::RenameOfScalars.into()),
        (reference, run) => Ok((compare_nodes(&scalars(reference)?, &scalars(run)?, options)?, None)),
    }
}

fn scalars(log: Log) -> Result<Vec<Scalars>> {
    match log {
        Log::Own(reader) => Ok(vec![Scalars::of_own(*reader)?]),
        Log::Foreign(nodes) => Ok(nodes),
    }
}
