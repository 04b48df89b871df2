//! LLaMA and Mixtral, as Hugging Face's `LlamaForCausalLM` and `MixtralForCausalLM` with eager attention.

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use tch::Tensor;

use super::attention::{Attention, Rotary, causal_mask, head_size, kept_values};
use super::experts::{Balance, Experts, Routing};
use super::layers::{Activation, Embedding, Linear, Rate, RmsNorm};
use super::store::{Init, Store};
use super::{Architecture, Count, Family, Model, Output, Size, Task};
use crate::train::probe::Pass;

pub(super) const LLAMA: Family = Family {
    model_type: "llama",
    parse: super::parse::<Options>,
    defaults: r#"{
        "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32,
        "num_attention_heads": 32, "hidden_act": "silu", "max_position_embeddings": 2048,
        "initializer_range": 0.02, "rms_norm_eps": 1e-6, "rope_theta": 10000.0, "attention_dropout": 0.0,
        "attention_bias": false, "mlp_bias": false, "tie_word_embeddings": false
    }"#,
    flags: &[("dropout", &["attention_dropout"]), ("num_layers", &["num_hidden_layers"])],
    fixed: &[
        ("rope_scaling", "null"),
        ("rope_parameters.rope_type", r#""default""#),
        ("rope_parameters.partial_rotary_factor", "1"),
        ("partial_rotary_factor", "1"),
        ("router_jitter_noise", "0"),
    ],
};

pub(super) const MIXTRAL: Family = Family {
    model_type: "mixtral",
    defaults: r#"{
        "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32,
        "num_attention_heads": 32, "num_key_value_heads": 8, "hidden_act": "silu",
        "max_position_embeddings": 131072, "initializer_range": 0.02, "rms_norm_eps": 1e-5,
        "rope_theta": 1000000.0, "attention_dropout": 0.0, "attention_bias": false, "mlp_bias": false,
        "tie_word_embeddings": false, "num_local_experts": 8, "num_experts_per_tok": 2,
        "router_aux_loss_coef": 0.001
    }"#,
    ..LLAMA
};

#[derive(Serialize, Deserialize)]
struct Options {
    vocab_size: Size,
    hidden_size: Size,
    intermediate_size: Size,
    num_hidden_layers: Count,
    num_attention_heads: Count,
    num_key_value_heads: Option<Count>,
    head_dim: Option<Size>,
    hidden_act: Activation,
    max_position_embeddings: Size,
    /// Honoured by refusing longer sequences.
    sliding_window: Option<Size>,
    initializer_range: f64,
    rms_norm_eps: f64,
    rope_theta: f64,
    /// Where newer configs keep `rope_theta`.
    rope_parameters: Option<RopeParameters>,
    attention_dropout: Rate,
    attention_bias: bool,
    mlp_bias: bool,
    tie_word_embeddings: bool,
    pad_token_id: Option<i64>,
    #[serde(flatten)]
    routing: Routing,
}

#[derive(Serialize, Deserialize)]
struct RopeParameters {
    rope_theta: Option<f64>,
}

impl Options {
    fn head_size(&self) -> Result<i64> {
        let size = self.head_dim.map_or_else(
            || head_size(self.hidden_size.get(), self.num_attention_heads.get()),
            |size| Ok(size.get()),
        )?;
        ensure!(size % 2 == 0, "rotary embeddings need an even head size, not {size}");
        Ok(size)
    }

    fn layer(&self, store: &mut Store, index: i64) -> Result<Layer> {
        let (width, inner, head_size) =
            (self.hidden_size.get(), self.intermediate_size.get(), self.head_size()?);
        let heads = self.num_attention_heads.get();
        let shared_heads = self.num_key_value_heads.map_or(heads, Count::get);
        ensure!(
            heads % shared_heads == 0,
            "{heads} attention heads cannot share {shared_heads} key and value heads"
        );
        let (name, init) = (format!("model.layers.{index}"), Init::Normal { std: self.initializer_range });
        let path = |part: &str| format!("{name}.{part}");
        let linear = |store: &mut Store, part: &str, sizes, has_bias: bool| {
            Linear::new(store, path(part), sizes, init, has_bias.then_some(Init::Constant(0.0)))
        };
        Ok(Layer {
            query: linear(store, "self_attn.q_proj", [width, heads * head_size], self.attention_bias)?,
            key: linear(store, "self_attn.k_proj", [width, shared_heads * head_size], self.attention_bias)?,
            value: linear(store, "self_attn.v_proj", [width, shared_heads * head_size], self.attention_bias)?,
            attention: Attention::new(path("self_attn"), head_size, self.attention_dropout),
            attention_output: linear(
                store,
                "self_attn.o_proj",
                [heads * head_size, width],
                self.attention_bias,
            )?,
            mlp: match Experts::new(store, path("mlp"), &self.routing, [width, inner], init)? {
                Some(experts) => Mlp::Routed(experts),
                None => Mlp::Dense {
                    gate: linear(store, "mlp.gate_proj", [width, inner], self.mlp_bias)?,
                    up: linear(store, "mlp.up_proj", [width, inner], self.mlp_bias)?,
                    down: linear(store, "mlp.down_proj", [inner, width], self.mlp_bias)?,
                },
            },
            activation: self.hidden_act,
            input_norm: RmsNorm::new(store, path("input_layernorm"), width, self.rms_norm_eps)?,
            mlp_norm: RmsNorm::new(store, path("post_attention_layernorm"), width, self.rms_norm_eps)?,
            name,
        })
    }
}

impl Architecture for Options {
    fn task(&self) -> Task {
        let max_length =
            self.max_position_embeddings.get().min(self.sliding_window.map_or(i64::MAX, Size::get));
        Task::NextToken { vocab_size: self.vocab_size.get(), max_length }
    }

    fn kept_values(&self, length: f64) -> f64 {
        let inner = self.intermediate_size.get() * self.routing.num_experts_per_tok.map_or(1, Count::get);
        let (layers, heads) = (self.num_hidden_layers.get(), self.num_attention_heads.get());
        kept_values(length, [layers, heads, self.hidden_size.get(), inner, self.vocab_size.get()])
    }

    fn has_discrete_choices(&self) -> bool {
        self.hidden_act.makes_discrete_choices() || self.has_routers()
    }

    fn has_routers(&self) -> bool {
        self.routing.num_local_experts.is_some()
    }

    fn build(&self, store: &mut Store) -> Result<Box<dyn Model>> {
        let (shape, init) =
            ([self.vocab_size.get(), self.hidden_size.get()], Init::Normal { std: self.initializer_range });
        let padding = self.pad_token_id.and_then(|id| u32::try_from(id).ok());
        let embedding =
            Embedding::new(store, "model.embed_tokens".into(), shape, init)?.with_padding(padding);
        Ok(Box::new(Llama {
            layers: (0..self.num_hidden_layers.get())
                .map(|index| self.layer(store, index))
                .collect::<Result<_>>()?,
            norm: RmsNorm::new(store, "model.norm".into(), shape[1], self.rms_norm_eps)?,
            lm_head: Linear::language_head(
                store,
                &embedding,
                shape,
                (!self.tie_word_embeddings).then_some(init),
            )?,
            embedding,
            head_size: self.head_size()?,
            theta: self.rope_parameters.as_ref().and_then(|rope| rope.rope_theta).unwrap_or(self.rope_theta),
            balance_weight: self.routing.router_aux_loss_coef.unwrap_or(0.0),
        }))
    }
}

enum Mlp {
    Dense { gate: Linear, up: Linear, down: Linear },
    Routed(Experts),
}

struct Layer {
    name: String,
    query: Linear,
    key: Linear,
    value: Linear,
    attention: Attention,
    attention_output: Linear,
    mlp: Mlp,
    activation: Activation,
    input_norm: RmsNorm,
    mlp_norm: RmsNorm,
}

impl Layer {
    fn forward(
        &self,
        pass: &Pass,
        input: &Tensor,
        rotary: &Rotary,
        mask: &Tensor,
        balance: &mut Balance,
    ) -> Result<Tensor> {
        let normal = self.input_norm.forward(pass, input)?;
        let heads = |projection: &Linear| self.attention.split_heads(&projection.forward(pass, &normal)?);
        let (query, key, value) = (heads(&self.query)?, heads(&self.key)?, heads(&self.value)?);
        let attended = self.attention.forward(
            pass,
            [&rotary.apply(&query)?, &rotary.apply(&key)?, &value],
            Some(mask),
        )?;
        let hidden = input.f_add(&self.attention_output.forward(pass, &attended)?)?;

        let normal = self.mlp_norm.forward(pass, &hidden)?;
        let update = match &self.mlp {
            Mlp::Dense { gate, up, down } => {
                let gated = self.activation.apply(&gate.forward(pass, &normal)?)?;
                down.forward(pass, &gated.f_mul(&up.forward(pass, &normal)?)?)?
            }
            Mlp::Routed(experts) => experts.forward(pass, &normal, self.activation, balance)?,
        };
        pass.output(&self.name, hidden.f_add(&update)?)
    }
}

struct Llama {
    embedding: Embedding,
    layers: Vec<Layer>,
    norm: RmsNorm,
    lm_head: Linear,
    head_size: i64,
    theta: f64,
    balance_weight: f64,
}

impl Model for Llama {
    fn forward(&self, pass: &Pass, ids: &Tensor) -> Result<Output> {
        let mut hidden = self.embedding.forward(pass, ids)?;
        let (rotary, mask) = (Rotary::new(pass, ids, self.head_size, self.theta)?, causal_mask(&hidden)?);
        let mut balance = Balance::default();
        for layer in &self.layers {
            hidden = layer.forward(pass, &hidden, &rotary, &mask, &mut balance)?;
        }
        let logits = self.lm_head.forward(pass, &self.norm.forward(pass, &hidden)?)?;
        Ok(Output { logits, auxiliary_loss: balance.loss(self.balance_weight)? })
    }

    fn head(&self) -> &Linear {
        &self.lm_head
    }
}
