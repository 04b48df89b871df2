//! Creates a model's parameters, from the seed or from a folder's weights, and keeps them in order.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use tch::{Device, Kind, Tensor};

use crate::checkpoint::Checkpoint;
use crate::train::random::Stream;
use crate::train::{Config, libtorch};

pub struct Named {
    pub name: String,
    pub tensor: Tensor,
}

#[derive(Clone, Copy)]
pub enum Init {
    Constant(f64),
    Normal { std: f64 },
}

pub struct Store {
    pub parameters: Vec<Named>,
    weights: Option<Checkpoint>,
    stream: Stream,
    device: Device,
}

impl Store {
    pub fn new(config: &Config) -> Result<Self> {
        let weights =
            config.pretrained.then(|| Checkpoint::open_folder(Path::new(&config.model))).transpose()?;
        Ok(Self {
            parameters: Vec::new(),
            weights,
            stream: Stream::new(config.seed, "init"),
            device: config.device.0,
        })
    }

    pub fn parameter(&mut self, name: String, shape: &[i64], init: Init) -> Result<Tensor> {
        let values = match &self.weights {
            Some(weights) => load(weights, &name, shape)?,
            None => self.initial(&name, shape, init)?,
        };
        let tensor = values.f_to_kind(Kind::Float)?.f_to_device(self.device)?.f_set_requires_grad(true)?;
        self.parameters.push(Named { name, tensor: tensor.shallow_clone() });
        Ok(tensor)
    }

    fn initial(&self, name: &str, shape: &[i64], init: Init) -> Result<Tensor> {
        Ok(match init {
            Init::Constant(value) => Tensor::f_full(shape, value, (Kind::Float, Device::Cpu))?,
            Init::Normal { std } => {
                let (stream, count) = (self.stream.named(name), shape.iter().product::<i64>() as u64);
                let values: Vec<f32> =
                    (0..count).map(|index| std as f32 * stream.at(index).normal()).collect();
                Tensor::f_from_slice(&values)?.f_view(shape)?.f_detach()?
            }
        })
    }
}

fn load(weights: &Checkpoint, name: &str, shape: &[i64]) -> Result<Tensor> {
    // A folder saved from the bare model lacks the leading `transformer.`.
    let mut names = [name].into_iter().chain(name.split_once('.').map(|(_, rest)| rest));
    let stored = names.find(|name| weights.contains(name));
    let stored = stored.with_context(|| {
        format!("the folder's weights lack {name}; check that they belong to its config.json")
    })?;
    let tensor = weights.with_tensor(stored, libtorch::from_view)?;
    ensure!(
        tensor.size() == shape,
        "{name} has the shape {:?} in the folder, but the config needs {shape:?}",
        tensor.size()
    );
    Ok(tensor)
}
