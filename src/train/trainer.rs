//! One training step, phase by phase.

use std::time::Instant;

use anyhow::Result;
use tch::{Device, Reduction, Tensor};

use super::data::{Batch, Data, IGNORED_LABEL};
use super::faults::{Fault, Faults};
use super::models::{self, Built};
use super::optimizer::AdamW;
use super::probe::{Pass, Probe};
use super::random::Stream;
use super::{Config, libtorch};
use crate::log::{Microbatch, Number, Phase, Role, Step};
use crate::record::Recorder;

pub struct Trainer {
    model: Built,
    data: Data,
    optimizer: AdamW,
    probe: Probe,
}

impl Trainer {
    /// Builds the model and the data, completes `config` with what they turned out to be, and
    /// returns steps 0 and 1.
    pub fn start(
        config: &mut Config,
        faults: Vec<Fault>,
        last_compared: Option<u64>,
    ) -> Result<(Self, [Step; 2])> {
        let architecture = models::architecture(&config.model_config)?;
        config.model_config = architecture.settings()?;
        let data = Data::new(config, &architecture.task())?;
        config.data_sha256 = data.sha256();
        let model = models::build(&*architecture, config)?;

        let faults = Faults::new(
            faults,
            model.middle_weight(),
            config.num_steps.get().min(last_compared.unwrap_or(u64::MAX)),
        )?;
        let probe = Probe::new(Recorder::new(config.recording.groups.clone(), true), faults);
        for parameter in &model.parameters {
            probe.observe(&parameter.name, Phase::Init, Role::Parameter, &parameter.tensor)?;
            probe.watch_gradient(&parameter.name, Role::Gradient, &parameter.tensor)?;
        }
        let initial = probe.state().recorder.finish_step(0)?;

        let mut trainer = Self { optimizer: AdamW::new(model.parameters.len()), model, data, probe };
        let first = trainer.unchecked_step(config, 1)?;
        trainer.probe.state().faults.check_targets(&first)?;
        trainer.probe.state().faults.check_struck(1)?;
        Ok((trainer, [initial, first]))
    }

    pub fn step(&mut self, config: &Config, number: u64) -> Result<Step> {
        let step = self.unchecked_step(config, number)?;
        self.probe.state().faults.check_struck(number)?;
        Ok(step)
    }

    fn unchecked_step(&mut self, config: &Config, number: u64) -> Result<Step> {
        let started = Instant::now();
        self.probe.state().step = number;
        let batch = self.data.batch(config, number)?;
        let streams = Stream::new(config.seed, "dropout").at(number);
        let sample_streams: Vec<_> =
            (0..config.batch_size.get().into()).map(|sample| streams.at(sample)).collect();
        self.forward_and_backward(&batch, &sample_streams, config.device.0)?;
        self.optimizer.step(config, number, &mut self.model.parameters, &self.probe)?;
        let step = self.probe.state().recorder.finish_step(number)?;
        Ok(Step { milliseconds: Some(started.elapsed().as_micros() as f32 / 1e3), ..step })
    }

    fn forward_and_backward(&self, batch: &Batch, sample_streams: &[Stream], device: Device) -> Result<()> {
        let probe = &self.probe;
        let (inputs, labels) = (batch.inputs.f_to_device(device)?, batch.labels.f_to_device(device)?);
        probe.observe("input_ids", Phase::Data, Role::Input, &inputs)?;
        probe.observe("labels", Phase::Data, Role::Input, &labels)?;

        let dropout_key = Tensor::f_from_slice(&sample_streams[0].0.to_le_bytes())?;
        probe.observe("dropout", Phase::Rng, Role::Generator, &dropout_key)?;
        probe.observe("torch.cpu", Phase::Rng, Role::Generator, &libtorch::generator_state(Device::Cpu)?)?;
        if device.is_cuda() {
            probe.observe("torch.cuda", Phase::Rng, Role::Generator, &libtorch::generator_state(device)?)?;
        }

        let logits = self.model.model.forward(&Pass { probe, sample_streams }, &inputs)?;
        let summed = logits.f_flatten(0, -2)?.f_cross_entropy_loss(
            &labels.f_view([-1])?,
            None::<Tensor>,
            Reduction::Sum,
            IGNORED_LABEL,
            0.0,
        )?;
        let loss = summed.f_div_scalar(batch.loss_tokens as f64)?;
        probe.observe("loss", Phase::Loss, Role::Loss, &loss)?;
        probe.backward(&loss)?;
        let microbatch = Microbatch {
            loss: Some(Number(loss.f_double_value(&[])?)),
            samples: Some(sample_streams.len() as u64),
            tokens: Some(labels.numel() as u64),
            loss_tokens: Some(batch.loss_tokens),
        };
        probe.state().recorder.microbatch(microbatch);
        Ok(())
    }
}
