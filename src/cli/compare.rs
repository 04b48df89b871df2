//! `samerun compare`

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::Result;

use super::advice::Advisor;
use super::flags::ComparisonFlags;
use crate::compare::compare_sets;
use crate::log::Reader;
use crate::report::Report;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  samerun compare golden.jsonl today.jsonl --allow rounding")]
pub struct Arguments {
    /// The log that is known to be good
    reference: PathBuf,
    /// The log to check
    run: PathBuf,
    #[command(flatten)]
    comparison: ComparisonFlags,
}

pub fn run(arguments: Arguments, typed: &[OsString]) -> Result<Report> {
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
