//! Bisection of the built-in models, each run of which is a `samerun train` of its own.

use std::num::NonZeroU32;
use std::path::Path;
use std::process::Stdio;

use anyhow::{Result, bail, ensure};
use serde_json::Value;

use super::Arguments;
use crate::bisect::{Bisection, Request, Reruns, Runner, bisect_microbatches, bisect_settings};
use crate::cli::train::settings::find_again;
use crate::compare::compare_logs;
use crate::log::{Reader, Settings, to_settings};
use crate::train::{Action, Config};

pub fn bisect(reruns: &mut Reruns, arguments: Arguments) -> Result<Bisection> {
    if let [reference, run] = &arguments.compared[..] {
        let configs = [config_of(reference)?, config_of(run)?];
        let is_calibrated = Reader::open(reference)?.header().calibrated;
        let comparison = compare_logs(Reader::open(reference)?, Reader::open(run)?, reruns.options.clone());
        let workload = |config| {
            Ok(Box::new(Training { config: serde_json::from_value(Value::Object(config))?, is_calibrated })
                as Box<dyn Runner>)
        };
        return bisect_settings(reruns, comparison, configs.each_ref(), &workload);
    }
    let config = arguments.training.resolve(None)?;
    ensure!(
        config.microbatch_size.is_none(),
        "--microbatch-sizes sets the microbatch size; leave out --microbatch-size"
    );
    ensure!(config.model_action == Action::Train, "inference has no gradients to compare across splits");
    let workload = |size| {
        Box::new(Training {
            config: Config { microbatch_size: NonZeroU32::new(size), ..config.clone() },
            is_calibrated: false,
        }) as Box<dyn Runner>
    };
    bisect_microbatches(reruns, &arguments.microbatch_sizes, &workload)
}

fn config_of(log: &Path) -> Result<Settings> {
    let header = Reader::open(log)?.header().clone();
    ensure!(
        header.source == "train",
        "{} is not a log of samerun train; bisect scripts with --against",
        log.display()
    );
    let mut config: Config = header.config_of("train")?;
    config.data = config.data.map(|data| find_again(&data, log, "--data")).transpose()?;
    if config.pretrained {
        config.model = find_again(&config.model, log, "--model")?;
    }
    to_settings(&config)
}

struct Training {
    config: Config,
    /// Whether a run that is to be a reference measures its noise.
    is_calibrated: bool,
}

impl Runner for Training {
    fn run(&self, Request { plan, most_steps, recording, .. }: &Request) -> Result<()> {
        let config = Config {
            num_steps: self.config.num_steps.min(*most_steps),
            recording: recording.clone(),
            ..self.config.clone()
        };
        let mut command = crate::cli::launcher::train_alone()?;
        command.args(["--config-json", &serde_json::to_string(&config)?]);
        command.args(plan.generate.iter().flat_map(|log| [Path::new("--generate-log"), log]));
        command.args((self.is_calibrated && plan.compare.is_none()).then_some("--calibrate"));
        if let Some(reference) = &plan.compare {
            command
                .arg("--compare-log")
                .arg(reference)
                .args(plan.options.ignore.iter().map(|pattern| format!("--ignore={pattern}")));
        }
        let output = command.stderr(Stdio::inherit()).output()?;
        let report: Value = serde_json::from_slice(&output.stdout).unwrap_or_default();
        // With a log and a reference, a failure shows when the two are compared.
        match (
            output.status.success() || (plan.compare.is_some() && report["run"]["log"].is_string()),
            report["error"].as_str(),
        ) {
            (true, _) => Ok(()),
            (false, Some(error)) => bail!("{error}"),
            (false, None) => bail!("samerun train crashed ({})", output.status),
        }
    }
}
