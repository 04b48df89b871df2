//! One training step, phase by phase.

use std::collections::VecDeque;
use std::ops::Range;
use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result};
use tch::{Device, Kind, Reduction, Tensor};

use super::config::{Action, Precision, Weighting};
use super::data::{Batch, Data, IGNORED_LABEL};
use super::ddp::Team;
use super::faults::{Fault, Faults};
use super::losses::send_to_host;
use super::models::{Architecture, Model, Named, Store};
use super::optimizer::{Optimizer, moment_kinds};
use super::probe::{Pass, Probe};
use super::random::Stream;
use super::resume::{self, Resume};
use super::steps::{AwaitedStep, Losses};
use super::{Config, libtorch};
use crate::checkpoint::Checkpoint;
use crate::log::{Microbatch, Number, Phase, Role, Step};
use crate::record::{KernelUse, Reader, Recorder};
use crate::session::Twin;

pub struct Trainer<'a> {
    pub config: Config,
    /// The other ranks, under DDP.
    pub team: Option<&'a Team>,
    model: Box<dyn Model>,
    parameters: Vec<Named>,
    buffers: Vec<Named>,
    data: Data,
    /// None for inference.
    optimizer: Option<Optimizer>,
    probe: Probe,
    /// The steps whose results a GPU has yet to send, oldest first.
    awaited: VecDeque<AwaitedStep>,
}

impl Trainer<'_> {
    /// Builds the model and the data, and returns the initial state too.
    pub fn new(
        mut config: Config,
        architecture: &dyn Architecture,
        resume: Option<&Resume>,
        faults: Vec<Fault>,
        last_step: u64,
        records: bool,
    ) -> Result<(Self, Step)> {
        let data = Data::new(&config, architecture.task())?;
        config.data_sha256 = data.sha256();
        let folder = (config.pretrained && resume.is_none())
            .then(|| Checkpoint::open(Path::new(&config.model)))
            .transpose()?;
        let mut store = Store::new(
            resume.map(|resume| &resume.tensors).or(folder.as_ref()),
            config.seed,
            config.device.0,
        );
        let model = architecture.build(&mut store)?;
        let Store { parameters, buffers, .. } = store;
        let is_training = config.model_action == Action::Train;

        let weights: Vec<_> = parameters.iter().filter(|parameter| parameter.tensor.dim() > 1).collect();
        let middle = &weights.get(weights.len() / 2).context("the model has no weights")?.name;
        let target = if is_training { format!("{middle}.grad") } else { model.head().name.clone() };
        let mut recorder = Recorder::new(config.recording.groups.clone(), is_training);
        recorder.reader = Reader::new(KernelUse::from_environment()?);
        recorder.reader.threads = config.threads.get().into();
        let probe = Probe::new(recorder, Faults::new(faults, [middle, &target], last_step)?, records);
        for parameter in &parameters {
            probe.observe(&parameter.name, Phase::Init, Role::Parameter, &parameter.tensor)?;
            probe.watch_gradient(&parameter.name, Role::Gradient, &parameter.tensor)?;
        }
        buffers
            .iter()
            .try_for_each(|buffer| probe.observe(&buffer.name, Phase::Init, Role::Buffer, &buffer.tensor))?;
        let initial = probe.state().recorder.finish_step(0)?;

        let optimizer = is_training.then(|| Optimizer::new(&config, &parameters)).transpose()?;
        let mut trainer = Self {
            config,
            team: None,
            model,
            parameters,
            buffers,
            data,
            optimizer,
            probe,
            awaited: VecDeque::new(),
        };
        resume.map(|resume| trainer.restore_optimizer(resume)).transpose()?;
        Ok((trainer, initial))
    }

    /// Makes this run a twin. Its weights are float32 under every precision.
    pub fn perturb(&mut self, twin: Twin) -> Result<()> {
        for Named { name, tensor, .. } in &self.parameters {
            let stream = Stream::new(twin.number.get().into(), "twin").named(name);
            let noise: Vec<_> = (0..tensor.numel() as u64).map(|index| stream.at(index).normal()).collect();
            let noise = Tensor::f_from_slice(&noise)?.f_view_as(tensor)?.f_to(tensor.device())?;
            let mut values = tensor.f_detach()?;
            _ = values.f_add_(&values.f_mul(&noise)?.f_mul_scalar(twin.size(f32::EPSILON.into()))?)?;
        }
        Ok(())
    }

    /// Doubts about the data and the device.
    pub fn warnings(&self) -> Vec<String> {
        self.data.warning().into_iter().chain(self.probe.state().recorder.reader.take_warnings()).collect()
    }

    fn moments(&self) -> impl Iterator<Item = (String, &Tensor)> {
        let per_parameter =
            self.optimizer.iter().flat_map(|optimizer| self.parameters.iter().zip(&optimizer.moments));
        per_parameter.flat_map(|(parameter, moments)| {
            moment_kinds(&self.config).iter().map(|kind| format!("{}.{kind}", parameter.name)).zip(moments)
        })
    }

    fn restore_optimizer(&mut self, resume: &Resume) -> Result<()> {
        for (name, moment) in self.moments() {
            let stored = resume
                .tensors
                .with_tensor(&name, libtorch::from_view)
                .context("resume with the optimizer that the checkpoint has")?;
            moment.shallow_clone().f_copy_(&stored)?;
        }
        if let Some(Optimizer { counters, .. }) = &mut self.optimizer {
            let loss_scale = counters.loss_scale.map(|fresh| resume.counters.loss_scale.unwrap_or(fresh));
            *counters = resume.counters;
            counters.loss_scale = loss_scale;
        }
        Ok(())
    }

    pub fn save(&self, path: &Path, step: u64) -> Result<()> {
        let counters = self
            .optimizer
            .as_ref()
            .context("inference changes nothing, so there is no checkpoint to save")?
            .counters;
        let own =
            self.parameters.iter().chain(&self.buffers).map(|named| (named.name.clone(), &named.tensor));
        resume::save(path, step, &self.config, counters, &own.chain(self.moments()).collect::<Vec<_>>())
    }

    /// Takes the first step and waits for it, since it shows whether the faults have their targets.
    pub fn first_step(&mut self, number: u64) -> Result<Step> {
        self.take_step(number)?;
        let step = self.next_arrived(true)?.context("the first step was lost")?;
        let faults = &self.probe.state().faults;
        faults.check_targets(&step)?;
        faults.check_struck(number)?;
        Ok(step)
    }

    /// Takes a later step. Its record comes from [`Trainer::next_arrived`].
    pub fn step(&mut self, number: u64) -> Result<()> {
        self.take_step(number)?;
        let struck = self.probe.state().faults.check_struck(number);
        struck.inspect_err(|_| drop(self.awaited.pop_back()))
    }

    /// The oldest step that has not been handed out, if its results have come or if it `must_wait` for them.
    pub fn next_arrived(&mut self, must_wait: bool) -> Result<Option<Step>> {
        let recorder = &mut self.probe.state().recorder;
        let Some(oldest) = self.awaited.front_mut() else { return Ok(None) };
        if !oldest.has_arrived(recorder, must_wait)? {
            return Ok(None);
        }
        self.awaited.pop_front().map(|step| step.complete(recorder)).transpose()
    }

    /// Refuses a fault that a run which has ended early did not reach.
    pub fn check_all_struck(&self) -> Result<()> {
        self.probe.state().faults.check_struck(u64::MAX)
    }

    pub fn rank(&self) -> u32 {
        self.team.map_or(0, |team| team.rank)
    }

    fn take_step(&mut self, number: u64) -> Result<()> {
        let started = Instant::now();
        let _no_grad = self.optimizer.is_none().then(tch::no_grad_guard);
        self.probe.state().step = number;
        let poison = self.probe.state().faults.poison(number);
        let batch = self.data.batch(&self.config, number, self.rank(), poison)?;
        let mut losses = Losses::default();
        let (samples, size) = (batch.tokens.len(), self.config.samples_per_microbatch());
        for (microbatch, start) in (0..).zip((0..samples).step_by(size)) {
            let mut state = self.probe.state();
            (state.microbatch, state.is_last_microbatch) = (microbatch, start + size >= samples);
            drop(state);
            self.microbatch(number, &batch, start..samples.min(start + size), &mut losses)?;
        }
        if let Some(optimizer) = &mut self.optimizer {
            self.team.map(|team| team.synchronize(&self.parameters, &self.buffers)).transpose()?;
            let lr = self.config.lr_at(number) * self.probe.state().faults.lr_factor(number);
            optimizer.step(&self.config, lr, &mut self.parameters, &self.probe)?;
        }
        self.buffers.iter().try_for_each(|buffer| {
            self.probe.observe(&buffer.name, Phase::Buffers, Role::Buffer, &buffer.tensor)
        })?;

        let ended = self.probe.state().end_step(number)?;
        self.awaited.push_back(AwaitedStep { ended, losses, duration: started.elapsed() });
        Ok(())
    }

    fn microbatch(&self, step: u64, batch: &Batch, rows: Range<usize>, losses: &mut Losses) -> Result<()> {
        let (config, probe, device) = (&self.config, &self.probe, self.config.device.0);
        let to_device = |whole: &Tensor| {
            let part = whole.f_narrow(0, rows.start as i64, rows.len() as i64)?;
            if config.pin_memory && device.is_cuda() { part.f_pin_memory(device)? } else { part }
                .f_to_device(device)
        };
        let (inputs, labels) = (to_device(&batch.inputs)?, to_device(&batch.labels)?);
        probe.observe(batch.input_name, Phase::Data, Role::Input, &inputs)?;
        probe.observe("labels", Phase::Data, Role::Input, &labels)?;

        let streams = Stream::new(config.seed, "dropout").at(step);
        probe.observe(
            "dropout",
            Phase::Rng,
            Role::Generator,
            &Tensor::f_from_slice(&streams.0.to_le_bytes())?,
        )?;
        probe.observe("torch.cpu", Phase::Rng, Role::Generator, &libtorch::generator_state(Device::Cpu)?)?;
        if device.is_cuda() {
            probe.observe("torch.cuda", Phase::Rng, Role::Generator, &libtorch::generator_state(device)?)?;
        }

        let first_of_rank = u64::from(self.rank()) * u64::from(config.batch_size.get());
        let sample_streams: Vec<_> = rows.clone().map(|row| streams.at(first_of_rank + row as u64)).collect();
        let kind = match config.precision {
            Precision::Float32 => Kind::Float,
            Precision::Bfloat16 => Kind::BFloat16,
            Precision::Float16 => Kind::Half,
        };
        let pass =
            Pass { probe, sample_streams: &sample_streams, kind, is_training: self.optimizer.is_some() };
        let output = self.model.forward(&pass, &inputs)?;
        let log_probabilities =
            output.logits.f_to_kind(Kind::Float)?.f_flatten(0, -2)?.f_log_softmax(1, None)?;
        let summed = log_probabilities.f_nll_loss(
            &labels.f_flatten(0, -1)?,
            None::<Tensor>,
            Reduction::Sum,
            IGNORED_LABEL,
        )?;
        let records = probe.state().records;
        if records {
            losses.worst.add(&log_probabilities, &labels, &batch.loss_tokens[rows.clone()])?;
        }
        let (weight, divisor) = weigh(config.loss_weighting, batch, &rows);
        let mut loss = summed.f_div_scalar(divisor)?;
        if let Some(auxiliary) = output.auxiliary_loss {
            probe.observe("auxiliary_loss", Phase::Loss, Role::Loss, &auxiliary)?;
            loss = loss.f_add(&auxiliary.f_mul_scalar(weight)?)?;
        }
        let sent_loss = records.then(|| send_to_host(&loss)).transpose()?;
        probe.observe("loss", Phase::Loss, Role::Loss, &loss)?;

        if let Some(optimizer) = &self.optimizer {
            let scale = optimizer.counters.loss_scale;
            probe.state().recorder.facts.gradient_scale = scale;
            probe.backward(
                scale.map(|scale| loss.f_mul_scalar(scale)).transpose()?.as_ref().unwrap_or(&loss),
            )?;
        }
        let microbatch = Microbatch {
            inputs: Vec::new(),
            loss: None,
            samples: Some(rows.len() as u64),
            tokens: Some(batch.tokens[rows.clone()].iter().sum()),
            weight: Some(Number(weight)),
            loss_tokens: Some(batch.loss_tokens[rows].iter().sum()),
        };
        losses.microbatches.push((microbatch, sent_loss.unwrap_or(loss)));
        Ok(())
    }
}

/// The weight of these rows' mean loss, and what their summed loss is divided by to have it.
fn weigh(weighting: Weighting, batch: &Batch, rows: &Range<usize>) -> (f64, f64) {
    // At least one, so that rows with nothing to predict give a loss of 0 and not NaN.
    let count = |counts: &[u64]| counts.iter().sum::<u64>().max(1) as f64;
    let own = count(&batch.loss_tokens[rows.clone()]);
    let weight = match weighting {
        Weighting::LossTokens => {
            return {
                let total = count(&batch.loss_tokens);
                (batch.loss_tokens[rows.clone()].iter().sum::<u64>() as f64 / total, total)
            };
        }
        Weighting::Tokens => count(&batch.tokens[rows.clone()]) / count(&batch.tokens),
        Weighting::Samples => rows.len() as f64 / batch.tokens.len() as f64,
    };
    (weight, own / weight)
}
