//! GPT-2, as Hugging Face's `GPT2LMHeadModel` with eager attention.

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tch::Tensor;

use super::attention::{Attention, causal_mask, head_size, kept_values, positions};
use super::layers::{Activation, Embedding, LayerNorm, Linear, Rate};
use super::store::{Init, Store};
use super::{Architecture, Count, Family, Model, Output, Size, Task};
use crate::train::probe::Pass;

pub(super) const FAMILY: Family = Family {
    model_type: "gpt2",
    parse: super::parse::<Options>,
    defaults: r#"{
        "vocab_size": 50257, "n_positions": 1024, "n_embd": 768, "n_layer": 12, "n_head": 12,
        "activation_function": "gelu_new", "embd_pdrop": 0.1, "attn_pdrop": 0.1, "resid_pdrop": 0.1,
        "layer_norm_epsilon": 1e-5, "initializer_range": 0.02, "scale_attn_weights": true,
        "scale_attn_by_inverse_layer_idx": false, "tie_word_embeddings": true
    }"#,
    flags: &[
        ("dropout", &["embd_pdrop", "attn_pdrop", "resid_pdrop"]),
        ("hidden_size", &["n_embd"]),
        ("num_hidden_layers", &["n_layer"]),
        ("num_layers", &["n_layer"]),
        ("num_attention_heads", &["n_head"]),
        ("intermediate_size", &["n_inner"]),
        ("max_position_embeddings", &["n_positions"]),
    ],
    fixed: &[("add_cross_attention", "false"), ("reorder_and_upcast_attn", "false"), ("pruned_heads", "{}")],
};

#[derive(Serialize, Deserialize)]
struct Options {
    vocab_size: Size,
    n_positions: Size,
    n_embd: Size,
    n_layer: Count,
    n_head: Count,
    n_inner: Option<Size>,
    activation_function: Activation,
    embd_pdrop: Rate,
    attn_pdrop: Rate,
    resid_pdrop: Rate,
    layer_norm_epsilon: f64,
    initializer_range: f64,
    scale_attn_weights: bool,
    scale_attn_by_inverse_layer_idx: bool,
    tie_word_embeddings: bool,
}

impl Options {
    fn inner(&self) -> i64 {
        self.n_inner.map_or(4 * self.n_embd.get(), Size::get)
    }
}

impl Architecture for Options {
    fn task(&self) -> Task {
        Task::NextToken { vocab_size: self.vocab_size.get(), max_length: self.n_positions.get() }
    }

    fn kept_values(&self, length: f64) -> f64 {
        kept_values(
            length,
            [self.n_layer.get(), self.n_head.get(), self.n_embd.get(), self.inner(), self.vocab_size.get()],
        )
    }

    fn has_discrete_choices(&self) -> bool {
        self.activation_function.makes_discrete_choices()
    }

    fn build(&self, store: &mut Store) -> Result<Box<dyn Model>> {
        let [vocab, length, width] = [self.vocab_size, self.n_positions, self.n_embd].map(Size::get);
        let init = Init::Normal { std: self.initializer_range };
        let wte = Embedding::new(store, "transformer.wte".into(), [vocab, width], init)?;
        Ok(Box::new(Gpt2 {
            wpe: Embedding::new(store, "transformer.wpe".into(), [length, width], init)?,
            dropout: self.embd_pdrop,
            blocks: (0..self.n_layer.get())
                .map(|layer| Block::new(self, store, layer))
                .collect::<Result<_>>()?,
            ln_f: LayerNorm::new(store, "transformer.ln_f".into(), width, self.layer_norm_epsilon)?,
            lm_head: Linear::language_head(
                store,
                &wte,
                [vocab, width],
                (!self.tie_word_embeddings).then_some(init),
            )?,
            wte,
        }))
    }
}

struct Block {
    name: String,
    ln_1: LayerNorm,
    c_attn: Linear,
    attention: Attention,
    attn_proj: Linear,
    ln_2: LayerNorm,
    c_fc: Linear,
    activation: Activation,
    mlp_proj: Linear,
    dropout: Rate,
}

impl Block {
    fn new(options: &Options, store: &mut Store, layer: i64) -> Result<Self> {
        let (width, inner) = (options.n_embd.get(), options.inner());
        let init = Init::Normal { std: options.initializer_range };
        let residual_init =
            Init::Normal { std: options.initializer_range / (2.0 * options.n_layer.get() as f64).sqrt() };
        let name = format!("transformer.h.{layer}");
        let path = |part: &str| format!("{name}.{part}");
        let mut attention = Attention::new(
            path("attn.attn_dropout"),
            head_size(width, options.n_head.get())?,
            options.attn_pdrop,
        );
        if !options.scale_attn_weights {
            attention.scale = 1.0;
        }
        if options.scale_attn_by_inverse_layer_idx {
            attention.scale /= (layer + 1) as f64;
        }
        Ok(Self {
            ln_1: LayerNorm::new(store, path("ln_1"), width, options.layer_norm_epsilon)?,
            c_attn: Linear::transposed(store, path("attn.c_attn"), [width, 3 * width], init)?,
            attention,
            attn_proj: Linear::transposed(store, path("attn.c_proj"), [width, width], residual_init)?,
            ln_2: LayerNorm::new(store, path("ln_2"), width, options.layer_norm_epsilon)?,
            c_fc: Linear::transposed(store, path("mlp.c_fc"), [width, inner], init)?,
            activation: options.activation_function,
            mlp_proj: Linear::transposed(store, path("mlp.c_proj"), [inner, width], residual_init)?,
            dropout: options.resid_pdrop,
            name,
        })
    }

    fn forward(&self, pass: &Pass, input: &Tensor, mask: &Tensor) -> Result<Tensor> {
        let path = |part: &str| format!("{}.{part}", self.name);
        let joined = self.c_attn.forward(pass, &self.ln_1.forward(pass, input)?)?.f_chunk(3, 2)?;
        let [query, key, value] = [0, 1, 2].map(|part| self.attention.split_heads(&joined[part]));
        let attended = self.attention.forward(pass, [&query?, &key?, &value?], Some(mask))?;
        let attended = pass.dropout(
            &path("attn.resid_dropout"),
            self.attn_proj.forward(pass, &attended)?,
            self.dropout.0,
        )?;
        let hidden = attended.f_add(input)?;

        let inner = self.c_fc.forward(pass, &self.ln_2.forward(pass, &hidden)?)?;
        let inner = pass.output(&path("mlp.act"), self.activation.apply(&inner)?)?;
        let update =
            pass.dropout(&path("mlp.dropout"), self.mlp_proj.forward(pass, &inner)?, self.dropout.0)?;
        pass.output(&self.name, hidden.f_add(&update)?)
    }
}

struct Gpt2 {
    wte: Embedding,
    wpe: Embedding,
    dropout: Rate,
    blocks: Vec<Block>,
    ln_f: LayerNorm,
    lm_head: Linear,
}

impl Model for Gpt2 {
    fn forward(&self, pass: &Pass, ids: &Tensor) -> Result<Output> {
        let embedded = self.wte.forward(pass, ids)?.f_add(&self.wpe.forward(pass, &positions(ids)?)?)?;
        let mask = causal_mask(&embedded)?;
        let mut hidden =
            pass.output("transformer.drop", pass.dropout("transformer.drop", embedded, self.dropout.0)?)?;
        for block in &self.blocks {
            hidden = block.forward(pass, &hidden, &mask)?;
        }
        self.lm_head.forward(pass, &self.ln_f.forward(pass, &hidden)?).map(Output::from)
    }

    fn head(&self) -> &Linear {
        &self.lm_head
    }
}
