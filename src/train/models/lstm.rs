//! A `torch.nn.LSTM` whose last output goes through a linear classifier.

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tch::Tensor;

use super::layers::Linear;
use super::store::{Init, Store};
use super::{Architecture, Count, Family, Model, Output, Size, Task};
use crate::record::precision::Operator;
use crate::train::probe::Pass;

pub(super) const FAMILY: Family = Family {
    model_type: "lstm",
    parse: super::parse::<Options>,
    defaults: r#"{"input_size": 256, "hidden_size": 1024, "num_layers": 8, "bidirectional": false, "num_classes": 100}"#,
    flags: &[("num_hidden_layers", &["num_layers"])],
    fixed: &[("proj_size", "0"), ("dropout", "0"), ("bias", "true")],
};

#[derive(Serialize, Deserialize)]
struct Options {
    input_size: Size,
    hidden_size: Size,
    num_layers: Count,
    bidirectional: bool,
    num_classes: Size,
}

impl Options {
    fn directions(&self) -> &'static [&'static str] {
        if self.bidirectional { &["", "_reverse"] } else { &[""] }
    }
}

impl Architecture for Options {
    fn task(&self) -> Task {
        Task::Sequences { features: self.input_size.get(), classes: self.num_classes.get() }
    }

    fn kept_values(&self, length: f64) -> f64 {
        let states = (self.num_layers.get() * self.hidden_size.get()) as f64 * self.directions().len() as f64;
        length * (12.0 * states + self.input_size.get() as f64)
    }

    fn operators(&self) -> Vec<Operator> {
        vec![Operator::Rnn]
    }

    fn has_discrete_choices(&self) -> bool {
        false
    }

    fn build(&self, store: &mut Store) -> Result<Box<dyn Model>> {
        let hidden = self.hidden_size.get();
        let (outputs, gates) = (hidden * self.directions().len() as i64, 4 * hidden);
        let mut layers = Vec::new();
        for layer in 0..self.num_layers.get() {
            let inputs = if layer == 0 { self.input_size.get() } else { outputs };
            let shapes: [(&str, &[i64]); 4] = [
                ("weight_ih", &[gates, inputs]),
                ("weight_hh", &[gates, hidden]),
                ("bias_ih", &[gates]),
                ("bias_hh", &[gates]),
            ];
            let named = self.directions().iter().flat_map(|direction| {
                shapes.map(|(kind, shape)| (format!("lstm.{kind}_l{layer}{direction}"), shape))
            });
            layers.push(
                named
                    .map(|(name, shape)| store.parameter(name, shape, Init::for_fan_in(hidden)))
                    .collect::<Result<_>>()?,
            );
        }
        let classifier = Linear::plain(store, "classifier".into(), [outputs, self.num_classes.get()])?;
        Ok(Box::new(Lstm { layers, hidden, bidirectional: self.bidirectional, classifier }))
    }
}

struct Lstm {
    layers: Vec<Vec<Tensor>>,
    hidden: i64,
    bidirectional: bool,
    classifier: Linear,
}

impl Model for Lstm {
    fn forward(&self, pass: &Pass, sequences: &Tensor) -> Result<Output> {
        let mut states = pass.cast(sequences)?;
        let shape = [1 + i64::from(self.bidirectional), states.size()[0], self.hidden];
        let start = Tensor::f_zeros(shape, (states.f_kind()?, states.device()))?;
        // One call per layer, so that a difference is traced to its layer.
        for (index, weights) in self.layers.iter().enumerate() {
            let weights = weights.iter().map(|weight| pass.cast(weight)).collect::<Result<Vec<_>>>()?;
            let weights: Vec<_> = weights.iter().collect();
            let (output, ..) = states.f_lstm(
                &[&start, &start],
                &weights,
                true,
                1,
                0.0,
                pass.is_training,
                self.bidirectional,
                true,
            )?;
            states = pass.output(&format!("lstm.l{index}"), output)?;
        }
        self.classifier.forward(pass, &states.f_select(1, -1)?).map(Output::from)
    }

    fn head(&self) -> &Linear {
        &self.classifier
    }
}
