//! The flags that describe a training run, and how they combine with a reference's settings.

use std::num::{NonZeroU16, NonZeroU32, NonZeroU64};
use std::path::Path;

use anyhow::{Result, bail};

use super::model_flags::ModelFlags;
use crate::cli::flags::at_least_one;
use crate::cli::flags::not_negative;
use crate::cli::launcher::Task;
use crate::train::{
    Action, Config, Description, DeviceName, OptimizerKind, Precision, Weighting, expected_gpus,
};

const DEFAULT_MODEL: &str = "gpt2-nano";

#[derive(Clone, Copy, clap::ValueEnum)]
enum Schedule {
    Constant,
    Cosine,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Training")]
pub struct TrainFlags {
    /// A preset (see samerun models) or a Hugging Face folder [default: gpt2-nano]
    #[arg(long, value_name = "PRESET|DIR")]
    model: Option<String>,
    /// SuperBench's name for --model
    #[arg(long, hide = true)]
    model_type: Option<String>,
    /// Train, or only run forward passes [default: train]
    #[arg(long, value_name = "ACTION")]
    model_action: Option<Action>,
    /// What layers compute in; float16 scales its loss [default: float32]
    #[arg(long)]
    precision: Option<Precision>,
    /// Train on this text, or on JSON Lines of prompt and completion, instead of the built-in data
    #[arg(long, value_name = "FILE")]
    data: Option<String>,
    /// Train on this many samples, epoch after epoch [default: all]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=1 << 27))]
    sample_count: Option<u32>,
    /// Take a prompt of varying length out of each sample's loss: this share of it on average [default: 0]
    #[arg(long, value_name = "F", value_parser = below_one)]
    masked_fraction: Option<f64>,
    /// Optimizer steps [default: 100]
    #[arg(long, value_name = "N", value_parser = at_least_one::<NonZeroU64>)]
    pub num_steps: Option<NonZeroU64>,
    /// Leave this many of the first steps out of the timing [default: 0]
    #[arg(long, value_name = "N")]
    num_warmup: Option<u64>,
    /// Samples per step [default: the model's]
    #[arg(long, value_name = "N", value_parser = at_least_one::<NonZeroU32>)]
    batch_size: Option<NonZeroU32>,
    /// Samples per forward and backward pass [default: the whole batch]
    #[arg(long, value_name = "N", value_parser = at_least_one::<NonZeroU32>)]
    microbatch_size: Option<NonZeroU32>,
    /// What a microbatch's loss is weighted by; the others re-create known bugs [default: loss-tokens]
    #[arg(long, value_name = "BY")]
    loss_weighting: Option<Weighting>,
    /// Tokens per sample [default: the model's]
    #[arg(long, value_name = "N", value_parser = at_least_one::<NonZeroU32>)]
    seq_len: Option<NonZeroU32>,
    /// Decides the initial weights, the data and dropout [default: 42]
    #[arg(long, visible_alias = "deterministic-seed", value_name = "N", value_parser = clap::value_parser!(u64).range(..1 << 53))]
    seed: Option<u64>,
    /// [default: the model's]
    #[arg(long)]
    optimizer: Option<OptimizerKind>,
    /// The peak learning rate [default: the model's]
    #[arg(long, value_parser = not_negative)]
    lr: Option<f64>,
    /// Raise the learning rate linearly over this many steps [default: 0]
    #[arg(long, value_name = "N")]
    lr_warmup_steps: Option<u64>,
    /// After warm-up, hold the learning rate or let it decay to zero [default: constant]
    #[arg(long, value_name = "SCHEDULE")]
    lr_schedule: Option<Schedule>,
    /// SGD's momentum [default: 0.9]
    #[arg(long, value_name = "M", value_parser = below_one)]
    momentum: Option<f64>,
    /// [default: 0.01 for AdamW, 0 for SGD]
    #[arg(long, value_name = "W", value_parser = not_negative)]
    weight_decay: Option<f64>,
    /// Clip the gradients to this total norm; 0 turns clipping off [default: 0]
    #[arg(long, value_name = "NORM", value_parser = not_negative)]
    clip_grad_norm: Option<f64>,
    /// cpu, cuda or cuda:N [default: cpu, but for SuperBench's presets a GPU if there is one]
    ///
    /// Under torchrun or Slurm, each task takes the GPU of its local rank, unless cpu or cuda:N is given.
    #[arg(long, value_parser = device_choice)]
    device: Option<DeviceChoice>,
    /// The same as --device cpu
    #[arg(long, conflicts_with = "device")]
    no_gpu: bool,
    /// Copy batches to the GPU from pinned memory
    #[arg(long)]
    pin_memory: bool,
    /// CPU threads; the count changes the bits [default: 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,
    /// Use deterministic algorithms and full precision (the default)
    #[arg(long, conflicts_with = "no_determinism")]
    pub enable_determinism: bool,
    /// Leave libtorch's flags as they are
    #[arg(long)]
    no_determinism: bool,
    /// Use only CPU kernels that give the same float32 bits on every x86-64 processor
    #[arg(long, conflicts_with = "no_portable")]
    portable: bool,
    /// Use this processor's fastest kernels (the default), even if the reference is portable
    #[arg(long)]
    no_portable: bool,
    #[command(flatten)]
    shape: ModelFlags,
}

#[derive(Clone, Copy)]
struct DeviceChoice {
    name: DeviceName,
    is_any_gpu: bool,
}

fn device_choice(text: &str) -> Result<DeviceChoice> {
    Ok(DeviceChoice { name: text.parse()?, is_any_gpu: text == "cuda" })
}

impl TrainFlags {
    /// An earlier run's settings and the file that held them, or else the model's defaults,
    /// overridden by every flag given.
    pub fn resolve(mut self, earlier: Option<(Config, &Path)>) -> Result<Config> {
        if let Some((model, other)) =
            self.model.as_ref().zip(self.model_type.as_ref()).filter(|(model, other)| model != other)
        {
            bail!("--model {model} and --model-type {other} both name the model; give one of them");
        }
        self.model = self.model.or(self.model_type.take());
        let is_fresh = earlier.is_none();
        let mut config = match earlier {
            Some((config, file)) => self.replay(config, file)?,
            None => Config::for_model(self.model.as_deref().unwrap_or(DEFAULT_MODEL))?,
        };
        self.shape.apply(&mut config)?;
        if is_fresh {
            config.fit_seq_len()?;
        }
        config.model_action = self.model_action.unwrap_or(config.model_action);
        config.precision = self.precision.unwrap_or(config.precision);
        config.data = self.data.or(config.data);
        config.sample_count = self.sample_count.and_then(NonZeroU32::new).or(config.sample_count);
        config.masked_fraction = self.masked_fraction.unwrap_or(config.masked_fraction);
        config.num_steps = self.num_steps.unwrap_or(config.num_steps);
        config.num_warmup = self.num_warmup.unwrap_or(config.num_warmup);
        config.batch_size = self.batch_size.unwrap_or(config.batch_size);
        config.microbatch_size = self.microbatch_size.or(config.microbatch_size);
        config.loss_weighting = self.loss_weighting.unwrap_or(config.loss_weighting);
        config.seq_len = self.seq_len.or(config.seq_len);
        config.seed = self.seed.unwrap_or(config.seed);
        config.optimizer = self.optimizer.unwrap_or(config.optimizer);
        config.lr = self.lr.unwrap_or(config.lr);
        config.lr_warmup_steps = self.lr_warmup_steps.unwrap_or(config.lr_warmup_steps);
        config.lr_decay_steps = match self.lr_schedule {
            Some(Schedule::Cosine) => config.lr_decay_steps.or(Some(config.num_steps)),
            Some(Schedule::Constant) => None,
            None => config.lr_decay_steps,
        };
        config.momentum = self.momentum.unwrap_or(config.momentum);
        config.weight_decay = self.weight_decay.or(config.weight_decay);
        config.clip_grad_norm = self.clip_grad_norm.or(config.clip_grad_norm).filter(|&norm| norm > 0.0);
        config.device = self
            .device
            .map_or(if self.no_gpu || self.portable { DeviceName::CPU } else { config.device }, |choice| {
                choice.name
            });
        let is_free = self.device.map_or(!self.no_gpu && !self.portable, |choice| choice.is_any_gpu);
        if let Some(task) = Task::find().filter(|_| is_free) {
            config.device = config.device.for_task(task.local_rank, is_fresh, expected_gpus());
        }
        config.pin_memory |= self.pin_memory;
        config.threads = self.threads.and_then(NonZeroU16::new).unwrap_or(config.threads);
        config.determinism = self.enable_determinism || (config.determinism && !self.no_determinism);
        config.portable = self.portable || (config.portable && !self.no_portable);
        Ok(config)
    }

    fn replay(&self, mut config: Config, file: &Path) -> Result<Config> {
        if let (None, Some(data)) = (&self.data, &mut config.data) {
            *data = find_again(data, file, "--data")?;
        }
        match &self.model {
            Some(model) if *model != config.model => {
                let Description { pretrained, model_config, .. } = Description::find(model)?;
                (config.model, config.pretrained, config.model_config) =
                    (model.clone(), pretrained, model_config);
            }
            _ if config.pretrained => config.model = find_again(&config.model, file, "--model")?,
            _ => {}
        }
        Ok(config)
    }
}

/// Paths are stored as they were typed, so look from here and then from the folder of the file that has them.
pub fn find_again(path: &str, file: &Path, flag: &str) -> Result<String> {
    let candidates = [Path::new(path).into(), file.with_file_name("").join(path)];
    match candidates.into_iter().find(|candidate| candidate.exists()) {
        Some(found) => Ok(found.to_string_lossy().into_owned()),
        None => bail!(
            "{} was made with {flag} {path}, which is not here; say where it is with {flag}",
            file.display()
        ),
    }
}

pub fn below_one(text: &str) -> Result<f64, &'static str> {
    not_negative(text).ok().filter(|&rate| rate < 1.0).ok_or("it must be at least 0 and below 1")
}
