//! `samerun vote`

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::Result;

use super::flags::{ComparisonFlags, ReadingFlags, at_least_one};
use crate::compare::Options;
use crate::report::Report;
use crate::vote::vote;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  torchrun --nproc-per-node 8 --no-python samerun train --generate-log logs/run.jsonl
  samerun vote logs --expect 8
  samerun vote results-summary.jsonl")]
pub struct Arguments {
    /// Logs of the same training on several machines, or folders of them
    #[arg(required = true, value_name = "LOG")]
    logs: Vec<PathBuf>,
    /// Give no verdict unless this many logs were each checked against another; a machine that died leaves no log
    #[arg(long, value_name = "N", value_parser = at_least_one::<NonZeroUsize>)]
    expect: Option<NonZeroUsize>,
    #[command(flatten)]
    reading: ReadingFlags,
    #[command(flatten)]
    comparison: ComparisonFlags,
}

pub fn run(arguments: &Arguments) -> Result<Report> {
    let options = Options { hints: arguments.reading.hints(false), ..arguments.comparison.options() };
    Ok(Report::of_vote(&vote(&arguments.logs, arguments.expect.map(NonZeroUsize::get), &options)?))
}
