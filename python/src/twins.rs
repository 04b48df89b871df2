//! The twins of a calibration that runs in this process.

use std::path::Path;

use pyo3::prelude::*;
use samerun::session::{Twin, TwinLogs, run_twins};

use crate::to_python;

/// Their logs are removed with it.
#[pyclass(frozen)]
pub struct Twins(pub TwinLogs);

#[pymethods]
impl Twins {
    /// Calls `run` with each log's path and the twin as JSON, which is `null` for the run of one step.
    #[new]
    fn new(run: &Bound<PyAny>, progress: &Bound<PyAny>) -> PyResult<Self> {
        let mut raised = None;
        let mut call = |log: &Path, twin: Option<Twin>| {
            let result = run.call1((log, serde_json::to_string(&twin)?));
            result.map(drop).map_err(|error| anyhow::anyhow!(raised.insert(error).to_string()))
        };
        let logs = run_twins(None, &|text| _ = progress.call1((text,)), &mut call);
        logs.map(Self).map_err(|error| raised.unwrap_or_else(|| to_python(error)))
    }

    /// The relative size by which this `twin` perturbs a weight of this ε.
    #[staticmethod]
    fn perturbation(twin: &str, epsilon: f64) -> PyResult<f64> {
        let twin: Twin = serde_json::from_str(twin).map_err(|error| to_python(error.into()))?;
        Ok(twin.size(epsilon))
    }
}
