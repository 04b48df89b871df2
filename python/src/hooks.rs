//! What autograd calls for each gradient. No Python code runs in them unless a tensor is unusual.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyList;

use crate::tape::Tape;

/// On the graph's node, which survives an in-place operator and leaves the tensor as it was.
#[pyclass(frozen)]
pub struct OutputHook {
    tape: Py<Tape>,
    /// The `_passes.Pass` that made the output. The graph keeps it alive through this hook.
    forward_pass: Py<PyAny>,
    /// Several modules may have returned the one tensor.
    entries: Py<PyList>,
    output_index: usize,
}

impl OutputHook {
    /// The hook with its node, unless the tensor has none.
    pub fn of(
        tape: &Bound<Tape>,
        tensor: &Bound<PyAny>,
        forward_pass: &Bound<PyAny>,
        entries: &Bound<PyList>,
    ) -> PyResult<Option<(Py<PyAny>, Self)>> {
        let py = tape.py();
        let node = tensor.getattr(intern!(py, "grad_fn"))?;
        if node.is_none() {
            return Ok(None);
        }
        let hook = Self {
            tape: tape.clone().unbind(),
            forward_pass: forward_pass.clone().unbind(),
            entries: entries.clone().unbind(),
            output_index: tensor.getattr(intern!(py, "output_nr"))?.extract()?,
        };
        Ok(Some((node.unbind(), hook)))
    }

    pub fn attach(self, node: Bound<PyAny>) -> PyResult<()> {
        node.call_method1(intern!(node.py(), "register_prehook"), (self,)).map(drop)
    }
}

#[pymethods]
impl OutputHook {
    fn __call__(&self, gradients: &Bound<PyAny>) -> PyResult<()> {
        let (py, tape) = (gradients.py(), self.tape.get());
        tape.during_backward(py, || {
            let gradient = gradients.get_item(self.output_index)?;
            tape.output_gradient(self.forward_pass.bind(py), self.entries.bind(py), &gradient)
        })
    }
}

/// Runs once autograd has added to a parameter's gradient, before an all-reduce can overwrite it.
#[pyclass(frozen)]
pub struct ParameterHook(Py<Tape>);

#[pymethods]
impl ParameterHook {
    #[new]
    fn new(tape: Py<Tape>) -> Self {
        Self(tape)
    }

    fn __call__(&self, parameter: &Bound<PyAny>) -> PyResult<()> {
        let tape = self.0.get();
        tape.during_backward(parameter.py(), || tape.parameter_gradient(parameter))
    }
}
