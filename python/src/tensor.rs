//! What is kept of a tensor, and its place in a step, as Python classes.

use anyhow::Result;
use pyo3::prelude::*;
use samerun::log::{self, Phase, Placement, Role, Shape};
use samerun::record;
use serde::Deserialize;
use serde::de::value::{Error as NameError, StrDeserializer};

use crate::memory::Found;
use crate::to_python;

/// An enum's variant, by the name that logs give it.
pub fn from_name<'a, Enum: Deserialize<'a>>(name: &'a str) -> Result<Enum> {
    Ok(Enum::deserialize(StrDeserializer::<NameError>::new(name))?)
}

/// The roles that hold a name are written like `state:exp_avg`, `companion:ema` and `companion_buffers:ema`.
pub fn phase_and_role(phase: &str, role: &str) -> PyResult<(Phase, Role)> {
    let role = match role.split_once(':') {
        Some(("state", state)) => Role::State { state: state.into() },
        Some((kind, model)) => {
            Role::Companion { companion: model.into(), buffers: kind == "companion_buffers" }
        }
        None => from_name(role).map_err(to_python)?,
    };
    Ok((from_name(phase).map_err(to_python)?, role))
}

/// What is kept of a tensor until it is known whether it belongs to a step.
#[pyclass(frozen)]
pub struct Observation(pub record::Observation);

#[pymethods]
impl Observation {
    /// `None` unless it is a contiguous CPU tensor.
    #[staticmethod]
    fn in_place(tensor: &Bound<PyAny>) -> PyResult<Option<Self>> {
        let Some(found) = Found::of(tensor)? else { return Ok(None) };
        Ok(found.read_in_place().map_err(to_python)?.map(Self))
    }

    fn has_arrived(&self) -> bool {
        self.0.has_arrived()
    }

    fn summary(&self) -> PyResult<(String, u64, u64)> {
        let (digest, nan, infinite) = self.0.summary().map_err(to_python)?;
        Ok((format!("{digest:016x}"), nan, infinite))
    }

    fn same_bits(&self, other: &Self) -> PyResult<bool> {
        self.0.same_bits(&other.0).map_err(to_python)
    }

    fn distance(&self, other: &Self) -> PyResult<f64> {
        self.0.distance(&other.0).map_err(to_python)
    }

    fn norm(&self) -> PyResult<f64> {
        self.0.norm().map_err(to_python)
    }

    fn number(&self) -> PyResult<f64> {
        self.0.number().map_err(to_python)
    }
}

/// The names and roles of a list of tensors that comes again in every step, and so is worded only once.
#[pyclass(frozen)]
pub struct Places(pub Vec<(String, Phase, Role)>);

#[pymethods]
impl Places {
    #[new]
    fn new(phase: &str, names_and_roles: Vec<(String, String)>) -> PyResult<Self> {
        let parse = |(name, role): (String, String)| {
            phase_and_role(phase, &role).map(|(phase, role)| (name, phase, role))
        };
        names_and_roles.into_iter().map(parse).collect::<PyResult<_>>().map(Self)
    }
}

/// What a rank holds of a larger tensor.
#[pyclass(frozen)]
pub struct Part(pub log::Part);

#[pymethods]
impl Part {
    /// `at` is the start, the run and the stride.
    #[new]
    #[pyo3(signature = (whole, at, is_copy=false, is_term=false))]
    fn new(whole: Shape, at: Option<[u64; 3]>, is_copy: bool, is_term: bool) -> Self {
        Self(log::Part {
            whole,
            at: at.map(|[start, run, stride]| Placement { start, run, stride }),
            is_copy,
            is_term,
        })
    }
}

/// A tensor that is to be read as a part of a larger one.
#[pyclass(frozen, get_all)]
pub struct Placed {
    pub tensor: Py<PyAny>,
    pub part: Py<Part>,
}

#[pymethods]
impl Placed {
    #[new]
    fn new(tensor: Py<PyAny>, part: Py<Part>) -> Self {
        Self { tensor, part }
    }
}

/// The rows of an input, each read by itself.
#[pyclass(frozen)]
pub struct Rows(pub Vec<record::Observation>);

#[pymethods]
impl Rows {
    fn sum(&self) -> PyResult<u64> {
        Ok(record::Observation::sum_of_samples(&self.0).map_err(to_python)? & log::Samples::MASK)
    }
}
