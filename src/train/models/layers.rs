//! The building blocks that the families share. Each records its own output.

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use tch::{Kind, Tensor};

use super::store::{Init, Store};
use crate::train::probe::Pass;

pub struct Linear {
    pub name: String,
    weight: Tensor,
    bias: Option<Tensor>,
    /// GPT-2's `Conv1D` stores its weight as [inputs, outputs].
    is_transposed: bool,
}

impl Linear {
    pub fn new(
        store: &mut Store,
        name: String,
        [inputs, outputs]: [i64; 2],
        init: Init,
        bias: Option<Init>,
    ) -> Result<Self> {
        let weight = store.parameter(format!("{name}.weight"), &[outputs, inputs], init)?;
        let bias = bias.map(|init| store.parameter(format!("{name}.bias"), &[outputs], init)).transpose()?;
        Ok(Self { name, weight, bias, is_transposed: false })
    }

    /// As PyTorch's default.
    pub fn plain(store: &mut Store, name: String, sizes: [i64; 2]) -> Result<Self> {
        let init = Init::for_fan_in(sizes[0]);
        Self::new(store, name, sizes, init, Some(init))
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

    pub fn tied(name: String, embedding: &Embedding, bias: Option<Tensor>) -> Self {
        Self { name, weight: embedding.weight.shallow_clone(), bias, is_transposed: false }
    }

    /// `lm_head`, tied to the embedding unless it has an initialisation of its own.
    pub fn language_head(
        store: &mut Store,
        embedding: &Embedding,
        [vocab, width]: [i64; 2],
        own: Option<Init>,
    ) -> Result<Self> {
        match own {
            Some(init) => Self::new(store, "lm_head".into(), [width, vocab], init, None),
            None => Ok(Self::tied("lm_head".into(), embedding, None)),
        }
    }

    pub fn forward(&self, pass: &Pass, input: &Tensor) -> Result<Tensor> {
        let weight = pass.cast(&self.weight)?;
        let output = match self.bias.as_ref().map(|bias| pass.cast(bias)).transpose()? {
            Some(bias) if self.is_transposed => {
                let flat = bias.f_addmm(&input.f_flatten(0, -2)?, &weight)?;
                flat.f_unflatten(0, &input.size()[..input.dim() - 1])?
            }
            bias => input.f_linear(&weight, bias)?,
        };
        pass.output(&self.name, output)
    }
}

pub struct Embedding {
    name: String,
    weight: Tensor,
    /// The row that gets no gradient, or −1.
    padding: i64,
}

impl Embedding {
    pub fn new(store: &mut Store, name: String, shape: [i64; 2], init: Init) -> Result<Self> {
        Ok(Self { weight: store.parameter(format!("{name}.weight"), &shape, init)?, name, padding: -1 })
    }

    pub fn with_padding(self, row: Option<u32>) -> Self {
        Self { padding: row.map_or(-1, i64::from), ..self }
    }

    pub fn forward(&self, pass: &Pass, ids: &Tensor) -> Result<Tensor> {
        pass.output(
            &self.name,
            pass.cast(&Tensor::f_embedding(&self.weight, ids, self.padding, false, false)?)?,
        )
    }
}

/// Computed in float32 at every precision, as under autocast.
pub struct LayerNorm {
    name: String,
    affine: [Tensor; 2],
    eps: f64,
}

impl LayerNorm {
    pub fn new(store: &mut Store, name: String, width: i64, eps: f64) -> Result<Self> {
        Ok(Self { affine: store.scale_and_shift(&name, width)?, name, eps })
    }

    pub fn forward(&self, pass: &Pass, input: &Tensor) -> Result<Tensor> {
        let [weight, bias] = &self.affine;
        let output = input.f_to_kind(Kind::Float)?.f_layer_norm(
            weight.size(),
            Some(weight),
            Some(bias),
            self.eps,
            true,
        )?;
        pass.output(&self.name, pass.cast(&output)?)
    }
}

pub struct RmsNorm {
    name: String,
    weight: Tensor,
    eps: f64,
}

impl RmsNorm {
    pub fn new(store: &mut Store, name: String, width: i64, eps: f64) -> Result<Self> {
        Ok(Self {
            weight: store.parameter(format!("{name}.weight"), &[width], Init::Constant(1.0))?,
            name,
            eps,
        })
    }

    pub fn forward(&self, pass: &Pass, input: &Tensor) -> Result<Tensor> {
        let input = input.f_to_kind(Kind::Float)?;
        let variance = input.f_pow_tensor_scalar(2)?.f_mean_dim(-1, true, None)?;
        let normal = input.f_mul(&variance.f_add_scalar(self.eps)?.f_rsqrt()?)?;
        pass.output(&self.name, pass.cast(&self.weight.f_mul(&normal)?)?)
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
    pub fn makes_discrete_choices(self) -> bool {
        matches!(self, Self::Relu)
    }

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
