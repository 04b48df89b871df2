//! BERT, as Hugging Face's `BertForMaskedLM` with eager attention.

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tch::Tensor;

use super::attention::{Attention, head_size, kept_values, positions};
use super::layers::{Activation, Embedding, LayerNorm, Linear, Rate};
use super::store::{Init, Store};
use super::{Architecture, Count, Family, Model, Output, Size, Task};
use crate::train::probe::Pass;

pub(super) const FAMILY: Family = Family {
    model_type: "bert",
    parse: super::parse::<Options>,
    defaults: r#"{
        "vocab_size": 30522, "hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12,
        "intermediate_size": 3072, "hidden_act": "gelu", "hidden_dropout_prob": 0.1,
        "attention_probs_dropout_prob": 0.1, "max_position_embeddings": 512, "type_vocab_size": 2,
        "initializer_range": 0.02, "layer_norm_eps": 1e-12, "pad_token_id": 0
    }"#,
    flags: &[
        ("dropout", &["hidden_dropout_prob", "attention_probs_dropout_prob"]),
        ("num_layers", &["num_hidden_layers"]),
    ],
    fixed: &[
        ("position_embedding_type", r#""absolute""#),
        ("is_decoder", "false"),
        ("add_cross_attention", "false"),
        ("tie_word_embeddings", "true"),
        ("pruned_heads", "{}"),
    ],
};

#[derive(Serialize, Deserialize)]
struct Options {
    vocab_size: Size,
    hidden_size: Size,
    num_hidden_layers: Count,
    num_attention_heads: Count,
    intermediate_size: Size,
    hidden_act: Activation,
    hidden_dropout_prob: Rate,
    attention_probs_dropout_prob: Rate,
    max_position_embeddings: Size,
    type_vocab_size: Size,
    initializer_range: f64,
    layer_norm_eps: f64,
    pad_token_id: Option<u32>,
}

impl Options {
    fn linear(&self, store: &mut Store, name: String, sizes: [i64; 2]) -> Result<Linear> {
        Linear::new(
            store,
            name,
            sizes,
            Init::Normal { std: self.initializer_range },
            Some(Init::Constant(0.0)),
        )
    }

    fn norm(&self, store: &mut Store, parent: &str) -> Result<LayerNorm> {
        LayerNorm::new(store, format!("{parent}.LayerNorm"), self.hidden_size.get(), self.layer_norm_eps)
    }

    fn residual(&self, store: &mut Store, name: String, inputs: i64) -> Result<Residual> {
        let dense = self.linear(store, format!("{name}.dense"), [inputs, self.hidden_size.get()])?;
        Ok(Residual { dense, norm: self.norm(store, &name)?, dropout: self.hidden_dropout_prob, name })
    }

    fn layer(&self, store: &mut Store, index: i64) -> Result<Layer> {
        let (width, inner) = (self.hidden_size.get(), self.intermediate_size.get());
        let path = |part: &str| format!("bert.encoder.layer.{index}.{part}");
        let head_size = head_size(width, self.num_attention_heads.get())?;
        Ok(Layer {
            query: self.linear(store, path("attention.self.query"), [width, width])?,
            key: self.linear(store, path("attention.self.key"), [width, width])?,
            value: self.linear(store, path("attention.self.value"), [width, width])?,
            attention: Attention::new(
                path("attention.self.dropout"),
                head_size,
                self.attention_probs_dropout_prob,
            ),
            attention_output: self.residual(store, path("attention.output"), width)?,
            intermediate: self.linear(store, path("intermediate.dense"), [width, inner])?,
            activation: (path("intermediate"), self.hidden_act),
            output: self.residual(store, path("output"), inner)?,
        })
    }
}

impl Architecture for Options {
    fn task(&self) -> Task {
        Task::MaskedTokens {
            vocab_size: self.vocab_size.get(),
            max_length: self.max_position_embeddings.get(),
        }
    }

    fn kept_values(&self, length: f64) -> f64 {
        let (layers, heads) = (self.num_hidden_layers.get(), self.num_attention_heads.get());
        kept_values(
            length,
            [layers, heads, self.hidden_size.get(), self.intermediate_size.get(), self.vocab_size.get()],
        )
    }

    fn has_discrete_choices(&self) -> bool {
        self.hidden_act.makes_discrete_choices()
    }

    fn build(&self, store: &mut Store) -> Result<Box<dyn Model>> {
        let (width, init) = (self.hidden_size.get(), Init::Normal { std: self.initializer_range });
        let mut table = |name: &str, rows: Size| {
            Embedding::new(store, format!("bert.embeddings.{name}"), [rows.get(), width], init)
        };
        let words = table("word_embeddings", self.vocab_size)?.with_padding(self.pad_token_id);
        let (positions, types) = (
            table("position_embeddings", self.max_position_embeddings)?,
            table("token_type_embeddings", self.type_vocab_size)?,
        );
        let norm = self.norm(store, "bert.embeddings")?;
        let layers =
            (0..self.num_hidden_layers.get()).map(|index| self.layer(store, index)).collect::<Result<_>>()?;
        let bias =
            store.parameter("cls.predictions.bias".into(), &[self.vocab_size.get()], Init::Constant(0.0))?;
        Ok(Box::new(Bert {
            transform: self.linear(store, "cls.predictions.transform.dense".into(), [width, width])?,
            activation: self.hidden_act,
            transform_norm: self.norm(store, "cls.predictions.transform")?,
            decoder: Linear::tied("cls.predictions.decoder".into(), &words, Some(bias)),
            dropout: self.hidden_dropout_prob,
            words,
            positions,
            types,
            norm,
            layers,
        }))
    }
}

/// A projection, added to the block's input and normalised.
struct Residual {
    name: String,
    dense: Linear,
    norm: LayerNorm,
    dropout: Rate,
}

impl Residual {
    fn forward(&self, pass: &Pass, hidden: &Tensor, input: &Tensor) -> Result<Tensor> {
        let projected = pass.dropout(&self.name, self.dense.forward(pass, hidden)?, self.dropout.0)?;
        self.norm.forward(pass, &projected.f_add(input)?)
    }
}

struct Layer {
    query: Linear,
    key: Linear,
    value: Linear,
    attention: Attention,
    attention_output: Residual,
    intermediate: Linear,
    activation: (String, Activation),
    output: Residual,
}

impl Layer {
    fn forward(&self, pass: &Pass, input: &Tensor) -> Result<Tensor> {
        let heads = |projection: &Linear| self.attention.split_heads(&projection.forward(pass, input)?);
        let attended = self.attention.forward(
            pass,
            [&heads(&self.query)?, &heads(&self.key)?, &heads(&self.value)?],
            None,
        )?;
        let hidden = self.attention_output.forward(pass, &attended, input)?;
        let (name, activation) = &self.activation;
        let inner = pass.output(name, activation.apply(&self.intermediate.forward(pass, &hidden)?)?)?;
        self.output.forward(pass, &inner, &hidden)
    }
}

struct Bert {
    words: Embedding,
    positions: Embedding,
    types: Embedding,
    norm: LayerNorm,
    dropout: Rate,
    layers: Vec<Layer>,
    transform: Linear,
    activation: Activation,
    transform_norm: LayerNorm,
    decoder: Linear,
}

impl Model for Bert {
    fn forward(&self, pass: &Pass, ids: &Tensor) -> Result<Output> {
        let typed = self.words.forward(pass, ids)?.f_add(&self.types.forward(pass, &ids.f_zeros_like()?)?)?;
        let embedded =
            self.norm.forward(pass, &typed.f_add(&self.positions.forward(pass, &positions(ids)?)?)?)?;
        let mut hidden = pass.dropout("bert.embeddings", embedded, self.dropout.0)?;
        for layer in &self.layers {
            hidden = layer.forward(pass, &hidden)?;
        }
        let transformed = self.activation.apply(&self.transform.forward(pass, &hidden)?)?;
        self.decoder.forward(pass, &self.transform_norm.forward(pass, &transformed)?).map(Output::from)
    }

    fn head(&self) -> &Linear {
        &self.decoder
    }
}
