//! Warns of flags that have no effect. They are no error, since users' scripts may pass them.

use super::flags::LogFlags;
use super::invocation::Invocation;
use super::say;
use crate::session::Run;

/// The limits of a health check.
pub const GUARD_FLAGS: [&str; 5] =
    ["--shuffled", "--local-updates", "--max-grad-norm", "--max-loss", "--loss-jump"];

/// Warns of each of these `flags` that the user has typed. `circumstance` ends the sentence.
pub fn warn_of_unused(typed: &Invocation, flags: &[&str], circumstance: &str) {
    for flag in flags.iter().filter(|flag| typed.has(flag.trim_start_matches("--"))) {
        say(&format!("warning: {flag} has no effect {circumstance}"));
    }
}

/// `also_used` are flags for which the command has another use.
pub fn warn_before_run(typed: &Invocation, logs: &LogFlags, also_used: &[&str]) {
    if !logs.check_health && !also_used.contains(&GUARD_FLAGS[0]) {
        warn_of_unused(typed, &GUARD_FLAGS, "without --check-health");
    }
    if logs.generate_log.is_none() {
        let mut flags = vec!["--force", "--check-frequency", "--check-step"];
        flags.retain(|flag| !also_used.contains(flag));
        warn_of_unused(typed, &flags, "without --generate-log");
    }
}

pub fn warn_after_run(logs: &LogFlags, run: &Run) {
    let Some(last) =
        run.facts.last_step.filter(|_| run.facts.log.is_some() && run.judgement.outcome().passed())
    else {
        return;
    };
    for step in logs.check_step.iter().filter(|&&step| step > last) {
        say(&format!("warning: --check-step {step} has no effect, since the run ended at step {last}"));
    }
}

/// Warns of the flags of `train` that its other settings leave without effect.
#[cfg(feature = "train")]
pub fn warn_of_settings(typed: &Invocation, config: &crate::train::Config) {
    use crate::train::{Action, DeviceName, OptimizerKind};
    if config.model_action != Action::Train {
        let flags = [
            "--optimizer",
            "--lr",
            "--lr-warmup-steps",
            "--lr-schedule",
            "--momentum",
            "--weight-decay",
            "--clip-grad-norm",
        ];
        warn_of_unused(typed, &flags, "on inference");
    } else if config.optimizer != OptimizerKind::Sgd {
        warn_of_unused(typed, &["--momentum"], "without --optimizer sgd");
    }
    if config.device == DeviceName::CPU {
        warn_of_unused(typed, &["--pin-memory"], "on the CPU");
    }
    if config.microbatch_size.is_none_or(|size| size >= config.batch_size) {
        warn_of_unused(typed, &["--loss-weighting"], "unless --microbatch-size splits the batch");
    }
}
