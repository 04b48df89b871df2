//! Reads a tensor in place, from the dtype, shape and address that Python gives.

use anyhow::{Context, Result};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use samerun::Dtype;
use samerun::log::element_count;
use samerun::record::{self, TensorView};
use serde::Deserialize;
use serde::de::value::{Error as NameError, StrDeserializer};

use crate::to_python;

/// Dtype, shape, address, and the tensor itself, which keeps the memory alive.
#[derive(FromPyObject)]
pub struct Memory(PyBackedStr, Vec<u64>, usize, #[allow(dead_code)] Py<PyAny>);

impl Memory {
    #[allow(unsafe_code)]
    pub fn view(&self) -> Result<TensorView<'_>> {
        let Self(dtype, shape, address, _) = self;
        let dtype: Dtype = from_name(dtype)?;
        let length =
            usize::try_from(element_count(shape)).ok().and_then(|count| count.checked_mul(dtype.size()));
        let bytes = match length.context("the tensor is too large")? {
            0 => &[][..],
            _ if *address == 0 => anyhow::bail!("the tensor has no memory"),
            // SAFETY: `_tensors.py`, the only caller, gives the address of a contiguous CPU tensor
            // whose storage is large enough, and `self` holds that tensor.
            length => unsafe {
                std::slice::from_raw_parts(std::ptr::with_exposed_provenance(*address), length)
            },
        };
        Ok(TensorView { dtype, shape, bytes })
    }
}

/// An enum's variant, by the name that logs give it.
pub fn from_name<'a, Enum: Deserialize<'a>>(name: &'a str) -> Result<Enum> {
    Ok(Enum::deserialize(StrDeserializer::<NameError>::new(name))?)
}

/// What is kept of a tensor until it is known whether it belongs to a step.
#[pyclass(frozen)]
pub struct Observation(pub record::Observation);

#[pymethods]
impl Observation {
    #[new]
    fn new(py: Python, memory: Memory) -> PyResult<Self> {
        py.detach(|| record::Observation::of(memory.view()?)).map(Self).map_err(to_python)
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
