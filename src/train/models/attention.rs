//! Attention, its masks and its positions, for all transformer families.

use anyhow::{Result, ensure};
use tch::{Kind, Tensor};

use super::layers::Rate;
use crate::train::probe::Pass;

/// Softmax attention, written out so that its dropout is keyed by sample like any other.
pub struct Attention {
    name: String,
    head_size: i64,
    pub scale: f64,
    dropout: Rate,
}

pub fn head_size(width: i64, heads: i64) -> Result<i64> {
    ensure!(width % heads == 0, "a width of {width} cannot be shared among {heads} attention heads");
    Ok(width / heads)
}

impl Attention {
    pub fn new(name: String, head_size: i64, dropout: Rate) -> Self {
        Self { name, head_size, scale: libm::pow(head_size as f64, -0.5), dropout }
    }

    /// [batch, length, width] to [batch, heads, length, head size].
    pub fn split_heads(&self, states: &Tensor) -> Result<Tensor> {
        Ok(states.f_unflatten(2, [-1, self.head_size])?.f_transpose(1, 2)?)
    }

    /// Takes split heads, of which keys and values may have fewer, and returns them joined.
    pub fn forward(
        &self,
        pass: &Pass,
        [query, key, value]: [&Tensor; 3],
        mask: Option<&Tensor>,
    ) -> Result<Tensor> {
        let share = |states: &Tensor| match query.size()[1] / states.size()[1] {
            1 => Ok(states.shallow_clone()),
            repeats => states.f_unsqueeze(2)?.f_expand([-1, -1, repeats, -1, -1], false)?.f_flatten(1, 2),
        };
        let (key, value) = (share(key)?, share(value)?);
        let mut scores = query.f_matmul(&key.f_transpose(-1, -2)?)?.f_mul_scalar_(self.scale)?;
        if let Some(mask) = mask {
            scores = scores.f_add_(mask)?;
        }
        let weights = pass.dropout(&self.name, scores.f_softmax(-1, None)?, self.dropout.0)?;
        Ok(weights.f_matmul(&value)?.f_transpose(1, 2)?.f_flatten(2, 3)?.f_contiguous()?)
    }
}

/// What to add to the scores of `states` so that no position sees a later one.
pub fn causal_mask(states: &Tensor) -> Result<Tensor> {
    let length = states.size()[1];
    Ok(Tensor::f_full([length, length], f64::NEG_INFINITY, (states.f_kind()?, states.device()))?.f_triu(1)?)
}

/// [1, length] of the positions of `ids`.
pub fn positions(ids: &Tensor) -> Result<Tensor> {
    Ok(Tensor::f_arange(ids.size()[1], (Kind::Int64, ids.device()))?.f_unsqueeze(0)?)
}

/// Rotary position embeddings for one batch.
pub struct Rotary {
    cos: Tensor,
    sin: Tensor,
}

impl Rotary {
    pub fn new(pass: &Pass, ids: &Tensor, head_size: i64, theta: f64) -> Result<Self> {
        let exponents = Tensor::f_arange_start_step(0, head_size, 2, (Kind::Float, ids.device()))?
            .f_div_scalar(head_size)?;
        let frequencies = Tensor::f_pow_scalar(theta, &exponents)?.f_reciprocal()?;
        let angles = positions(ids)?.f_to_kind(Kind::Float)?.f_unsqueeze(-1)?.f_mul(&frequencies)?;
        let angles = Tensor::f_cat(&[&angles, &angles], -1)?;
        Ok(Self { cos: pass.cast(&angles.f_cos()?)?, sin: pass.cast(&angles.f_sin()?)? })
    }

    pub fn apply(&self, states: &Tensor) -> Result<Tensor> {
        let straight = states.f_mul(&self.cos)?;
        let half = states.size()[3] / 2;
        let (first, second) = (states.f_narrow(3, 0, half)?, states.f_narrow(3, half, half)?);
        Ok(straight.f_add(&Tensor::f_cat(&[second.f_neg()?, first], -1)?.f_mul(&self.sin)?)?)
    }
}

/// Roughly how many values one sample keeps for backward in a transformer of these sizes.
pub fn kept_values(length: f64, [layers, heads, width, inner, vocab]: [i64; 5]) -> f64 {
    let per_token = 16.0 * width as f64 + 5.0 * inner as f64 + 3.0 * heads as f64 * length;
    length * (layers as f64 * per_token + 4.0 * vocab as f64)
}
