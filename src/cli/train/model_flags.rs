//! The flags that change a model's configuration.

use anyhow::Result;

use super::settings::below_one;
use crate::cli::flags::not_negative;
use crate::log::to_settings;
use crate::train::{Config, set_model_option};

#[derive(clap::Args, serde::Serialize)]
#[command(next_help_heading = "Model (each defaults to the model's own)")]
pub struct ModelFlags {
    /// The dropout rate of every layer
    #[arg(long, value_name = "P", value_parser = below_one)]
    dropout: Option<f64>,
    /// The width of a transformer or an LSTM
    #[arg(long, value_name = "N")]
    hidden_size: Option<u32>,
    /// The layers of a transformer
    #[arg(long, value_name = "N")]
    num_hidden_layers: Option<u32>,
    /// The attention heads of a layer
    #[arg(long, value_name = "N")]
    num_attention_heads: Option<u32>,
    /// The key and value heads that they share, in LLaMA and Mixtral
    #[arg(long, value_name = "N")]
    num_key_value_heads: Option<u32>,
    /// The inner width of an MLP or an expert
    #[arg(long, value_name = "N")]
    intermediate_size: Option<u32>,
    /// The longest sequence that a transformer takes
    #[arg(long, value_name = "N")]
    max_position_embeddings: Option<u32>,
    /// The weight of Mixtral's load-balancing loss
    #[arg(long, value_name = "W", value_parser = not_negative)]
    router_aux_loss_coef: Option<f64>,
    /// The outputs of a CNN or an LSTM
    #[arg(long, value_name = "N")]
    num_classes: Option<u32>,
    /// The side of a CNN's images
    #[arg(long, value_name = "N")]
    image_size: Option<u32>,
    /// The features of an LSTM's input
    #[arg(long, value_name = "N")]
    input_size: Option<u32>,
    /// The layers of an LSTM
    #[arg(long, value_name = "N")]
    num_layers: Option<u32>,
    /// Run an LSTM in both directions
    #[arg(long)]
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    bidirectional: bool,
}

impl ModelFlags {
    pub fn apply(&self, config: &mut Config) -> Result<()> {
        for (flag, value) in to_settings(self)?.iter().filter(|(_, value)| !value.is_null()) {
            // Not an error: SuperBench's command lines give language models a number of classes.
            if !set_model_option(&mut config.model_config, flag, value)? {
                crate::cli::say(&format!(
                    "warning: --{} has no effect on {}",
                    flag.replace('_', "-"),
                    config.model
                ));
            }
        }
        Ok(())
    }
}
