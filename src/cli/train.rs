//! `samerun train`

mod settings;

use std::ffi::OsString;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Result, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use signal_hook::consts::{SIGINT, SIGTERM};

use super::advice::Advisor;
use super::flags::LogFlags;
use crate::log::Number;
use crate::report::Report;
use crate::train::{Fault, train};
use settings::TrainFlags;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  samerun train --model gpt2-nano --num-steps 600 --generate-log ref.jsonl
  samerun train --compare-log ref.jsonl
  samerun train --compare-log ref.jsonl --inject bit-flip@372")]
pub struct Arguments {
    #[command(flatten)]
    settings: TrainFlags,
    /// Corrupt the run on purpose: bit-flip@STEP[,tensor=NAME][,element=FLAT_INDEX][,bit=B]
    #[arg(long, value_name = "FAULT", help_heading = "Faults")]
    inject: Vec<Fault>,
    #[command(flatten)]
    logs: LogFlags,
}

pub fn run(Arguments { settings, inject, logs }: Arguments, typed: &[OsString]) -> Result<Report> {
    let plan = logs.plan()?;
    let config = settings.resolve(&logs, plan.check()?.as_ref())?;
    let interrupted = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        // The first signal lets the step and the log end properly; a second does not wait.
        signal_hook::flag::register_conditional_shutdown(
            signal,
            super::NO_VERDICT.into(),
            interrupted.clone(),
        )?;
        signal_hook::flag::register(signal, interrupted.clone())?;
    }

    let style = ProgressStyle::with_template("{bar:30} step {pos}/{len}  {msg}  {eta} left")?;
    let progress =
        ProgressBar::new(config.num_steps.get()).with_style(style).with_finish(ProgressFinish::AndClear);
    let summary = train(config, inject, &plan, move |step| {
        if let Some(Number(loss)) = step.loss {
            progress.set_message(format!("loss {loss:.4}"));
        }
        progress.set_position(step.number);
        ensure!(!interrupted.load(Ordering::Relaxed), "interrupted by a signal after step {}", step.number);
        Ok(())
    })?;

    let mut report = Report::of_run(summary);
    Advisor { typed, source: "train" }.advise(&mut report, logs.compare_log.as_deref());
    Ok(report)
}
