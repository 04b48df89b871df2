//! The built-in architectures, with the parameter names of their Python originals.

mod attention;
mod bert;
mod convolution;
mod description;
mod experts;
mod gpt2;
mod layers;
mod lenet;
mod llama;
mod lstm;
mod resnet;
mod store;

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tch::Tensor;

pub use description::{Description, preset_names};
pub use store::{Named, Store};

use super::probe::Pass;
use crate::log::{Settings, to_settings};
use crate::record::precision::Operator;

/// A family's typed configuration.
pub trait Architecture {
    fn task(&self) -> Task;
    /// Roughly how many values one sample of this length keeps for backward.
    fn kept_values(&self, length: f64) -> f64;
    /// Whether the smallest change can flip a ReLU, a maximum or a routing decision.
    fn has_discrete_choices(&self) -> bool;
    /// Whether some of those decisions send tokens to experts.
    fn has_routers(&self) -> bool {
        false
    }
    /// Those of its operators that have a float32 precision of their own.
    fn operators(&self) -> Vec<Operator> {
        Vec::new()
    }
    fn build(&self, store: &mut Store) -> Result<Box<dyn Model>>;
}

pub trait Model {
    fn forward(&self, pass: &Pass, inputs: &Tensor) -> Result<Output>;
    /// The layer that gives the logits.
    fn head(&self) -> &layers::Linear;
}

pub struct Output {
    pub logits: Tensor,
    pub auxiliary_loss: Option<Tensor>,
}

impl From<Tensor> for Output {
    fn from(logits: Tensor) -> Self {
        Self { logits, auxiliary_loss: None }
    }
}

/// What a model's data must look like.
#[derive(Clone, Copy)]
pub enum Task {
    NextToken { vocab_size: i64, max_length: i64 },
    MaskedTokens { vocab_size: i64, max_length: i64 },
    Sequences { features: i64, classes: i64 },
    Images { channels: i64, size: i64, classes: i64 },
}

impl Task {
    /// The most tokens in a sample, for a model of text.
    pub fn max_length(self) -> Option<i64> {
        match self {
            Self::NextToken { max_length, .. } | Self::MaskedTokens { max_length, .. } => Some(max_length),
            _ => None,
        }
    }
}

/// A positive number, bounded so that products of a few cannot overflow.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(try_from = "i64")]
pub struct Bounded<const MOST: i64>(i64);

/// A width or a length.
type Size = Bounded<{ 1 << 24 }>;
/// A number of layers, heads or pixels.
type Count = Bounded<{ 1 << 13 }>;

impl<const MOST: i64> Bounded<MOST> {
    fn get(self) -> i64 {
        self.0
    }
}

impl<const MOST: i64> TryFrom<i64> for Bounded<MOST> {
    type Error = anyhow::Error;

    fn try_from(number: i64) -> Result<Self> {
        ensure!((1..=MOST).contains(&number), "it must be from 1 to {MOST}, not {number}");
        Ok(Self(number))
    }
}

/// An architecture, and every option that it uses, defaults included.
pub type Parsed = (Box<dyn Architecture>, Settings);

/// One row of the table of families.
struct Family {
    model_type: &'static str,
    parse: fn(Settings) -> Result<Parsed>,
    /// As JSON.
    defaults: &'static str,
    /// The flags that are not named as the options that they set.
    flags: &'static [(&'static str, &'static [&'static str])],
    /// Options of which only one value, given as JSON, is implemented.
    fixed: &'static [(&'static str, &'static str)],
}

const FAMILIES: [Family; 7] =
    [gpt2::FAMILY, bert::FAMILY, llama::LLAMA, llama::MIXTRAL, lstm::FAMILY, resnet::FAMILY, lenet::FAMILY];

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

pub fn architecture(model_config: &Settings) -> Result<Parsed> {
    let family = family(model_config)?;
    let given = Value::Object(model_config.clone());
    for (option, implemented) in family.fixed.iter().chain(&[("quantization_config", "null")]) {
        let Some(value) =
            given.pointer(&format!("/{}", option.replace('.', "/"))).filter(|value| !value.is_null())
        else {
            continue;
        };
        let only: Value = implemented.parse()?;
        let is_implemented = *value == only || (value.is_number() && value.as_f64() == only.as_f64());
        ensure!(
            is_implemented,
            "the config option {option} = {value} is not implemented; only {implemented} is"
        );
    }
    let mut options: Settings = serde_json::from_str(family.defaults)?;
    options.extend(model_config.clone());
    let (architecture, used) = (family.parse)(options).context("the model's config is not valid")?;
    Ok((architecture, [("model_type".into(), family.model_type.into())].into_iter().chain(used).collect()))
}

/// Applies a flag such as `--dropout` to whichever options it means here. False if it means none.
pub fn set_model_option(model_config: &mut Settings, flag: &str, value: &Value) -> Result<bool> {
    let renamed = family(model_config)?.flags.iter().find(|(name, _)| *name == flag);
    let options = renamed.map_or(std::slice::from_ref(&flag), |(_, options)| options);
    *model_config = architecture(model_config)?.1;
    let applies = options.iter().all(|option| model_config.contains_key(*option));
    if applies {
        model_config.extend(options.iter().map(|option| ((*option).into(), value.clone())));
    }
    Ok(applies)
}

/// Counts without allocating.
pub fn parameter_count(architecture: &dyn Architecture) -> Result<f64> {
    let mut store = Store::default();
    architecture.build(&mut store)?;
    Ok(store.parameter_count)
}

/// Reads a family's options, and names the one that is wrong.
fn parse<Options: Architecture + Serialize + DeserializeOwned + 'static>(
    options: Settings,
) -> Result<Parsed> {
    let options: Options = serde_path_to_error::deserialize(Value::Object(options))?;
    let used = to_settings(&options)?;
    Ok((Box::new(options), used))
}
