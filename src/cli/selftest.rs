//! `samerun selftest`

use std::path::Path;

use anyhow::{Context, Result};
use serde::Serialize;
use serde_json::{Value, json};

use super::{NO_VERDICT, launcher, say};
use crate::report::{Case, Document};
use crate::train::{DeviceName, can_be_portable, expected_gpus};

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

#[derive(Serialize)]
struct Check {
    device: String,
    model: &'static str,
    against: &'static str,
    exit_code: u8,
    report: Value,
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
        let fault = arguments.inject.iter().flat_map(|fault| ["--inject", fault]);
        let mut check = |against, flags: &'static str| {
            let flags = ["--device", device]
                .into_iter()
                .chain(flags.split(' '))
                .chain(fault.clone().filter(|_| !flags.contains("generate")));
            let (exit_code, report) = train(folder.path(), flags)?;
            checks.push(Check { device: device.clone(), model, against, exit_code, report });
            Ok::<_, anyhow::Error>(exit_code)
        };
        if device == "cpu" {
            check("the golden log", "--compare-log golden --allow rounding")?;
        } else if check("the CPU's golden log", "--compare-log golden --allow rounding --generate-log first")?
            == 0
        {
            check("its own first run", "--compare-log first")?;
        }
    }
    checks.iter_mut().filter(|check| check.device == "cpu").for_each(require_exactness);

    let failed =
        checks.iter().find(|check| check.exit_code == 1).or(checks.iter().find(|check| check.exit_code != 0));
    let exit_code = failed.map_or(0, |check| check.exit_code);
    let verdict = ["healthy", "faulty", "incomplete"][usize::from(exit_code)];
    let lines = [format!("{}: {} checks", verdict.to_uppercase(), checks.len())]
        .into_iter()
        .chain(checks.iter().map(line));
    let [first, cause, error] =
        ["first", "cause", "error"].map(|field| failed.map(|check| &check.report[field]));
    let fields = json!({"verdict": verdict, "passed": exit_code == 0, "first": first, "cause": cause, "error": error, "checks": checks});
    let cases = checks.iter().map(|check| Case {
        name: name(check),
        exit_code: check.exit_code,
        text: line(check).trim().into(),
    });
    Ok(Document { cases: cases.collect(), ..Document::new(lines.collect(), &fields, exit_code) })
}

/// Each run needs a process of its own.
fn train<'a>(folder: &Path, flags: impl Iterator<Item = &'a str>) -> Result<(u8, Value)> {
    let output = launcher::train_alone()?.args(flags).current_dir(folder).output()?;
    Ok(match (output.status.code(), serde_json::from_slice(&output.stdout)) {
        (Some(code @ 0..=2), Ok(report)) => (code as u8, report),
        _ => (
            NO_VERDICT,
            json!({"verdict": "incomplete", "error": format!("the run crashed ({})", output.status)}),
        ),
    })
}

/// Rounding is excused only by another kind of processor or another libtorch.
fn require_exactness(check: &mut Check) {
    let mut differences = check.report["differences"].as_array().into_iter().flatten();
    let has_excuse = !can_be_portable() || differences.any(|difference| difference["name"] == "torch");
    if check.report["verdict"] == "rounding" && !has_excuse {
        (check.exit_code, check.report["passed"]) = (1, false.into());
    }
}

fn line(check: &Check) -> String {
    let (report, first) = (&check.report, &check.report["first"]);
    let detail = match (report["error"].as_str(), first["text"].as_str()) {
        (_, Some(text)) if check.exit_code == 1 => format!(" at step {}: {text}", first["step"]),
        (Some(error), _) => format!(": {error}"),
        _ => String::new(),
    };
    let mark = if check.exit_code == 0 { "ok    " } else { "FAILED" };
    format!("  {mark} {}: {}{detail}", name(check), report["verdict"].as_str().unwrap_or_default())
}

fn name(check: &Check) -> String {
    format!("{} on {} against {}", check.model, check.device, check.against)
}
