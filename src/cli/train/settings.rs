//! The flags that describe a training run, and how they combine with a reference's settings.

use std::num::{NonZeroU16, NonZeroU32, NonZeroU64};
use std::path::Path;

use anyhow::{Result, bail};

use crate::cli::flags::{LogFlags, at_least_one};
use crate::log::Header;
use crate::train::{Config, Description, DeviceName, set_model_option};

const DEFAULT_MODEL: &str = "gpt2-nano";

#[derive(Clone, Copy, clap::ValueEnum)]
enum Schedule {
    Constant,
    Cosine,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Training")]
pub struct TrainFlags {
    /// A preset (gpt2-nano, gpt2-mini, gpt2-small) or a Hugging Face folder [default: gpt2-nano]
    #[arg(long, value_name = "PRESET|DIR")]
    model: Option<String>,
    /// Train on this text file instead of the built-in data
    #[arg(long, value_name = "FILE")]
    data: Option<String>,
    /// Optimizer steps [default: 100]
    #[arg(long, value_name = "N", value_parser = at_least_one::<NonZeroU64>)]
    num_steps: Option<NonZeroU64>,
    /// Samples per step [default: the model's]
    #[arg(long, value_name = "N", value_parser = at_least_one::<NonZeroU32>)]
    batch_size: Option<NonZeroU32>,
    /// Tokens per sample [default: the model's]
    #[arg(long, value_name = "N", value_parser = at_least_one::<NonZeroU32>)]
    seq_len: Option<NonZeroU32>,
    /// Decides the initial weights, the data and dropout [default: 42]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(..1 << 53))]
    seed: Option<u64>,
    /// The dropout rate of every layer [default: the model's]
    #[arg(long, value_name = "P", value_parser = below_one)]
    dropout: Option<f64>,
    /// The peak learning rate [default: the model's]
    #[arg(long, value_parser = not_negative)]
    lr: Option<f64>,
    /// Raise the learning rate linearly over this many steps [default: 0]
    #[arg(long, value_name = "N")]
    lr_warmup_steps: Option<u64>,
    /// After warm-up, hold the learning rate or let it decay to zero [default: constant]
    #[arg(long, value_name = "SCHEDULE")]
    lr_schedule: Option<Schedule>,
    /// AdamW's weight decay [default: 0.01]
    #[arg(long, value_name = "W", value_parser = not_negative)]
    weight_decay: Option<f64>,
    /// Clip the gradients to this total norm; 0 turns clipping off [default: 0]
    #[arg(long, value_name = "NORM", value_parser = not_negative)]
    clip_grad_norm: Option<f64>,
    /// cpu, cuda or cuda:N [default: cpu]
    #[arg(long)]
    device: Option<DeviceName>,
    /// CPU threads; the count changes the bits [default: 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,
    /// Use deterministic algorithms and full precision (the default)
    #[arg(long, conflicts_with = "no_determinism")]
    enable_determinism: bool,
    /// Leave libtorch's flags as they are
    #[arg(long)]
    no_determinism: bool,
}

impl TrainFlags {
    /// The reference's settings, or else the model's defaults, overridden by every flag given.
    pub fn resolve(self, logs: &LogFlags, reference: Option<&Header>) -> Result<Config> {
        let mut config = match reference.zip(logs.compare_log.as_deref()) {
            Some((header, log)) => self.replay(header, log)?,
            None => Config::for_model(self.model.as_deref().unwrap_or(DEFAULT_MODEL))?,
        };
        if let Some(rate) = self.dropout {
            set_model_option(&mut config.model_config, "dropout", rate.into())?;
        }
        config.data = self.data.or(config.data);
        config.num_steps = self.num_steps.unwrap_or(config.num_steps);
        config.batch_size = self.batch_size.unwrap_or(config.batch_size);
        config.seq_len = self.seq_len.unwrap_or(config.seq_len);
        config.seed = self.seed.unwrap_or(config.seed);
        config.lr = self.lr.unwrap_or(config.lr);
        config.lr_warmup_steps = self.lr_warmup_steps.unwrap_or(config.lr_warmup_steps);
        config.lr_decay_steps = match self.lr_schedule {
            Some(Schedule::Cosine) => config.lr_decay_steps.or(Some(config.num_steps)),
            Some(Schedule::Constant) => None,
            None => config.lr_decay_steps,
        };
        config.weight_decay = self.weight_decay.unwrap_or(config.weight_decay);
        config.clip_grad_norm = self.clip_grad_norm.or(config.clip_grad_norm).filter(|&norm| norm > 0.0);
        config.device = self.device.unwrap_or(config.device);
        config.threads = self.threads.and_then(NonZeroU16::new).unwrap_or(config.threads);
        config.determinism = self.enable_determinism || (config.determinism && !self.no_determinism);
        logs.override_recording(&mut config.recording);
        Ok(config)
    }

    fn replay(&self, header: &Header, log: &Path) -> Result<Config> {
        let mut config: Config = header.config_of("train")?;
        if let (None, Some(data)) = (&self.data, &mut config.data) {
            *data = find_again(data, log, "--data")?;
        }
        match &self.model {
            Some(model) if *model != config.model => {
                let Description { pretrained, model_config, .. } = Description::find(model)?;
                (config.model, config.pretrained, config.model_config) =
                    (model.clone(), pretrained, model_config);
            }
            _ if config.pretrained => config.model = find_again(&config.model, log, "--model")?,
            _ => {}
        }
        Ok(config)
    }
}

/// A log holds paths as they were typed, so look from here and then from the log's folder.
fn find_again(path: &str, log: &Path, flag: &str) -> Result<String> {
    let candidates = [Path::new(path).into(), log.with_file_name("").join(path)];
    match candidates.into_iter().find(|candidate| candidate.exists()) {
        Some(found) => Ok(found.to_string_lossy().into_owned()),
        None => {
            bail!("the reference was made with {flag} {path}, which is not here; say where it is with {flag}")
        }
    }
}

fn not_negative(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|number: &f64| number.is_finite() && *number >= 0.0)
        .ok_or("it must be a number, at least 0")
}

fn below_one(text: &str) -> Result<f64, &'static str> {
    not_negative(text).ok().filter(|&rate| rate < 1.0).ok_or("it must be at least 0 and below 1")
}
