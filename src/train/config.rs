//! Everything that decides a training run. A log's header holds it, and a replay starts from it.

use std::num::{NonZeroU16, NonZeroU32, NonZeroU64};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::DeviceName;
use super::models::Description;
use crate::log::Settings;
use crate::record::Recording;

/// The settings of `samerun train`, named as its flags are.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    pub model: String,
    /// Whether `model` is a folder with weights, rather than a preset.
    pub pretrained: bool,
    pub model_config: Settings,
    pub data: Option<String>,
    pub data_sha256: Option<String>,
    pub num_steps: NonZeroU64,
    pub batch_size: NonZeroU32,
    pub seq_len: NonZeroU32,
    pub seed: u64,
    pub lr: f64,
    pub lr_warmup_steps: u64,
    /// The step at which a cosine decay reaches zero. Apart from `num_steps`, so that a shorter replay agrees.
    pub lr_decay_steps: Option<NonZeroU64>,
    pub weight_decay: f64,
    pub clip_grad_norm: Option<f64>,
    pub device: DeviceName,
    pub threads: NonZeroU16,
    pub determinism: bool,
    #[serde(flatten)]
    pub recording: Recording,
}

impl Config {
    /// The defaults for a preset or a Hugging Face folder.
    pub fn for_model(model: &str) -> Result<Self> {
        let Description { pretrained, model_config, defaults } = Description::find(model)?;
        Ok(Self {
            model: model.into(),
            pretrained,
            model_config,
            data: None,
            data_sha256: None,
            num_steps: const { NonZeroU64::new(100).unwrap() },
            batch_size: defaults.batch_size,
            seq_len: defaults.seq_len,
            seed: 42,
            lr: defaults.lr,
            lr_warmup_steps: 0,
            lr_decay_steps: None,
            weight_decay: 0.01,
            clip_grad_norm: None,
            device: DeviceName(tch::Device::Cpu),
            threads: NonZeroU16::MIN,
            determinism: true,
            recording: Recording::default(),
        })
    }

    /// The learning rate of a step.
    pub(super) fn lr_at(&self, step: u64) -> f64 {
        let warmup = self.lr_warmup_steps;
        match self.lr_decay_steps {
            _ if step <= warmup => self.lr * (step as f64 / warmup as f64),
            Some(end) => {
                let progress =
                    ((step - warmup - 1) as f64 / end.get().saturating_sub(warmup).max(1) as f64).min(1.0);
                self.lr * (0.5 * (1.0 + libm::cos(std::f64::consts::PI * progress)))
            }
            None => self.lr,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rate_warms_up_and_then_decays() {
        let config = Config {
            lr: 1.0,
            lr_warmup_steps: 4,
            lr_decay_steps: NonZeroU64::new(14),
            ..Config::for_model("gpt2-nano").unwrap()
        };
        let rates = [1, 2, 4, 5, 10, 15, 99].map(|step| config.lr_at(step));
        approx::assert_abs_diff_eq!(rates[..], [0.25, 0.5, 1.0, 1.0, 0.5, 0.0, 0.0][..], epsilon = 1e-15);
    }
}
