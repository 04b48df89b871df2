//! `samerun compare`

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::Result;

use super::advice::Advisor;
use super::flags::ComparisonFlags;
use crate::checkpoint::Checkpoint;
use crate::compare::compare_sets;
use crate::health::compare_checkpoints;
use crate::log::Reader;
use crate::report::Report;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  samerun compare golden.jsonl today.jsonl --allow rounding")]
pub struct Arguments {
    /// The log or checkpoint that is known to be good
    reference: PathBuf,
    /// The one to check
    run: PathBuf,
    #[command(flatten)]
    comparison: ComparisonFlags,
}

pub fn run(arguments: Arguments, typed: &[OsString]) -> Result<Report> {
    let paths = [&arguments.reference, &arguments.run];
    if paths.iter().any(|path| Checkpoint::is_one(path)) {
        let [reference, run] = [Checkpoint::open(paths[0])?, Checkpoint::open(paths[1])?];
        let findings = compare_checkpoints(&reference, &run, &arguments.comparison.options())?;
        return Ok(Report { findings: Some(findings), ..Report::default() });
    }
    let (reference, run) = (Reader::open(&arguments.reference)?, Reader::open(&arguments.run)?);
    let source = reference.header().source.clone();
    let findings = compare_sets(
        (&arguments.reference, reference),
        (&arguments.run, run),
        &arguments.comparison.options(),
    )?;
    let mut report = Report { findings: Some(findings), ..Report::default() };
    Advisor { typed, source: &source }.advise(&mut report, Some(&arguments.reference));
    Ok(report)
}
