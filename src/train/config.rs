//! Everything that decides a training run. A log's header holds it, and a replay starts from it.

use std::num::{NonZeroU16, NonZeroU32, NonZeroU64};

use anyhow::Result;
use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use tch::Device;

use super::libtorch::cuda::expected_gpus;
use super::models::{Description, architecture, parameter_count};
use super::{Ddp, DeviceName};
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
    pub model_action: Action,
    pub precision: Precision,
    pub data: Option<String>,
    pub data_sha256: Option<String>,
    pub sample_count: Option<NonZeroU32>,
    pub masked_fraction: f64,
    pub num_steps: NonZeroU64,
    pub batch_size: NonZeroU32,
    pub microbatch_size: Option<NonZeroU32>,
    pub loss_weighting: Weighting,
    pub seq_len: Option<NonZeroU32>,
    pub seed: u64,
    pub optimizer: OptimizerKind,
    pub lr: f64,
    pub lr_warmup_steps: u64,
    /// The step at which a cosine decay reaches zero. Apart from `num_steps`, so that a shorter replay agrees.
    pub lr_decay_steps: Option<NonZeroU64>,
    pub momentum: f64,
    /// If not the optimizer's default.
    pub weight_decay: Option<f64>,
    pub clip_grad_norm: Option<f64>,
    pub device: DeviceName,
    pub pin_memory: bool,
    pub threads: NonZeroU16,
    pub determinism: bool,
    pub portable: bool,
    pub num_warmup: u64,
    /// After this many seconds the run ends, whatever `num_steps` says.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub duration: Option<NonZeroU64>,
    /// It is set only without `determinism`, which includes it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub force_fp32: bool,
    /// With it, `batch_size` is that of each rank.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ddp: Option<Ddp>,
    #[serde(flatten)]
    pub recording: Recording,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    Train,
    Inference,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Precision {
    #[value(alias = "fp32")]
    Float32,
    #[value(alias = "bf16")]
    Bfloat16,
    #[value(alias = "fp16")]
    Float16,
}

impl Precision {
    pub fn epsilon(self) -> f64 {
        let dtype = match self {
            Self::Float32 => crate::fingerprint::Dtype::Float32,
            Self::Bfloat16 => crate::fingerprint::Dtype::Bfloat16,
            Self::Float16 => crate::fingerprint::Dtype::Float16,
        };
        dtype.epsilon().unwrap_or_default()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum OptimizerKind {
    #[default]
    Adamw,
    Sgd,
}

/// What a microbatch's mean loss is weighted by. Only the first is right when samples are masked.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Weighting {
    LossTokens,
    Tokens,
    Samples,
}

impl Config {
    /// The defaults for a preset or a Hugging Face folder.
    pub fn for_model(model: &str) -> Result<Self> {
        let Description { pretrained, model_config, defaults } = Description::find(model)?;
        Ok(Self {
            model: model.into(),
            pretrained,
            model_config,
            model_action: Action::Train,
            precision: Precision::Float32,
            data: None,
            data_sha256: None,
            sample_count: None,
            masked_fraction: 0.0,
            num_steps: const { NonZeroU64::new(100).unwrap() },
            batch_size: defaults.batch_size,
            microbatch_size: None,
            loss_weighting: Weighting::LossTokens,
            seq_len: defaults.seq_len,
            seed: 42,
            optimizer: defaults.optimizer,
            lr: defaults.lr,
            lr_warmup_steps: 0,
            lr_decay_steps: None,
            momentum: 0.9,
            weight_decay: None,
            clip_grad_norm: None,
            device: DeviceName(if defaults.prefers_gpu && expected_gpus() > 0 {
                Device::Cuda(0)
            } else {
                Device::Cpu
            }),
            pin_memory: false,
            threads: NonZeroU16::MIN,
            determinism: true,
            portable: false,
            num_warmup: 0,
            duration: None,
            force_fp32: false,
            ddp: None,
            recording: Recording::default(),
        })
    }

    /// Shortens a default `seq_len` to what the model can take.
    pub fn fit_seq_len(&mut self) -> Result<()> {
        let limit = architecture(&self.model_config)?
            .0
            .task()
            .max_length()
            .and_then(|limit| NonZeroU32::new(limit as u32));
        self.seq_len = self.seq_len.map(|length| length.min(limit.unwrap_or(length)));
        Ok(())
    }

    pub fn parameter_count(&self) -> Result<f64> {
        parameter_count(&*architecture(&self.model_config)?.0)
    }

    pub(super) fn samples_per_microbatch(&self) -> usize {
        self.microbatch_size.unwrap_or(self.batch_size).min(self.batch_size).get() as usize
    }

    pub(super) fn length(&self) -> usize {
        self.seq_len.map_or(64, |length| length.get() as usize)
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
