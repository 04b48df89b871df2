//! Creates a model's parameters and buffers, from the seed or from a file, and keeps them in order.

use anyhow::{Context, Result, ensure};
use tch::{Device, Kind, Tensor};

use crate::checkpoint::Checkpoint;
use crate::train::libtorch;
use crate::train::random::Stream;

pub struct Named {
    pub name: String,
    pub tensor: Tensor,
}

#[derive(Clone, Copy)]
pub enum Init {
    Constant(f64),
    Normal { std: f64 },
    Uniform { bound: f64 },
}

impl Init {
    /// PyTorch's default for a layer with this many inputs per output.
    pub fn for_fan_in(fan_in: i64) -> Self {
        Self::Uniform { bound: (fan_in as f64).sqrt().recip() }
    }
}

#[derive(Default)]
pub struct Store<'a> {
    pub parameters: Vec<Named>,
    pub buffers: Vec<Named>,
    /// As a float, since an absurd configuration must not overflow it.
    pub parameter_count: f64,
    /// Without one, the store only counts, and its tensors are undefined.
    source: Option<Source<'a>>,
}

struct Source<'a> {
    weights: Option<&'a Checkpoint>,
    stream: Stream,
    device: Device,
}

impl<'a> Store<'a> {
    pub fn new(weights: Option<&'a Checkpoint>, seed: u64, device: Device) -> Self {
        Self {
            source: Some(Source { weights, stream: Stream::new(seed, "init"), device }),
            ..Self::default()
        }
    }

    pub fn parameter(&mut self, name: String, shape: &[i64], init: Init) -> Result<Tensor> {
        self.parameter_count += shape.iter().map(|&size| size as f64).product::<f64>();
        let Some(source) = &self.source else { return Ok(Tensor::new()) };
        let tensor = source.make(&name, shape, init, Kind::Float)?.f_set_requires_grad(true)?;
        self.parameters.push(Named { name, tensor: tensor.shallow_clone() });
        Ok(tensor)
    }

    /// A normalisation's `weight` and `bias`.
    pub fn scale_and_shift(&mut self, layer: &str, width: i64) -> Result<[Tensor; 2]> {
        let mut constant =
            |part: &str, value| self.parameter(format!("{layer}.{part}"), &[width], Init::Constant(value));
        Ok([constant("weight", 1.0)?, constant("bias", 0.0)?])
    }

    pub fn buffer(&mut self, name: String, shape: &[i64], value: f64, kind: Kind) -> Result<Tensor> {
        let Some(source) = &self.source else { return Ok(Tensor::new()) };
        let tensor = source.make(&name, shape, Init::Constant(value), kind)?;
        self.buffers.push(Named { name, tensor: tensor.shallow_clone() });
        Ok(tensor)
    }
}

impl Source<'_> {
    fn make(&self, name: &str, shape: &[i64], init: Init, kind: Kind) -> Result<Tensor> {
        let loaded = self.weights.map(|weights| load(weights, name)).transpose()?.flatten();
        // A folder saved from a bare BERT has no prediction head, which then starts afresh.
        ensure!(
            loaded.is_some() || self.weights.is_none() || name.starts_with("cls."),
            "the weights lack {name}; check that they belong to this model's config"
        );
        let tensor = loaded.map_or_else(|| self.initial(name, shape, init), Ok)?;
        ensure!(
            tensor.size() == shape,
            "{name} is stored with the shape {:?}, but the config needs {shape:?}",
            tensor.size()
        );
        Ok(tensor.f_to_kind(kind)?.f_to_device(self.device)?)
    }

    fn initial(&self, name: &str, shape: &[i64], init: Init) -> Result<Tensor> {
        let (stream, count) = (self.stream.named(name), shape.iter().product::<i64>() as u64);
        let values: Vec<f32> = match init {
            Init::Constant(value) => vec![value as f32; count as usize],
            Init::Normal { std } => (0..count).map(|index| std as f32 * stream.at(index).normal()).collect(),
            Init::Uniform { bound } => {
                (0..count).map(|index| (bound * (2.0 * stream.at(index).uniform() - 1.0)) as f32).collect()
            }
        };
        Ok(Tensor::f_from_slice(&values)?.f_view(shape)?.f_detach()?)
    }
}

/// Finds a tensor under any of the names that Hugging Face has saved it by.
fn load(weights: &Checkpoint, name: &str) -> Result<Option<Tensor>> {
    let read = |name: &str| {
        let older =
            name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta");
        let older = older.replace("mlp.gate.", "block_sparse_moe.gate.");
        // A folder saved from the bare model lacks the leading `transformer.` or `model.`.
        let mut names = [name, &older]
            .into_iter()
            .flat_map(|name| [name, name.split_once('.').map_or(name, |(_, rest)| rest)]);
        names
            .find(|name| weights.contains(name))
            .map(|name| weights.with_tensor(name, libtorch::from_view))
            .transpose()
    };
    let whole = read(name)?;
    let Some((layer, fused)) = name.split_once(".mlp.experts.").filter(|_| whole.is_none()) else {
        return Ok(whole);
    };

    // Files hold each expert's matrices apart.
    let parts: &[&str] = if fused == "gate_up_proj" { &["w1", "w3"] } else { &["w2"] };
    let mut experts = Vec::new();
    loop {
        let matrix =
            |part| read(&format!("{layer}.block_sparse_moe.experts.{}.{part}.weight", experts.len()));
        let Some(matrices) = parts.iter().map(matrix).collect::<Result<Option<Vec<_>>>>()? else { break };
        experts.push(Tensor::f_cat(&matrices, 0)?);
    }
    (!experts.is_empty())
        .then(|| Tensor::f_stack(&experts, 0).with_context(|| format!("cannot join {name}")))
        .transpose()
}
