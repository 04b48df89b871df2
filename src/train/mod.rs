//! Trains a built-in model on libtorch, strictly. No other module sees `tch`.

mod config;
mod data;
mod faults;
mod libtorch;
mod models;
mod optimizer;
mod probe;
mod random;
mod runtime;
mod trainer;

use anyhow::{Result, anyhow};

pub use config::Config;
pub use data::token_batch;
pub use faults::Fault;
pub use models::{Description, set_model_option};
pub use runtime::DeviceName;

use crate::log::{Header, Step, to_settings};
use crate::session::{Plan, RunSummary};
use trainer::Trainer;

/// Trains, and hands each step to the plan. An error from `after_step` ends the run.
///
/// libtorch's settings hold for a whole process, so a process trains once.
pub fn train(
    mut config: Config,
    faults: Vec<Fault>,
    plan: &Plan,
    mut after_step: impl FnMut(&Step) -> Result<()>,
) -> Result<RunSummary> {
    let environment = runtime::start(&config)?;
    let injected = faults.iter().map(Fault::to_string).collect();
    // The log is created only once a step has worked, so that a failed start leaves nothing behind.
    let (mut trainer, first_steps) =
        Trainer::start(&mut config, faults, plan.options.steps.last).map_err(without_backtrace)?;
    let header = Header {
        repeatable: config.determinism || !config.device.0.is_cuda(),
        injected,
        ..Header::new("train", to_settings(&config)?, environment)
    };
    let mut session = plan.start(&header, &config.recording)?;

    let later_steps =
        (2..=config.num_steps.get()).map(|number| trainer.step(&config, number).map_err(without_backtrace));
    let run = || {
        for step in first_steps.into_iter().map(Ok).chain(later_steps) {
            let step = step?;
            if !session.push(&step)? {
                break;
            }
            after_step(&step)?;
        }
        Ok(())
    };
    let result = run();
    Ok(session.finish(result))
}

/// libtorch appends dozens of C++ frames to its messages.
fn without_backtrace(error: anyhow::Error) -> anyhow::Error {
    let message = format!("{error:#}");
    let message = message.split("\nException raised from").next().unwrap_or_default();
    let is_out_of_memory = message.contains("out of memory") || message.contains("can't allocate memory");
    anyhow!("{message}{}", if is_out_of_memory { "; lower --batch-size or --seq-len" } else { "" })
}
