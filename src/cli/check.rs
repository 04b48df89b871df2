//! `samerun check`

use std::path::PathBuf;

use anyhow::{Result, ensure};

use crate::compare::check_replicas;
use crate::log::Reader;
use crate::report::Report;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  samerun check ddp.jsonl")]
pub struct Arguments {
    /// The log of rank 0, with the other ranks' logs beside it
    log: PathBuf,
}

pub fn run(arguments: &Arguments) -> Result<Report> {
    let world_size = Reader::open(&arguments.log)?.header().world_size;
    ensure!(
        world_size > 1,
        "{} is the log of a single process, which has no replicas to check",
        arguments.log.display()
    );
    Ok(Report { findings: Some(check_replicas(&arguments.log, world_size)?), ..Report::default() })
}
