//! `samerun show`

use std::path::PathBuf;

use anyhow::Result;

use super::NO_VERDICT;
use crate::log::Log;
use crate::report::overview::{LogOverview, ScalarsOverview, StepOverview};
use crate::report::{Document, Format, csv};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  samerun show golden.jsonl --step 100
  samerun show runs/tensorboard --format csv")]
pub struct Arguments {
    /// The log, ours or another tool's
    log: PathBuf,
    /// List this step's tensors in the order of execution
    #[arg(long, value_name = "N")]
    step: Option<u64>,
}

pub fn run(Arguments { log, step }: &Arguments, format: Format) -> Result<Document> {
    let exit_code = |error: &Option<String>| if error.is_none() { 0 } else { NO_VERDICT };
    Ok(match (Log::open(log)?, *step) {
        (Log::Own(reader), _) if format == Format::Csv => {
            csv::write(log, *reader, *step, std::io::stdout().lock())?;
            Document::new(Vec::new(), &(), 0)
        }
        (Log::Own(reader), Some(step)) => {
            let step = StepOverview::read(*reader, step)?;
            Document::new(step.lines(), &step, 0)
        }
        (Log::Own(reader), None) => {
            let log = LogOverview::read(*reader);
            Document::new(log.lines(), &log, exit_code(&log.error))
        }
        (Log::Foreign(nodes), _) => {
            let log = ScalarsOverview::new(&nodes, *step)?;
            if format == Format::Csv {
                csv::write_scalars(&nodes, *step, std::io::stdout().lock())?;
            }
            Document::new(log.lines(), &log, exit_code(&log.error))
        }
    })
}
