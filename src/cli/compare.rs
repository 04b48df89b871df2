//! `samerun compare`

use std::path::PathBuf;

use anyhow::Result;

use super::advice::Advisor;
use super::flags::{ComparisonFlags, ReadingFlags};
use super::invocation::Invocation;
use super::unused::warn_of_unused;
use crate::checkpoint::Checkpoint;
use crate::compare::{MetricPair, Options, compare_checkpoints, compare_files};
use crate::report::Report;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  samerun compare yesterday.log today.log
  samerun compare golden.jsonl today.jsonl --allow rounding --html report.html
  samerun compare old/trainer_state.json new/trainer_state.json --rtol 1e-4
  samerun compare metrics.csv runs/tensorboard --metric val_loss=eval/loss")]
pub struct Arguments {
    /// The log or checkpoint that is known to be good
    reference: PathBuf,
    /// The one to check
    run: PathBuf,
    /// In other tools' logs, compare this metric even if it is a timing; A=B pairs the reference's A with the run's B
    #[arg(long, value_name = "NAME|A=B", help_heading = "Comparison")]
    metric: Vec<MetricPair>,
    #[command(flatten)]
    reading: ReadingFlags,
    #[command(flatten)]
    comparison: ComparisonFlags,
}

pub fn run(arguments: Arguments, typed: &Invocation) -> Result<Report> {
    let hints = arguments.reading.hints(!arguments.metric.is_empty());
    let options = Options { metrics: arguments.metric, hints, ..arguments.comparison.options() };
    let paths = [&arguments.reference, &arguments.run];
    if paths.iter().any(|path| Checkpoint::is_one(path)) {
        let [reference, run] = [Checkpoint::open(paths[0])?, Checkpoint::open(paths[1])?];
        warn_of_unused(typed, &["--keep-going"], "on checkpoints, which are always compared whole");
        return Ok(Report::of_checkpoint_comparison(&compare_checkpoints(&reference, &run, &options)?));
    }
    let (comparison, source) = compare_files(&arguments.reference, &arguments.run, &options)?;
    if source.is_none() {
        warn_of_unused(typed, &["--allow"], "on logs of scalars; use --rtol");
    }
    let advisor = source.map(|source| Advisor::of_log(typed, &source, &arguments.run));
    let next = advisor.iter().flat_map(|advisor| advisor.after_comparison(&comparison, &arguments.reference));
    Ok(Report::of_comparison(&comparison).with_next(next))
}
