//! SuperBench's flags that have no like among samerun's own.

use std::num::{NonZeroU32, NonZeroU64};

use crate::cli::flags::at_least_one;
use crate::cli::invocation::Invocation;
use crate::cli::unused::warn_of_unused;
use crate::log::{Number, Step};
use crate::train::Config;

/// Each flag that changes no result here, and why.
const WITHOUT_EFFECT: [(&str, &str); 4] = [
    ("--num-workers", "here: batches are made in the training process"),
    ("--log-raw-data", "here: --generate-log keeps the time of every step"),
    ("--log-flushing", "here: output is never held back"),
    ("--exclude-copy-time", "here: a step's time includes making and copying its batch"),
];

#[derive(clap::Args)]
#[command(next_help_heading = "As in SuperBench")]
pub struct SuperbenchFlags {
    /// Train this many times, and hold each later run to the first
    #[arg(long, value_name = "N", default_value = "1", value_parser = at_least_one::<NonZeroU32>)]
    pub run_count: NonZeroU32,
    /// End after this many seconds, even before --num-steps; 0 sets no limit
    #[arg(long, value_name = "SECONDS", default_value_t = 0)]
    duration: u64,
    /// Keep float32 products from using TF32, even with --no-determinism
    #[arg(long)]
    force_fp32: bool,
    /// Print the loss and the time of every N-th step; 0 prints none
    #[arg(long, value_name = "N", default_value_t = 0)]
    log_n_steps: u64,
    #[arg(long, hide = true)]
    num_workers: Option<u32>,
    #[arg(long, hide = true)]
    log_raw_data: bool,
    #[arg(long, hide = true)]
    log_flushing: bool,
    #[arg(long, hide = true)]
    exclude_copy_time: bool,
}

impl SuperbenchFlags {
    pub fn warn(&self, typed: &Invocation) {
        WITHOUT_EFFECT.iter().for_each(|(flag, reason)| warn_of_unused(typed, &[flag], reason));
    }

    /// The duration of an earlier run is not inherited, since a replay should take all its steps.
    pub fn apply(&self, config: &mut Config) {
        config.duration = NonZeroU64::new(self.duration);
        config.force_fp32 = (config.force_fp32 || self.force_fp32) && !config.determinism;
    }

    /// What --log-n-steps prints for this step.
    pub fn line(&self, step: &Step) -> Option<String> {
        let is_due = step.number > 0 && step.number.checked_rem(self.log_n_steps) == Some(0);
        let loss = step.loss.map(|Number(loss)| format!(" | loss {}", loss as f32));
        let time = step.milliseconds.map(|milliseconds| format!(" | step time {milliseconds:.2} ms"));
        is_due
            .then(|| format!("step {}{}{}", step.number, loss.unwrap_or_default(), time.unwrap_or_default()))
    }
}
