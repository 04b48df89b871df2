//! A line of `results-summary.jsonl`, with the metrics that SuperBench's diagnosis rules read.

use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::fingerprint::keys::mix;
use crate::log::{Role, Settings, Step};
use crate::session::Timing;
use crate::train::{Action, Config, Precision};

/// SuperBench's name for each option, and GPT-2's if that differs.
const MODEL_OPTIONS: [(&str, &str); 7] = [
    ("hidden_size", "n_embd"),
    ("num_classes", ""),
    ("input_size", ""),
    ("num_layers", ""),
    ("num_hidden_layers", "n_layer"),
    ("num_attention_heads", "n_head"),
    ("intermediate_size", "n_inner"),
];

/// Sums over every `check_frequency`-th step, or over the last one of a run too short for any.
#[derive(Default)]
pub struct Checks {
    count: u64,
    /// Of step numbers, losses and mean logits.
    sums: [f64; 3],
    digest: u64,
}

impl Checks {
    pub fn add(&mut self, step: &Step, config: &Config) {
        self.digest = mix(self.digest ^ step.digest());
        let is_check = step.number % config.recording.check_frequency == 0
            || (self.count == 0 && step.number == config.num_steps.get());
        let logits = step.layout.slots.iter().rposition(|slot| slot.role == Role::Activation);
        if let (true, Some(loss), Some(logits), Some(detail)) = (is_check, step.loss, logits, &step.detail) {
            let addends = [step.number as f64, loss.0, detail[logits].values.mean(step.value_count(logits))];
            self.sums = std::array::from_fn(|index| self.sums[index] + addends[index]);
            self.count += 1;
        }
    }

    /// Appends, since the file holds one line for each node.
    pub fn write(&self, path: &Path, config: &Config, timing: Option<Timing>, exit_code: u8) -> Result<()> {
        let [step, loss, act_mean] = self.sums.map(|sum| sum / self.count as f64);
        let mut deterministic = json!({
            "loss": loss,
            // The rule for the loss matches this name too, and so sees a change of any bit of any step.
            "loss_digest": self.digest >> 32,
            "act_mean": act_mean,
            "step": step,
            "check_count": self.count,
            "config_batch_size": config.batch_size,
            "config_num_steps": config.num_steps,
            "config_num_warmup": config.num_warmup,
            "config_deterministic_seed": config.seed,
            "config_check_frequency": config.recording.check_frequency,
            "config_seq_len": config.seq_len,
        });
        for (name, gpt2_name) in MODEL_OPTIONS {
            deterministic[format!("config_{name}")] =
                json!(config.model_config.get(name).or(config.model_config.get(gpt2_name)));
        }

        let precision = match config.precision {
            Precision::Float32 => "fp32",
            Precision::Bfloat16 => "bf16",
            Precision::Float16 => "fp16",
        };
        let action = if config.model_action == Action::Train { "train" } else { "inference" };
        let mut metrics = vec![("return_code".to_owned(), json!(exit_code))];
        if let Some(timing) = timing {
            metrics.push((format!("{precision}_{action}_step_time"), json!(timing.step_ms)));
            metrics.push((format!("{precision}_{action}_throughput"), json!(timing.samples_per_second)));
        }
        let given = deterministic.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
        metrics.extend(given.map(|(name, value)| (format!("deterministic_{name}_rank0"), value.clone())));

        let model = Path::new(&config.model).file_name().unwrap_or_default().display();
        let mut line: Settings = metrics
            .into_iter()
            .map(|(name, value)| (format!("model-benchmarks:samerun/pytorch-{model}/{name}"), value))
            .collect();
        line.insert("node".into(), crate::log::host_name().into());
        let file = std::fs::OpenOptions::new().create(true).append(true).open(path);
        file.and_then(|mut file| file.write_all(format!("{}\n", Value::Object(line)).as_bytes()))
            .with_context(|| format!("cannot write {}", path.display()))
    }
}
