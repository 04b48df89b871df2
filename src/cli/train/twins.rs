//! The twins of `train --calibrate`. Each is a process of its own, since a process trains once.

use std::path::Path;
use std::process::Stdio;

use anyhow::{Result, bail};
use serde_json::Value;

use crate::cli::{launcher, say};
use crate::session::{TwinLogs, run_twins};
use crate::train::Config;

pub fn run(config: &Config, resume: Option<&Path>) -> Result<TwinLogs> {
    run_twins(Some(config.precision.epsilon()), &say, &mut |log, twin| {
        let mut command = launcher::train_alone()?;
        command.args([
            "--config-json",
            &serde_json::to_string(config)?,
            "--twin-json",
            &serde_json::to_string(&twin)?,
        ]);
        command
            .arg("--generate-log")
            .arg(log)
            .args(resume.into_iter().flat_map(|path| [Path::new("--resume"), path]));
        let output = command.stderr(Stdio::inherit()).output()?;
        let report: Value = serde_json::from_slice(&output.stdout).unwrap_or_default();
        match report["error"].as_str() {
            _ if output.status.success() => Ok(()),
            Some(error) => bail!("{error}"),
            None => bail!("samerun train crashed ({})", output.status),
        }
    })
}
