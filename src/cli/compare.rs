//! `samerun compare`

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::Result;

use super::advice::Advisor;
use super::flags::ComparisonFlags;
use crate::checkpoint::Checkpoint;
use crate::compare::{MetricPair, Options, compare_files};
use crate::health::compare_checkpoints;
use crate::report::Report;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  samerun compare golden.jsonl today.jsonl --allow rounding --html report.html
  samerun compare old/trainer_state.json new/trainer_state.json --rtol 1e-4
  samerun compare metrics.csv runs/tensorboard --metric val_loss=eval/loss")]
pub struct Arguments {
    /// The log or checkpoint that is known to be good
    reference: PathBuf,
    /// The one to check
    run: PathBuf,
    /// In other tools' logs, compare the reference's metric A with the run's B, even if it is a timing
    #[arg(long, value_name = "A=B", help_heading = "Comparison")]
    metric: Vec<MetricPair>,
    #[command(flatten)]
    comparison: ComparisonFlags,
}

pub fn run(arguments: Arguments, typed: &[OsString]) -> Result<Report> {
    let options = Options { metrics: arguments.metric, ..arguments.comparison.options() };
    let paths = [&arguments.reference, &arguments.run];
    if paths.iter().any(|path| Checkpoint::is_one(path)) {
        let [reference, run] = [Checkpoint::open(paths[0])?, Checkpoint::open(paths[1])?];
        let findings = compare_checkpoints(&reference, &run, &options)?;
        return Ok(Report { findings: Some(findings), ..Report::default() });
    }
    let (findings, source) = compare_files(&arguments.reference, &arguments.run, &options)?;
    let mut report = Report { findings: Some(findings), ..Report::default() };
    if let Some(source) = &source {
        Advisor { typed, source }.advise(&mut report, Some(&arguments.reference));
    }
    Ok(report)
}
