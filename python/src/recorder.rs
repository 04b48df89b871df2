//! The library's recorder, as a Python class.

use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use pyo3::prelude::*;
use samerun::launch::Config;
use samerun::log::{Microbatch, Number, Role, Step};
use samerun::record::{self, Place, TensorView};

use crate::memory::in_place;
use crate::tensor::{Observation, from_name};
use crate::to_python;

/// Locked, since autograd calls hooks from threads of its own.
#[pyclass(frozen)]
pub struct Recorder(Mutex<record::Recorder>);

impl Recorder {
    fn lock(&self) -> MutexGuard<'_, record::Recorder> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn finish_step(&self, number: u64) -> Result<Step> {
        self.lock().finish_step(number)
    }
}

fn place<'a>(name: &'a str, phase: &str, role: &str, microbatch: Option<u32>) -> Result<Place<'a>> {
    let role = match role.strip_prefix("state:") {
        Some(state) => Role::State { state: state.into() },
        None => from_name(role)?,
    };
    Ok(Place { name, phase: from_name(phase)?, role, microbatch })
}

#[pymethods]
impl Recorder {
    #[new]
    fn new(config: &str) -> PyResult<Self> {
        let config: Config = serde_json::from_str(config).map_err(|error| to_python(error.into()))?;
        Ok(Self(Mutex::new(record::Recorder::new(config.recording.groups, config.health))))
    }

    fn suggest_group(&self, path: &str, group: &str) {
        self.lock().suggest_group(path, group);
    }

    #[pyo3(signature = (name, phase, role, microbatch, observation, is_measured=false))]
    fn add(
        &self,
        name: &str,
        phase: &str,
        role: &str,
        microbatch: Option<u32>,
        observation: &Observation,
        is_measured: bool,
    ) -> PyResult<()> {
        let add = if is_measured { record::Recorder::add_measured } else { record::Recorder::add };
        add(
            &mut self.lock(),
            place(name, phase, role, microbatch).map_err(to_python)?,
            observation.0.clone(),
        );
        Ok(())
    }

    /// For what belongs to no microbatch. False, and nothing is recorded, unless it is a contiguous CPU tensor.
    fn observe(&self, name: &str, phase: &str, role: &str, tensor: &Bound<PyAny>) -> PyResult<bool> {
        let observed = in_place(tensor, |view| match place(name, phase, role, None)? {
            place if place.role == Role::ReceivedGradient => self.lock().observe_final_gradient(place, view),
            place => self.lock().observe(place, view),
        });
        Ok(observed?.is_some())
    }

    /// For a parameter's initial state, which `add` cannot copy for the first update.
    fn remember(&self, name: &str, tensor: &Bound<PyAny>) -> PyResult<bool> {
        let remember = |view: TensorView| {
            self.lock().remember_parameter(name, view);
            Ok(())
        };
        Ok(in_place(tensor, remember)?.is_some())
    }

    fn metric(&self, name: &str, value: f64) {
        self.lock().metric(name, value);
    }

    fn setting(&self, name: &str, value: String) {
        self.lock().setting(name, value);
    }

    #[pyo3(signature = (loss, samples=None, tokens=None, loss_tokens=None, weight=None))]
    fn microbatch(
        &self,
        loss: Option<f64>,
        samples: Option<u64>,
        tokens: Option<u64>,
        loss_tokens: Option<u64>,
        weight: Option<f64>,
    ) {
        self.lock().microbatch(Microbatch {
            loss: loss.map(Number),
            samples,
            tokens,
            loss_tokens,
            weight: weight.map(Number),
        });
    }
}
