//! What is kept of a tensor, as a Python class.

use anyhow::Result;
use pyo3::prelude::*;
use samerun::record;
use serde::Deserialize;
use serde::de::value::{Error as NameError, StrDeserializer};

use crate::memory::in_place;
use crate::to_python;

/// An enum's variant, by the name that logs give it.
pub fn from_name<'a, Enum: Deserialize<'a>>(name: &'a str) -> Result<Enum> {
    Ok(Enum::deserialize(StrDeserializer::<NameError>::new(name))?)
}

/// What is kept of a tensor until it is known whether it belongs to a step.
#[pyclass(frozen)]
pub struct Observation(pub record::Observation);

#[pymethods]
impl Observation {
    /// `None` unless it is a contiguous CPU tensor.
    #[staticmethod]
    fn in_place(tensor: &Bound<PyAny>) -> PyResult<Option<Self>> {
        in_place(tensor, |view| record::Observation::of(view).map(Self))
    }

    #[staticmethod]
    fn awaited(dtype: &str, shape: Vec<u64>) -> PyResult<Self> {
        Ok(Self(record::Observation::awaited(from_name(dtype).map_err(to_python)?, shape)))
    }

    fn arrive(&self, sums: Vec<i64>, has_change: bool) -> PyResult<()> {
        self.0.arrive(&sums, has_change).map_err(to_python)
    }

    fn summary(&self) -> PyResult<(String, u64, u64)> {
        let (digest, nan, infinite) = self.0.summary().map_err(to_python)?;
        Ok((format!("{digest:016x}"), nan, infinite))
    }

    fn same_bits(&self, other: &Self) -> PyResult<bool> {
        self.0.same_bits(&other.0).map_err(to_python)
    }
}
