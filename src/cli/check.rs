//! `samerun check`

use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::advice;
use super::flags::ReadingFlags;
use super::invocation::Invocation;
use super::unused::{GUARD_FLAGS, warn_of_unused};
use crate::checkpoint::Checkpoint;
use crate::health::{Guards, NumberFormat, check_checkpoint, check_nodes, check_range, check_set};
use crate::log::Log;
use crate::log::import::names::is_gradient_norm;
use crate::report::{Purpose, Report};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  samerun check run.jsonl
  samerun check run.jsonl --range fp8-e4m3
  samerun check trainer_state.json
  samerun check model.safetensors")]
pub struct Arguments {
    /// A log of any tool (rank 0's for a distributed run), console output, a checkpoint, or a folder of weights
    file: PathBuf,
    /// Say instead which tensors would overflow or vanish in fp16, fp8-e4m3, fp8-e5m2 or fixed:TOTAL:FRACTION
    #[arg(long, value_name = "FORMAT")]
    range: Option<NumberFormat>,
    #[arg(from_global)]
    html: Option<PathBuf>,
    #[command(flatten)]
    reading: ReadingFlags,
    #[command(flatten)]
    guards: Guards,
}

pub fn run(
    Arguments { file, range, html, reading, guards }: &Arguments,
    typed: &Invocation,
) -> Result<Report> {
    if Checkpoint::is_one(file) {
        ensure!(
            range.is_none(),
            "--range needs a log, which has the activations and gradients that a checkpoint lacks"
        );
        warn_of_unused(typed, &GUARD_FLAGS, "on a checkpoint");
        return Ok(Report::of_checkpoint_check(&check_checkpoint(&Checkpoint::open(file)?)?));
    }
    let log = match Log::open(file, &reading.hints(false))? {
        Log::Own(log) => *log,
        Log::Foreign(nodes) => {
            ensure!(range.is_none(), "--range needs a samerun log, which has the size of every tensor");
            if nodes.iter().all(|node| node.loss().is_none()) {
                warn_of_unused(
                    typed,
                    &["--shuffled", "--max-loss", "--loss-jump"],
                    "on a log without a training loss",
                );
            }
            if !nodes.iter().flat_map(|node| &node.series).any(|series| is_gradient_norm(&series.name)) {
                warn_of_unused(typed, &["--max-grad-norm"], "on a log without a gradient norm");
            }
            return Ok(Report::of_check(&check_nodes(&nodes, *guards, html.is_some())));
        }
    };
    if let Some(format) = range {
        warn_of_unused(typed, &GUARD_FLAGS, "with --range");
        return Ok(Report::of_range(&check_range(log, format)));
    }
    let check = check_set(file, log, *guards, html.is_some())?;
    let show = check.outcome.location().and_then(|first| advice::show(file, first));
    let next = show.map(|show| advice::next(Purpose::ShowStep, show));
    Ok(Report::of_check(&check).with_next(next))
}
