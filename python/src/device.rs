//! What `_device.py` needs from the library.

use anyhow::Result;
use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use samerun::record::device::{self, TestVector};

use crate::tensor::from_name;
use crate::to_python;

#[pyfunction]
pub fn uses_operators() -> PyResult<[bool; 2]> {
    device::uses_operators().map_err(to_python)
}

#[pyfunction]
pub fn row_keys(rows: usize) -> Vec<u8> {
    device::row_keys(rows).into_iter().flat_map(i64::to_ne_bytes).collect()
}

#[pyfunction]
pub fn column_keys() -> Vec<u8> {
    device::column_keys().into_iter().flat_map(i64::to_ne_bytes).collect()
}

#[pyfunction]
pub fn bin_ends() -> Vec<f64> {
    device::bin_ends()
}

/// Gives `read` each test vector of the dtype. Returns a warning if it raises, or its sums are wrong.
#[pyfunction]
pub fn test_device(name: &str, dtype: &str, read: &Bound<PyAny>) -> PyResult<Option<String>> {
    let dtype = from_name(dtype).map_err(to_python)?;
    let check = |vector: &TestVector| -> Result<()> {
        vector.check(&read.call1((vector.content(),))?.extract::<Vec<i64>>()?)
    };
    let failure = TestVector::all_of(dtype).and_then(|vectors| vectors.iter().try_for_each(check)).err();
    // Ctrl-C is no failure of the device.
    let raised = failure.as_ref().and_then(|error| error.downcast_ref::<PyErr>());
    if let Some(raised) = raised.filter(|raised| !raised.is_instance_of::<PyException>(read.py())) {
        return Err(raised.clone_ref(read.py()));
    }
    Ok(failure.map(|error| device::fallback_warning(name, dtype, &format!("{error:#}"))))
}
