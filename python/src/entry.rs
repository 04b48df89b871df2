//! A tensor of a forward pass, until backward shows that the pass belongs to a step.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use samerun::log::{Phase, Role};
use samerun::record;

use crate::tensor::{Observation, phase_and_role};

/// A name such as `encoder.attention[0]`, whose model may not have its prefix yet.
pub struct OutputName {
    pub path: Arc<str>,
    /// The tensor's place in the tuple that the module returned.
    pub index: Option<usize>,
    /// A `_models.Model`.
    pub model: Option<Py<PyAny>>,
}

#[pyclass(frozen)]
pub struct Entry {
    unsettled: OutputName,
    pub phase: Phase,
    pub role: Role,
    pub observation: record::Observation,
    name: OnceLock<String>,
}

#[pymethods]
impl Entry {
    #[new]
    fn new(name: &str, phase: &str, role: &str, observation: &Observation) -> PyResult<Self> {
        let (phase, role) = phase_and_role(phase, role)?;
        let name = OutputName { path: name.into(), index: None, model: None };
        Ok(Self { phase, role, ..Self::activation(name, observation.0.clone()) })
    }

    #[getter]
    fn observation(&self) -> Observation {
        Observation(self.observation.clone())
    }
}

impl Entry {
    pub fn activation(unsettled: OutputName, observation: record::Observation) -> Self {
        Self { unsettled, phase: Phase::Forward, role: Role::Activation, observation, name: OnceLock::new() }
    }

    /// It is settled when the entry joins a step, and stays for the gradients of later backward passes.
    pub fn settle_name(&self, py: Python, calls: &mut Calls) -> PyResult<&str> {
        let OutputName { path, index, model } = &self.unsettled;
        let prefix = model.as_ref().map(|model| model.bind(py).getattr(intern!(py, "prefix"))).transpose()?;
        let prefix = prefix.map(|prefix| prefix.extract::<Option<PyBackedStr>>()).transpose()?.flatten();
        let mut name = match prefix.filter(|prefix| !prefix.is_empty()) {
            Some(prefix) => [&*prefix, ".", path].concat(),
            None => path.to_string(),
        };
        name.extend(index.map(|index| format!("[{index}]")));
        let name = calls.numbered(name, &self.role);
        Ok(self.name.get_or_init(|| name))
    }

    pub fn name(&self) -> &str {
        self.name.get().map_or(&self.unsettled.path, String::as_str)
    }
}

/// How often each name has come in one microbatch.
pub struct Calls(HashMap<(String, Role), u32>);

impl Calls {
    pub fn with_capacity(names: usize) -> Self {
        Self(HashMap::with_capacity(names))
    }

    /// `act`, and then `act#2` for a module that is called twice.
    pub fn numbered(&mut self, name: String, role: &Role) -> String {
        let count = self.0.entry((name.clone(), role.clone())).or_default();
        *count += 1;
        match *count {
            1 => name,
            count => self.numbered(format!("{name}#{count}"), role),
        }
    }
}
