//! The further runs of `--calibrate` and `--run-count`. Each is a process of its own, since a process trains once.

use std::num::NonZeroU64;
use std::path::Path;
use std::process::Stdio;

use anyhow::{Result, bail};
use serde_json::Value;

use crate::cli::{launcher, say};
use crate::compare::{Comparison, Options, compare_logs};
use crate::log::Reader;
use crate::session::{Judgement, Run, TwinLogs, run_twins};
use crate::train::Config;

pub fn twins(config: &Config, resume: Option<&Path>) -> Result<TwinLogs> {
    let config = Config { duration: None, ..config.clone() };
    run_twins(Some(config.precision.epsilon()), &say, &mut |log, twin| {
        train(&config, resume, log, &["--twin-json", &serde_json::to_string(&twin)?])
    })
}

/// Trains `count` more times, and adds to the `first` run's judgement how they compare with the `reference`.
pub fn repeat(
    first: Run,
    count: u32,
    config: &Config,
    resume: Option<&Path>,
    reference: &Path,
    options: &Options,
) -> Result<Run> {
    let Run { facts, mut judgement } = first;
    let num_steps = facts.last_step.and_then(NonZeroU64::new).unwrap_or(config.num_steps);
    let config = Config { num_steps, duration: None, ..config.clone() };
    for number in 2..=count.saturating_add(1) {
        if !judgement.outcome().passed() {
            break;
        }
        say(&format!("run {number} of {}", count.saturating_add(1)));
        let folder = tempfile::tempdir()?;
        let log = folder.path().join("repeat.jsonl");
        let compare = || -> Result<Comparison> {
            train(&config, resume, &log, &[])?;
            Ok(compare_logs(Reader::open(reference)?, Reader::open(&log)?, options.clone()))
        };
        let compared = Judgement::Compared(compare().unwrap_or_else(Comparison::failed).into());
        judgement = if let Judgement::Recorded(_) = judgement { compared } else { judgement.merge(compared) };
    }
    Ok(Run { facts, judgement })
}

fn train(config: &Config, resume: Option<&Path>, log: &Path, more: &[&str]) -> Result<()> {
    let mut command = launcher::train_alone()?;
    command
        .args(["--config-json", &serde_json::to_string(config)?])
        .args(more)
        .arg("--generate-log")
        .arg(log);
    command.args(resume.into_iter().flat_map(|path| [Path::new("--resume"), path]));
    let output = command.stderr(Stdio::inherit()).output()?;
    let report: Value = serde_json::from_slice(&output.stdout).unwrap_or_default();
    match report["error"].as_str() {
        _ if output.status.success() => Ok(()),
        Some(error) => bail!("{error}"),
        None => bail!("samerun train crashed ({})", output.status),
    }
}
