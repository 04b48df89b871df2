//! ResNet, as torchvision's.

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tch::Tensor;

use super::convolution::{BatchNorm, Convolution};
use super::layers::Linear;
use super::store::Store;
use super::{Architecture, Count, Family, Model, Output, Size, Task};
use crate::record::precision::Operator;
use crate::train::probe::Pass;

pub(super) const FAMILY: Family = Family {
    // Hugging Face's `resnet` has other names.
    model_type: "torchvision-resnet",
    parse: super::parse::<Options>,
    defaults: r#"{"bottleneck": false, "layers": [2, 2, 2, 2], "width": 64, "image_size": 224, "num_classes": 1000}"#,
    flags: &[],
    fixed: &[("groups", "1")],
};

#[derive(Serialize, Deserialize)]
struct Options {
    bottleneck: bool,
    layers: [Count; 4],
    width: Count,
    image_size: Count,
    num_classes: Size,
}

impl Architecture for Options {
    fn task(&self) -> Task {
        Task::Images { channels: 3, size: self.image_size.get(), classes: self.num_classes.get() }
    }

    fn kept_values(&self, _: f64) -> f64 {
        let first_stage = (self.image_size.get().pow(2) * self.width.get()) as f64 / 16.0;
        let blocks: f64 =
            (0..).zip(self.layers).map(|(stage, blocks)| blocks.get() as f64 / f64::from(1 << stage)).sum();
        first_stage * (16.0 + blocks * if self.bottleneck { 18.0 } else { 6.0 })
    }

    fn operators(&self) -> Vec<Operator> {
        vec![Operator::Conv]
    }

    fn has_discrete_choices(&self) -> bool {
        true
    }

    fn build(&self, store: &mut Store) -> Result<Box<dyn Model>> {
        let mut channels = self.width.get();
        let stem = Unit::new(store, ["conv1".into(), "bn1".into()], [3, channels], 7, 2)?;
        let mut blocks = Vec::new();
        for (stage, count) in (0..).zip(self.layers) {
            let planes = self.width.get() << stage;
            for index in 0..count.get() {
                let stride = if stage > 0 && index == 0 { 2 } else { 1 };
                // Outputs, kernel and stride of each convolution.
                let plan: &[_] = match self.bottleneck {
                    true => &[(planes, 1, 1), (planes, 3, stride), (4 * planes, 1, 1)],
                    false => &[(planes, 3, stride), (planes, 3, 1)],
                };
                blocks.push(Block::new(
                    store,
                    format!("layer{}.{index}", stage + 1),
                    &mut channels,
                    plan,
                    stride,
                )?);
            }
        }
        Ok(Box::new(ResNet {
            stem,
            blocks,
            fc: Linear::plain(store, "fc".into(), [channels, self.num_classes.get()])?,
        }))
    }
}

/// A convolution and its normalisation.
struct Unit(Convolution, BatchNorm);

impl Unit {
    fn new(
        store: &mut Store,
        [convolution, norm]: [String; 2],
        sizes: [i64; 2],
        kernel: i64,
        stride: i64,
    ) -> Result<Self> {
        Ok(Self(
            Convolution::before_norm(store, convolution, sizes, kernel, stride)?,
            BatchNorm::new(store, norm, sizes[1])?,
        ))
    }

    fn forward(&self, pass: &Pass, input: &Tensor) -> Result<Tensor> {
        self.1.forward(pass, &self.0.forward(pass, input)?)
    }
}

struct Block {
    name: String,
    units: Vec<Unit>,
    downsample: Option<Unit>,
}

impl Block {
    fn new(
        store: &mut Store,
        name: String,
        channels: &mut i64,
        plan: &[(i64, i64, i64)],
        stride: i64,
    ) -> Result<Self> {
        let inputs = *channels;
        let mut units = Vec::new();
        for (number, &(outputs, kernel, stride)) in (1..).zip(plan) {
            let names = ["conv", "bn"].map(|kind| format!("{name}.{kind}{number}"));
            units.push(Unit::new(
                store,
                names,
                [std::mem::replace(channels, outputs), outputs],
                kernel,
                stride,
            )?);
        }
        let names = [0, 1].map(|index| format!("{name}.downsample.{index}"));
        let downsample = (stride > 1 || inputs != *channels)
            .then(|| Unit::new(store, names, [inputs, *channels], 1, stride));
        Ok(Self { name, units, downsample: downsample.transpose()? })
    }

    fn forward(&self, pass: &Pass, input: &Tensor) -> Result<Tensor> {
        let mut hidden = self.units[0].forward(pass, input)?;
        for unit in &self.units[1..] {
            hidden = unit.forward(pass, &hidden.f_relu()?)?;
        }
        let shortcut = self.downsample.as_ref().map(|unit| unit.forward(pass, input)).transpose()?;
        pass.output(&self.name, hidden.f_add(shortcut.as_ref().unwrap_or(input))?.f_relu()?)
    }
}

struct ResNet {
    stem: Unit,
    blocks: Vec<Block>,
    fc: Linear,
}

impl Model for ResNet {
    fn forward(&self, pass: &Pass, images: &Tensor) -> Result<Output> {
        let stem = self.stem.forward(pass, &pass.cast(images)?)?.f_relu()?;
        let mut hidden = pass.output("maxpool", stem.f_max_pool2d([3, 3], [2, 2], [1, 1], [1, 1], false)?)?;
        for block in &self.blocks {
            hidden = block.forward(pass, &hidden)?;
        }
        self.fc.forward(pass, &hidden.f_adaptive_avg_pool2d([1, 1])?.f_flatten(1, -1)?).map(Output::from)
    }

    fn head(&self) -> &Linear {
        &self.fc
    }
}
