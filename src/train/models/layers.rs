//! The building blocks that the families share. Each records its own output.

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use tch::Tensor;

use super::store::{Init, Store};
use crate::train::probe::Pass;

pub struct Linear {
    name: String,
    weight: Tensor,
    bias: Option<Tensor>,
    /// GPT-2's `Conv1D` stores its weight as [inputs, outputs].
    is_transposed: bool,
}

impl Linear {
    pub fn without_bias(
        store: &mut Store,
        name: String,
        [inputs, outputs]: [i64; 2],
        init: Init,
    ) -> Result<Self> {
        let weight = store.parameter(format!("{name}.weight"), &[outputs, inputs], init)?;
        Ok(Self { name, weight, bias: None, is_transposed: false })
    }

    pub fn transposed(
        store: &mut Store,
        name: String,
        [inputs, outputs]: [i64; 2],
        init: Init,
    ) -> Result<Self> {
        let weight = store.parameter(format!("{name}.weight"), &[inputs, outputs], init)?;
        let bias = store.parameter(format!("{name}.bias"), &[outputs], Init::Constant(0.0))?;
        Ok(Self { name, weight, bias: Some(bias), is_transposed: true })
    }

    pub fn tied(name: String, embedding: &Embedding) -> Self {
        Self { name, weight: embedding.weight.shallow_clone(), bias: None, is_transposed: false }
    }

    pub fn forward(&self, pass: &Pass, input: &Tensor) -> Result<Tensor> {
        let output = match &self.bias {
            Some(bias) if self.is_transposed => {
                let flat = bias.f_addmm(&input.f_flatten(0, -2)?, &self.weight)?;
                flat.f_unflatten(0, &input.size()[..input.dim() - 1])?
            }
            bias => input.f_linear(&self.weight, bias.as_ref())?,
        };
        pass.output(&self.name, output)
    }
}

pub struct Embedding {
    name: String,
    weight: Tensor,
}

impl Embedding {
    pub fn new(store: &mut Store, name: String, shape: [i64; 2], init: Init) -> Result<Self> {
        Ok(Self { weight: store.parameter(format!("{name}.weight"), &shape, init)?, name })
    }

    pub fn forward(&self, pass: &Pass, ids: &Tensor) -> Result<Tensor> {
        pass.output(&self.name, Tensor::f_embedding(&self.weight, ids, -1, false, false)?)
    }
}

pub struct LayerNorm {
    name: String,
    weight: Tensor,
    bias: Tensor,
    eps: f64,
}

impl LayerNorm {
    pub fn new(store: &mut Store, name: String, width: i64, eps: f64) -> Result<Self> {
        let weight = store.parameter(format!("{name}.weight"), &[width], Init::Constant(1.0))?;
        let bias = store.parameter(format!("{name}.bias"), &[width], Init::Constant(0.0))?;
        Ok(Self { name, weight, bias, eps })
    }

    pub fn forward(&self, pass: &Pass, input: &Tensor) -> Result<Tensor> {
        let output =
            input.f_layer_norm(self.weight.size(), Some(&self.weight), Some(&self.bias), self.eps, true)?;
        pass.output(&self.name, output)
    }
}

/// By the names that Hugging Face configs use.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Activation {
    Gelu,
    GeluNew,
    GeluPytorchTanh,
    Relu,
    Silu,
}

impl Activation {
    pub fn apply(self, input: &Tensor) -> Result<Tensor> {
        Ok(match self {
            Self::Gelu => input.f_gelu("none")?,
            Self::GeluPytorchTanh => input.f_gelu("tanh")?,
            Self::Relu => input.f_relu()?,
            Self::Silu => input.f_silu()?,
            // Operator by operator as the original, since the order of creation orders backward's sums.
            Self::GeluNew => {
                let half = input.f_mul_scalar(0.5)?;
                let inner = input.f_add(&input.f_pow_tensor_scalar(3.0)?.f_mul_scalar(0.044715)?)?;
                half.f_mul(
                    &inner.f_mul_scalar((2.0 / std::f64::consts::PI).sqrt())?.f_tanh()?.f_add_scalar(1.0)?,
                )?
            }
        })
    }
}

/// A dropout probability.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(try_from = "f64")]
pub struct Rate(pub f64);

impl TryFrom<f64> for Rate {
    type Error = anyhow::Error;

    fn try_from(rate: f64) -> Result<Self> {
        ensure!((0.0..1.0).contains(&rate), "a dropout rate must be at least 0 and below 1, not {rate}");
        Ok(Self(rate))
    }
}

/// Softmax attention, written out so that its dropout is keyed by sample like any other.
pub struct Attention {
    pub name: String,
    pub head_size: i64,
    pub scale: f64,
    pub dropout: Rate,
}

impl Attention {
    /// [batch, length, width] to [batch, heads, length, head size].
    pub fn split_heads(&self, states: &Tensor) -> Result<Tensor> {
        Ok(states.f_unflatten(2, [-1, self.head_size])?.f_transpose(1, 2)?)
    }

    /// Takes split heads and returns them joined.
    pub fn forward(
        &self,
        pass: &Pass,
        [query, key, value]: [&Tensor; 3],
        mask: Option<&Tensor>,
    ) -> Result<Tensor> {
        let mut scores = query.f_matmul(&key.f_transpose(-1, -2)?)?.f_mul_scalar_(self.scale)?;
        if let Some(mask) = mask {
            scores = scores.f_add_(mask)?;
        }
        let weights = pass.dropout(&self.name, scores.f_softmax(-1, None)?, self.dropout.0)?;
        Ok(weights.f_matmul(value)?.f_transpose(1, 2)?.f_flatten(2, 3)?.f_contiguous()?)
    }
}

/// What to add to the scores of `states` so that no position sees a later one.
pub fn causal_mask(states: &Tensor) -> Result<Tensor> {
    let length = states.size()[1];
    Ok(Tensor::f_full([length, length], f64::NEG_INFINITY, (states.f_kind()?, states.device()))?.f_triu(1)?)
}

/// [1, length] of the positions of `ids`.
pub fn positions(ids: &Tensor) -> Result<Tensor> {
    Ok(Tensor::f_arange(ids.size()[1], (tch::Kind::Int64, ids.device()))?.f_unsqueeze(0)?)
}
