//! `samerun show`

use std::path::PathBuf;

use anyhow::Result;

use super::flags::ReadingFlags;
use crate::log::{Log, Phase};
use crate::report::overview::{LogOverview, ScalarsOverview, StepOverview};
use crate::report::{Document, Format, csv};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  samerun show golden.jsonl --step 100
  samerun show runs/tensorboard --format csv")]
pub struct Arguments {
    /// The log: samerun's, another tool's, or console output
    log: PathBuf,
    /// List this step's tensors in the order of execution
    #[arg(long, value_name = "N")]
    step: Option<u64>,
    /// List only the tensors of this phase, such as forward for all activations
    #[arg(long, value_name = "PHASE", requires = "step", value_parser = phase)]
    phase: Option<Phase>,
    #[command(flatten)]
    reading: ReadingFlags,
}

fn phase(name: &str) -> Result<Phase, serde_json::Error> {
    serde_json::from_value(name.into())
}

pub fn run(Arguments { log, step, phase, reading }: &Arguments, format: Format) -> Result<Document> {
    Ok(match (Log::open(log, &reading.hints(step.is_some() || format == Format::Csv))?, *step) {
        (Log::Own(reader), _) if format == Format::Csv => {
            csv::write(log, *reader, *step, std::io::stdout().lock())?;
            Document::listing(Vec::new(), &(), true)
        }
        (Log::Own(reader), Some(step)) => {
            let step = StepOverview::read(*reader, step)?.in_phase(*phase);
            Document::listing(step.lines(), &step, true)
        }
        (Log::Own(reader), None) => {
            let log = LogOverview::read(*reader);
            Document::listing(log.lines(), &log, log.error.is_none())
        }
        (Log::Foreign(nodes), _) => {
            let log = ScalarsOverview::new(&nodes, *step)?;
            if format == Format::Csv {
                csv::write_scalars(&nodes, *step, std::io::stdout().lock())?;
            }
            Document::listing(log.lines(), &log, log.error.is_none())
        }
    })
}
