//! `samerun selftest`

use std::path::Path;

use anyhow::{Context, Result, anyhow};
use serde_json::Value;

use super::{launcher, say};
use crate::compare::{Comparison, Options, compare_logs};
use crate::log::Reader;
use crate::report::{Against, Document, MachineCheck};
use crate::train::{DeviceName, can_be_portable, expected_gpus};
use crate::verdict::Observed;

macro_rules! goldens {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("../../golden/", $name, ".jsonl")))),*] };
}

const GOLDENS: [(&str, &str); 7] =
    goldens!["gpt2-nano", "bert-nano", "llama-nano", "mixtral-nano", "lstm-nano", "resnet-nano", "lenet"];

#[derive(clap::Args)]
#[command(after_help = "Example:\n  samerun selftest --device cuda:3")]
pub struct Arguments {
    /// Check only this device: cpu, cuda or cuda:N [default: the CPU and every GPU]
    #[arg(long)]
    device: Option<DeviceName>,
    /// Corrupt every checked run on purpose, to see the test fail: bit-flip@STEP
    #[arg(long, value_name = "FAULT")]
    inject: Option<String>,
}

pub fn run(arguments: &Arguments) -> Result<Document> {
    let devices: Vec<String> = match arguments.device {
        Some(device) => vec![device.to_string()],
        None => ["cpu".into()]
            .into_iter()
            .chain((0..expected_gpus()).map(|index| format!("cuda:{index}")))
            .collect(),
    };
    let mut checks = Vec::new();
    for (device, (model, golden)) in devices.iter().flat_map(|device| GOLDENS.map(|golden| (device, golden)))
    {
        say(&format!("Checking {model} on {device}"));
        let folder = tempfile::tempdir().context("cannot make a scratch folder; set TMPDIR")?;
        std::fs::write(folder.path().join("golden"), golden)?;
        let mut check = |against, logs, fault| {
            let (comparison, run) = train(folder.path(), device, logs, fault, against)?;
            let passed = comparison.outcome.passed();
            checks.push(MachineCheck { device: device.clone(), model, against, comparison, run });
            Ok::<_, anyhow::Error>(passed)
        };
        let fault = arguments.inject.as_deref();
        if device == "cpu" {
            check(Against::Golden, ["golden", "first"], fault)?;
        } else if check(Against::GoldenOfCpu, ["golden", "first"], None)? {
            check(Against::FirstRun, ["first", "second"], fault)?;
        }
    }
    Ok(Document::of_selftest(&checks))
}

/// Trains in a process of its own, and compares the new log with its reference. Also returns the run's facts.
fn train(
    folder: &Path,
    device: &str,
    [reference, log]: [&str; 2],
    fault: Option<&str>,
    against: Against,
) -> Result<(Comparison, Value)> {
    let mut command = launcher::train_alone()?;
    command.args(["--device", device, "--compare-log", reference, "--generate-log", log]);
    let output =
        command.args(fault.into_iter().flat_map(|fault| ["--inject", fault])).current_dir(folder).output()?;
    let report: Value = serde_json::from_slice(&output.stdout).unwrap_or_default();
    let mut comparison = match (report["run"]["log"].is_string(), report["error"].as_str()) {
        (true, _) => {
            let options =
                Options { allow_rounding: !matches!(against, Against::FirstRun), ..Options::default() };
            compare_logs(Reader::open(&folder.join(reference))?, Reader::open(&folder.join(log))?, options)
        }
        (false, Some(error)) => Comparison::failed(anyhow!("{error}")),
        (false, None) => Comparison::failed(anyhow!("the run crashed ({})", output.status)),
    };
    // On the CPU, rounding is excused only by another kind of processor or another libtorch.
    let has_excuse =
        !can_be_portable() || comparison.differences.iter().any(|difference| difference.name == "torch");
    comparison.outcome.revise(|evidence| {
        if let (Observed::Rounding { is_allowed, .. }, Against::Golden) = (&mut evidence.observed, against) {
            *is_allowed = has_excuse;
        }
    });
    Ok((comparison, report["run"].clone()))
}
