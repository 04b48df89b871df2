//! LeNet-5, with ReLU and max pooling.

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use tch::Tensor;

use super::convolution::Convolution;
use super::layers::Linear;
use super::store::Store;
use super::{Architecture, Count, Family, Model, Output, Size, Task};
use crate::record::precision::Operator;
use crate::train::probe::Pass;

pub(super) const FAMILY: Family = Family {
    model_type: "lenet",
    parse: super::parse::<Options>,
    defaults: r#"{"image_size": 28, "num_classes": 10}"#,
    flags: &[],
    fixed: &[],
};

#[derive(Serialize, Deserialize)]
struct Options {
    image_size: Count,
    num_classes: Size,
}

impl Architecture for Options {
    fn task(&self) -> Task {
        Task::Images { channels: 1, size: self.image_size.get(), classes: self.num_classes.get() }
    }

    fn kept_values(&self, _: f64) -> f64 {
        32.0 * self.image_size.get().pow(2) as f64
    }

    fn operators(&self) -> Vec<Operator> {
        vec![Operator::Conv]
    }

    fn has_discrete_choices(&self) -> bool {
        true
    }

    fn build(&self, store: &mut Store) -> Result<Box<dyn Model>> {
        let side = (self.image_size.get() / 2 - 4) / 2;
        ensure!(side > 0, "LeNet needs an --image-size of at least 12");
        Ok(Box::new(LeNet {
            convolutions: [
                Convolution::plain(store, "conv1".into(), [1, 6], 5, 2)?,
                Convolution::plain(store, "conv2".into(), [6, 16], 5, 0)?,
            ],
            hidden: [
                Linear::plain(store, "fc1".into(), [16 * side * side, 120])?,
                Linear::plain(store, "fc2".into(), [120, 84])?,
            ],
            head: Linear::plain(store, "fc3".into(), [84, self.num_classes.get()])?,
        }))
    }
}

struct LeNet {
    convolutions: [Convolution; 2],
    hidden: [Linear; 2],
    head: Linear,
}

impl Model for LeNet {
    fn forward(&self, pass: &Pass, images: &Tensor) -> Result<Output> {
        let mut hidden = pass.cast(images)?;
        for convolution in &self.convolutions {
            hidden = convolution.forward(pass, &hidden)?.f_relu()?.f_max_pool2d(
                [2, 2],
                [2, 2],
                [0, 0],
                [1, 1],
                false,
            )?;
        }
        hidden = hidden.f_flatten(1, -1)?;
        for linear in &self.hidden {
            hidden = linear.forward(pass, &hidden)?.f_relu()?;
        }
        self.head.forward(pass, &hidden).map(Output::from)
    }

    fn head(&self) -> &Linear {
        &self.head
    }
}
