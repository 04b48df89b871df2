//! Takes the outputs of a forward pass's inner modules, by a plan that an earlier step has made.
//!
//! Between two operators the caches hold nothing of the interpreter, so there each line of Python costs several
//! times what it usually does. Whatever is not planned for is left to `_hooks.py`.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyList, PyTuple, PyWeakrefReference};

use crate::entry::OutputName;
use crate::tape::Tape;
use crate::{locked, memory, report_failure, without_panic};

static MODES: PyOnceLock<Modes> = PyOnceLock::new();

/// Functions of torch's C side, which answer what those of `torch_compat.py` do.
struct Modes {
    set_eval_frame: Py<PyAny>,
    tracing_state: Py<PyAny>,
    has_transform: Py<PyAny>,
    has_function_mode: Py<PyAny>,
    dispatch_modes: Py<PyAny>,
    compiled_call: Py<PyAny>,
    is_grad_enabled: Py<PyAny>,
}

impl Modes {
    fn get(py: Python<'_>) -> PyResult<&Self> {
        MODES.get_or_try_init(py, || {
            let compat = py.import("samerun.torch_compat")?;
            let find = |name: &str| compat.getattr(name).map(Bound::unbind);
            Ok(Self {
                set_eval_frame: find("set_eval_frame")?,
                tracing_state: find("tracing_state")?,
                has_transform: find("has_transform")?,
                has_function_mode: find("has_function_mode")?,
                dispatch_modes: find("count_dispatch_modes")?,
                compiled_call: find("compiled_call")?,
                is_grad_enabled: py.import("torch")?.getattr("is_grad_enabled")?.unbind(),
            })
        })
    }

    /// True between the graph breaks of a compiled function, and under a tracer or a `torch.func` transform.
    fn hide_modules(&self, py: Python) -> PyResult<bool> {
        let set_eval_frame = self.set_eval_frame.bind(py);
        let callback = set_eval_frame.call1((py.None(),))?;
        if !callback.is_none() {
            set_eval_frame.call1((&callback,))?;
        }
        Ok(callback.is_truthy()?
            || !self.tracing_state.bind(py).call0()?.is_none()
            || self.has_transform.bind(py).call0()?.is_truthy()?)
    }

    /// A mode is the script's own code, which would run for each question to a tensor, or it is a tracer.
    fn has_mode(&self, py: Python) -> PyResult<bool> {
        Ok(self.has_function_mode.bind(py).call0()?.is_truthy()?
            || self.dispatch_modes.bind(py).call0()?.is_truthy()?)
    }
}

struct PlannedModule {
    /// Another module may be given its address once it is gone.
    module: Py<PyWeakrefReference>,
    path: Arc<str>,
    model: Py<PyAny>,
}

/// The modules that wrap no other and are not compiled, by their addresses.
#[pyclass(frozen)]
#[derive(Default)]
pub struct Plan(Mutex<HashMap<usize, PlannedModule>>);

#[pymethods]
impl Plan {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    fn add(&self, module: &Bound<PyAny>, path: &str, model: Py<PyAny>) -> PyResult<()> {
        let planned =
            PlannedModule { module: PyWeakrefReference::new(module)?.unbind(), path: path.into(), model };
        let _replaced = locked(&self.0).insert(module.as_ptr().addr(), planned);
        Ok(())
    }

    fn clear(&self) {
        let _modules = std::mem::take(&mut *locked(&self.0));
    }
}

impl Plan {
    fn find(&self, module: &Bound<PyAny>) -> Option<(Arc<str>, Py<PyAny>)> {
        let (py, modules) = (module.py(), locked(&self.0));
        let planned = modules.get(&module.as_ptr().addr())?;
        planned.module.bind(py).upgrade().map(|_| (planned.path.clone(), planned.model.clone_ref(py)))
    }
}

/// One `recording.passes.Pass`, while it runs.
#[pyclass(frozen)]
pub struct PlannedPass {
    tape: Py<Tape>,
    plan: Py<Plan>,
    forward_pass: Py<PyAny>,
    entries: Py<PyList>,
    fail: Py<PyAny>,
}

#[pymethods]
impl PlannedPass {
    #[new]
    fn new(tape: Py<Tape>, plan: Py<Plan>, forward_pass: &Bound<PyAny>, fail: Py<PyAny>) -> PyResult<Self> {
        let entries = forward_pass.getattr("entries")?.cast_into()?.unbind();
        Ok(Self { tape, plan, forward_pass: forward_pass.clone().unbind(), entries, fail })
    }

    /// False if the output is left to the caller.
    fn take(&self, module: &Bound<PyAny>, output: &Bound<PyAny>) -> PyResult<bool> {
        without_panic(|| self.try_take(module, output))
            .or_else(|error| report_failure(self.fail.bind(module.py()), error).map(|()| true))
    }
}

impl PlannedPass {
    fn try_take(&self, module: &Bound<PyAny>, output: &Bound<PyAny>) -> PyResult<bool> {
        let py = module.py();
        let modes = Modes::get(py)?;
        if modes.hide_modules(py)? {
            return Ok(true);
        }
        let Some((path, model)) = self.plan.get().find(module) else { return Ok(false) };
        let is_as_planned = modes.compiled_call.bind(py).call1((module,))?.is_none()
            && !modes.has_mode(py)?
            && modes.is_grad_enabled.bind(py).call0()?.is_truthy()?;
        let add = |index: Option<usize>, tensor: &Bound<PyAny>| {
            let name = OutputName { path: path.clone(), index, model: Some(model.clone_ref(py)) };
            let entry = Tape::read_output(self.tape.bind(py), self.forward_pass.bind(py), name, tensor)?;
            entry.map_or(Ok(()), |entry| self.entries.bind(py).append(entry))
        };
        if is_as_planned && memory::is_plain(output)? {
            return add(None, output).map(|()| true);
        }
        let Some(tuple) = output.cast_exact::<PyTuple>().ok().filter(|_| is_as_planned) else {
            return Ok(false);
        };
        let present = || tuple.iter().enumerate().filter(|(_, item)| !item.is_none());
        for (_, item) in present() {
            if !memory::is_plain(&item)? {
                return Ok(false);
            }
        }
        present().try_for_each(|(index, tensor)| add(Some(index), &tensor)).map(|()| true)
    }
}
