//! `samerun show`

use std::path::PathBuf;

use anyhow::Result;

use super::{NO_VERDICT, Output};
use crate::log::Reader;
use crate::report::overview::{LogOverview, StepOverview};
use crate::report::{Format, json_object, lines_to_text};

#[derive(clap::Args)]
#[command(after_help = "Example:\n  samerun show golden.jsonl --step 100")]
pub struct Arguments {
    /// The log
    log: PathBuf,
    /// List this step's tensors in the order of execution
    #[arg(long, value_name = "N")]
    step: Option<u64>,
}

pub fn run(arguments: &Arguments, format: Format) -> Result<Output> {
    if format == Format::Csv {
        crate::report::csv::write(&arguments.log, arguments.step, std::io::stdout().lock())?;
        return Ok(Output { text: String::new(), exit_code: 0 });
    }
    let reader = Reader::open(&arguments.log)?;
    let (json, lines, is_whole) = match arguments.step {
        Some(step) => {
            StepOverview::read(reader, step).map(|step| (json_object(&step), step.lines(), true))?
        }
        None => {
            let log = LogOverview::read(reader);
            (json_object(&log), log.lines(), log.error.is_none())
        }
    };
    let text = match format {
        Format::Text | Format::Csv => lines_to_text(lines),
        Format::Json => json,
    };
    Ok(Output { text, exit_code: if is_whole { 0 } else { NO_VERDICT } })
}
