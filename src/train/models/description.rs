//! Finds a model's configuration: among the presets, or in a Hugging Face folder.

use std::num::NonZeroU32;
use std::path::Path;

use anyhow::{Context, Result, bail};
use serde::Deserialize;

use crate::log::Settings;
use crate::train::config::OptimizerKind;

macro_rules! presets {
    ($($name:literal),* $(,)?) => { &[$(($name, include_str!(concat!("../../../models/", $name, ".json")))),*] };
}

const PRESETS: &[(&str, &str)] = presets![
    "gpt2-nano",
    "gpt2-mini",
    "gpt2-small",
    "gpt2-medium",
    "gpt2-large",
    "gpt2-xl",
    "bert-nano",
    "bert-base",
    "bert-large",
    "llama-nano",
    "llama2-7b",
    "mixtral-nano",
    "mixtral-8x7b",
    "lstm-nano",
    "lstm",
    "lenet",
    "resnet-nano",
    "resnet18",
    "resnet34",
    "resnet50",
    "resnet101",
    "resnet152",
];

/// The built-in models.
pub fn preset_names() -> impl Iterator<Item = &'static str> {
    PRESETS.iter().map(|(name, _)| *name)
}

/// A model before it is built.
pub struct Description {
    /// Whether it comes with weights.
    pub pretrained: bool,
    /// Its `config.json`.
    pub model_config: Settings,
    pub(crate) defaults: Defaults,
}

/// The training settings that suit a model, under the key `samerun` of a preset.
#[derive(Deserialize)]
pub(crate) struct Defaults {
    pub batch_size: NonZeroU32,
    pub seq_len: Option<NonZeroU32>,
    pub lr: f64,
    #[serde(default)]
    pub optimizer: OptimizerKind,
    /// SuperBench's models run on a GPU if there is one.
    #[serde(default)]
    pub prefers_gpu: bool,
}

impl Description {
    /// A preset's name wins over a folder of the same name, which can be written `./NAME`.
    pub fn find(model: &str) -> Result<Self> {
        if let Some((_, json)) = PRESETS.iter().find(|(name, _)| *name == model) {
            let mut model_config: Settings = serde_json::from_str(json)?;
            let defaults = serde_json::from_value(model_config.shift_remove("samerun").unwrap_or_default())?;
            return Ok(Self { pretrained: false, model_config, defaults });
        }
        if !Path::new(model).is_dir() {
            bail!(
                "unknown model {model}: it is neither a preset (samerun models lists them) nor a folder{}",
                match crate::spelling::Suggestion::new(model, preset_names()) {
                    suggestion if !model.contains('/') => suggestion.to_string(),
                    _ => format!("; for a model on the hub, first run: hf download {model} --local-dir DIR"),
                }
            );
        }
        let path = Path::new(model).join("config.json");
        let model_config = serde_json::from_str(&crate::text::read(&path)?);
        let model_config =
            model_config.with_context(|| format!("{} is not a JSON object", path.display()))?;
        super::architecture(&model_config)?;
        let defaults = serde_json::json!({"batch_size": 2, "seq_len": 128, "lr": 5e-5});
        Ok(Self { pretrained: true, model_config, defaults: serde_json::from_value(defaults)? })
    }
}
