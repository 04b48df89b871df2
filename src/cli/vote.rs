//! `samerun vote`

use std::path::PathBuf;

use anyhow::Result;

use super::flags::ComparisonFlags;
use crate::report::Report;
use crate::vote::vote;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  torchrun --nproc-per-node 8 --no-python samerun train --generate-log logs/run.jsonl
  samerun vote logs
  samerun vote results-summary.jsonl")]
pub struct Arguments {
    /// Logs of one workload, or folders of them
    #[arg(required = true, value_name = "LOG")]
    logs: Vec<PathBuf>,
    #[command(flatten)]
    comparison: ComparisonFlags,
}

pub fn run(arguments: &Arguments) -> Result<Report> {
    Ok(Report::of_vote(&vote(&arguments.logs, &arguments.comparison.options())?))
}
