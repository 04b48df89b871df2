//! The built-in architectures, with the parameter names of their Python originals.

mod description;
mod gpt2;
mod layers;
mod store;

use anyhow::{Context, Result, bail, ensure};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tch::Tensor;

pub use description::Description;
pub use store::Named;

use super::Config;
use super::probe::Pass;
use crate::log::Settings;
use store::Store;

/// A family's typed configuration.
pub trait Architecture {
    fn task(&self) -> Task;
    fn build(&self, store: &mut Store) -> Result<Box<dyn Model>>;
    /// Every option that was used, defaults included.
    fn settings(&self) -> Result<Settings>;
}

pub trait Model {
    /// The logits.
    fn forward(&self, pass: &Pass, inputs: &Tensor) -> Result<Tensor>;
}

/// What a model's data must look like.
pub struct Task {
    pub vocab_size: u32,
    pub max_length: u32,
}

/// One row of the table of families.
struct Family {
    model_type: &'static str,
    parse: fn(&Settings) -> Result<Box<dyn Architecture>>,
    /// Each flag that changes the model, and the options that it sets.
    flags: &'static [(&'static str, &'static [&'static str])],
    /// Options of which only one value, given as JSON, is implemented.
    fixed: &'static [(&'static str, &'static str)],
}

const FAMILIES: [Family; 1] = [gpt2::FAMILY];

pub struct Built {
    pub model: Box<dyn Model>,
    pub parameters: Vec<Named>,
}

impl Built {
    /// A weight matrix halfway through the model.
    pub fn middle_weight(&self) -> &str {
        let weights: Vec<_> = self.parameters.iter().filter(|parameter| parameter.tensor.dim() > 1).collect();
        weights.get(weights.len() / 2).map_or("", |parameter| &parameter.name)
    }
}

fn family(model_config: &Settings) -> Result<&'static Family> {
    let model_type = model_config
        .get("model_type")
        .and_then(Value::as_str)
        .context("the model's config has no model_type")?;
    FAMILIES.iter().find(|family| family.model_type == model_type).with_context(|| {
        let known: Vec<_> = FAMILIES.iter().map(|family| family.model_type).collect();
        format!("model_type {model_type} is not built in; these are: {}", known.join(", "))
    })
}

pub fn architecture(model_config: &Settings) -> Result<Box<dyn Architecture>> {
    let family = family(model_config)?;
    for (option, implemented) in family.fixed {
        if let Some(value) = model_config.get(*option).filter(|value| !value.is_null()) {
            ensure!(
                value == &implemented.parse::<Value>()?,
                "the config option {option} = {value} is not implemented; only {implemented} is"
            );
        }
    }
    (family.parse)(model_config).context("the model's config is not valid")
}

/// Applies a flag such as `--dropout` to whichever options it means in this family.
pub fn set_model_option(model_config: &mut Settings, flag: &str, value: Value) -> Result<()> {
    let family = family(model_config)?;
    let Some((_, options)) = family.flags.iter().find(|(name, _)| *name == flag) else {
        bail!("--{} does not apply to a {} model; leave it out", flag.replace('_', "-"), family.model_type);
    };
    model_config.extend(options.iter().map(|option| ((*option).into(), value.clone())));
    Ok(())
}

pub fn build(architecture: &dyn Architecture, config: &Config) -> Result<Built> {
    let mut store = Store::new(config)?;
    let model = architecture.build(&mut store)?;
    Ok(Built { model, parameters: store.parameters })
}

/// Reads a family's options, and names the one that is wrong.
fn parse<Options: DeserializeOwned>(model_config: &Settings, defaults: &str) -> Result<Options> {
    let mut options: Settings = serde_json::from_str(defaults)?;
    options.extend(model_config.clone());
    Ok(serde_path_to_error::deserialize(Value::Object(options))?)
}
