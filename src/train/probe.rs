//! The one door through which a run's tensors reach the recorder, and faults reach the tensors.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Error, Result, anyhow};
use fearless_simd::{Level, dispatch};
use tch::{Kind, Tensor};

use super::faults::Faults;
use super::libtorch;
use super::random::Stream;
use crate::log::{Phase, Role};
use crate::record::{EndedStep, Place, Recorder, Subject};

/// Shared with the gradient hooks, which autograd may call from threads of its own.
#[derive(Clone)]
pub struct Probe(Arc<Mutex<State>>);

pub struct State {
    pub recorder: Recorder,
    pub records: bool,
    /// The tensors that wait to share a launch. Nothing may write to them until [`State::launch`].
    held: Vec<Tensor>,
    pub faults: Faults,
    pub step: u64,
    pub microbatch: u32,
    /// Whether the gradients of this microbatch are the step's whole.
    pub is_last_microbatch: bool,
    /// Hooks cannot return errors.
    hook_error: Option<Error>,
}

impl Probe {
    pub fn new(recorder: Recorder, faults: Faults, records: bool) -> Self {
        Self(Arc::new(Mutex::new(State {
            recorder,
            records,
            held: Vec::new(),
            faults,
            step: 0,
            microbatch: 0,
            is_last_microbatch: true,
            hook_error: None,
        })))
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn observe(&self, name: &str, phase: Phase, role: Role, tensor: &Tensor) -> Result<()> {
        let mut state = self.state();
        let place = state.place(name, phase, &role);
        state.observe(place, tensor)
    }

    /// Records the tensor's gradient as `NAME.grad`, whenever autograd produces it.
    pub fn watch_gradient(&self, name: &str, role: Role, tensor: &Tensor) -> Result<()> {
        if !self.state().records {
            return Ok(());
        }
        let (probe, name) = (self.clone(), format!("{name}.grad"));
        libtorch::on_gradient(tensor, move |gradient| {
            let mut state = probe.state();
            let observe = std::panic::AssertUnwindSafe(|| state.observe_gradient(&name, &role, gradient));
            // A panic must not unwind into C++.
            let outcome = std::panic::catch_unwind(observe)
                .unwrap_or_else(|_| Err(anyhow!("internal error while recording {name}")));
            outcome.unwrap_or_else(|error| {
                state.hook_error.get_or_insert(error);
                None
            })
        })
    }

    pub fn backward(&self, loss: &Tensor) -> Result<()> {
        loss.f_backward()?;
        let mut state = self.state();
        state.hook_error.take().map_or(Ok(()), Err)?;
        state.launch()
    }
}

impl State {
    pub fn end_step(&mut self, number: u64) -> Result<EndedStep> {
        self.launch()?;
        self.recorder.end_step(number)
    }

    fn launch(&mut self) -> Result<()> {
        self.recorder.reader.launch()?;
        self.held.clear();
        Ok(())
    }

    fn place<'a>(&self, name: &'a str, phase: Phase, role: &'a Role) -> Place<'a> {
        let microbatch = (Phase::Data..=Phase::Backward).contains(&phase).then_some(self.microbatch);
        Place { name, phase, role, microbatch }
    }

    fn observe(&mut self, place: Place, tensor: &Tensor) -> Result<()> {
        if !self.records {
            return Ok(());
        }
        self.faults.strike(self.step, &place, tensor)?;
        let subject = match place.role {
            Role::Gradient if self.is_last_microbatch => Some(Subject::Gradient),
            Role::Parameter => Some(Subject::Update),
            _ => None,
        };
        let followed = self.recorder.followed(place.name, subject);
        let observation = libtorch::read(&mut self.recorder.reader, tensor, followed, &mut self.held)?;
        self.recorder.add(place, observation, subject);
        // A parameter's gradient stays as it is until backward ends, and these phases' tensors until the step does.
        let can_wait = *place.role == Role::Gradient || place.microbatch.is_none();
        if can_wait { Ok(()) } else { self.launch() }
    }

    fn observe_gradient(&mut self, name: &str, role: &Role, gradient: &Tensor) -> Result<Option<Tensor>> {
        if !gradient.defined() {
            return Ok(None);
        }
        let place = self.place(name, Phase::Backward, role);
        // An activation's gradient may be shared with another branch, which a fault must spare.
        let needs_copy = *role == Role::ActivationGradient && self.faults.is_due(self.step, &place);
        let copy = needs_copy.then(|| gradient.f_mul_scalar(1)).transpose()?;
        self.observe(place, copy.as_ref().unwrap_or(gradient))?;
        Ok(copy)
    }
}

/// What a model's layers need during one forward pass.
pub struct Pass<'a> {
    pub probe: &'a Probe,
    /// One per sample, so that its dropout masks do not depend on how the batch is split.
    pub sample_streams: &'a [Stream],
    /// What layers compute in. Parameters stay in float32.
    pub kind: Kind,
    pub is_training: bool,
}

impl Pass<'_> {
    /// The tensor in the dtype that layers compute in.
    pub fn cast(&self, tensor: &Tensor) -> Result<Tensor> {
        Ok(tensor.f_to_kind(self.kind)?)
    }

    /// Records a module's output, and later its gradient.
    pub fn output(&self, name: &str, tensor: Tensor) -> Result<Tensor> {
        self.probe.observe(name, Phase::Forward, Role::Activation, &tensor)?;
        if tensor.requires_grad() {
            self.probe.watch_gradient(name, Role::ActivationGradient, &tensor)?;
        }
        Ok(tensor)
    }

    /// Dropout on a tensor whose first dimension is the batch.
    pub fn dropout(&self, name: &str, tensor: Tensor, rate: f64) -> Result<Tensor> {
        if rate == 0.0 || !self.is_training {
            return Ok(tensor);
        }
        let mut mask = vec![0.0; tensor.numel()];
        let per_sample = (mask.len() / self.sample_streams.len()).max(1);
        for (stream, mask) in self.sample_streams.iter().zip(mask.chunks_mut(per_sample)) {
            dispatch!(Level::new(), _simd => stream.named(name).fill_dropout_mask(rate, mask));
        }
        let mask = Tensor::f_from_slice(&mask)?.f_view(&tensor.size()[..])?;
        Ok(tensor.f_mul(&mask.f_to_kind(tensor.f_kind()?)?.f_to_device(tensor.device())?)?)
    }
}
