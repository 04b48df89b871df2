//! The building blocks of the image models.

use anyhow::{Result, ensure};
use tch::{Kind, Tensor};

use super::store::{Init, Store};
use crate::train::probe::Pass;

pub struct Convolution {
    name: String,
    weight: Tensor,
    bias: Option<Tensor>,
    stride: i64,
    padding: i64,
}

impl Convolution {
    /// As ResNet's: padded to keep its size, without bias, and with He's initialisation.
    pub fn before_norm(
        store: &mut Store,
        name: String,
        [inputs, outputs]: [i64; 2],
        kernel: i64,
        stride: i64,
    ) -> Result<Self> {
        let init = Init::Normal { std: (2.0 / (outputs * kernel * kernel) as f64).sqrt() };
        let weight = store.parameter(format!("{name}.weight"), &[outputs, inputs, kernel, kernel], init)?;
        Ok(Self { name, weight, bias: None, stride, padding: kernel / 2 })
    }

    /// As PyTorch's default.
    pub fn plain(
        store: &mut Store,
        name: String,
        [inputs, outputs]: [i64; 2],
        kernel: i64,
        padding: i64,
    ) -> Result<Self> {
        let init = Init::for_fan_in(inputs * kernel * kernel);
        let weight = store.parameter(format!("{name}.weight"), &[outputs, inputs, kernel, kernel], init)?;
        Ok(Self {
            bias: Some(store.parameter(format!("{name}.bias"), &[outputs], init)?),
            name,
            weight,
            stride: 1,
            padding,
        })
    }

    pub fn forward(&self, pass: &Pass, input: &Tensor) -> Result<Tensor> {
        let bias = self.bias.as_ref().map(|bias| pass.cast(bias)).transpose()?;
        let output = input.f_conv2d(
            &pass.cast(&self.weight)?,
            bias,
            [self.stride; 2],
            [self.padding; 2],
            [1, 1],
            1,
        )?;
        pass.output(&self.name, output)
    }
}

/// Its parameters and statistics stay in float32 at every precision.
pub struct BatchNorm {
    name: String,
    affine: [Tensor; 2],
    running: [Tensor; 2],
    batches: Tensor,
}

impl BatchNorm {
    pub fn new(store: &mut Store, name: String, channels: i64) -> Result<Self> {
        let path = |part: &str| format!("{name}.{part}");
        Ok(Self {
            affine: store.scale_and_shift(&name, channels)?,
            running: [
                store.buffer(path("running_mean"), &[channels], 0.0, Kind::Float)?,
                store.buffer(path("running_var"), &[channels], 1.0, Kind::Float)?,
            ],
            batches: store.buffer(path("num_batches_tracked"), &[], 0.0, Kind::Int64)?,
            name,
        })
    }

    pub fn forward(&self, pass: &Pass, input: &Tensor) -> Result<Tensor> {
        if pass.is_training {
            ensure!(
                input.numel() as i64 > input.size()[1],
                "{} gets one value per channel, which has no variance; raise --batch-size, --microbatch-size or --image-size",
                self.name
            );
            _ = self.batches.shallow_clone().f_add_scalar_(1)?;
        }
        let ([weight, bias], [mean, variance]) =
            (self.affine.each_ref().map(Some), self.running.each_ref().map(Some));
        pass.output(
            &self.name,
            input.f_batch_norm(weight, bias, mean, variance, pass.is_training, 0.1, 1e-5, true)?,
        )
    }
}
