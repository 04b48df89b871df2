//! The part of `_passes.py` that runs for every tensor: it takes outputs and gradients, and names them at the end.

use std::collections::{HashMap, HashSet};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use pyo3::exceptions::PyRuntimeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::{PyList, PyWeakrefReference};
use samerun::log::{Phase, Role};
use samerun::record::{Observation, Place};

use crate::entry::{Calls, Entry, OutputName};
use crate::hooks::OutputHook;
use crate::recorder::Recorder;
use crate::{locked, memory, report_failure, without_panic};

#[pyclass(frozen)]
pub struct Tape {
    recorder: Py<Recorder>,
    latest: Mutex<Option<Output>>,
    /// Attaching runs Python code, which is several times as fast in one loop as between two operators.
    unattached: Mutex<Vec<(Py<PyAny>, OutputHook)>>,
    backward: Mutex<Option<Backward>>,
    /// Whether this step only notes which parameters have a gradient.
    skips_gradients: AtomicBool,
}

/// The last output that was read. A container usually returns its last child's, which need not be read again.
struct Output {
    tensor: Py<PyWeakrefReference>,
    /// Its version, and whether it requires a gradient.
    state: (Option<u64>, bool),
    forward_pass: Py<PyAny>,
    entries: Py<PyList>,
    observation: Observation,
}

/// What the backward pass in progress has come by, in its order.
struct Backward {
    /// It is given a hook's exception, and may raise another.
    fail: Py<PyAny>,
    reached: Vec<Py<PyAny>>,
    gradients: Vec<(Source, Observation)>,
    /// The parameters that had a gradient, each with whether it could be read.
    parameters: Vec<(Py<PyAny>, bool)>,
}

enum Source {
    Output(Py<Entry>),
    Parameter(Py<PyAny>),
}

impl Source {
    fn identity(&self) -> usize {
        match self {
            Self::Output(entry) => entry.as_ptr().addr(),
            Self::Parameter(parameter) => parameter.as_ptr().addr(),
        }
    }
}

impl Tape {
    /// `autograd.grad` fires the same hooks, and is no part of a step.
    pub fn during_backward(&self, py: Python, hook: impl FnOnce() -> PyResult<()>) -> PyResult<()> {
        if locked(&self.backward).is_none() {
            return Ok(());
        }
        without_panic(hook).or_else(|error| {
            let fail = locked(&self.backward).as_ref().map(|backward| backward.fail.clone_ref(py));
            fail.map_or(Ok(()), |fail| report_failure(fail.bind(py), error))
        })
    }

    pub fn output_gradient(
        &self,
        forward_pass: &Bound<PyAny>,
        entries: &Bound<PyList>,
        gradient: &Bound<PyAny>,
    ) -> PyResult<()> {
        let is_wanted = !entries.is_empty() && !gradient.is_none();
        let seen = if is_wanted { self.recorder.get().observe_one(gradient)? } else { None };
        if let Some(backward) = &mut *locked(&self.backward) {
            if !backward.reached.last().is_some_and(|last| last.is(forward_pass)) {
                backward.reached.push(forward_pass.clone().unbind());
            }
            if let Some(seen) = seen {
                for entry in entries.iter().rev() {
                    backward.gradients.push((Source::Output(entry.cast_into()?.unbind()), seen.clone()));
                }
            }
        }
        Ok(())
    }

    pub fn parameter_gradient(&self, parameter: &Bound<PyAny>) -> PyResult<()> {
        let gradient = memory::gradient_of(parameter)?;
        if !gradient.is_none() && self.skips_gradients.load(Ordering::Relaxed) {
            self.add_gradient(parameter, None);
        } else if !gradient.is_none() {
            self.add_gradient(parameter, self.recorder.get().observe_one(&gradient)?);
        }
        Ok(())
    }

    fn add_gradient(&self, parameter: &Bound<PyAny>, seen: Option<Observation>) {
        if let Some(backward) = &mut *locked(&self.backward) {
            backward.parameters.push((parameter.clone().unbind(), seen.is_some()));
            backward.gradients.extend(seen.map(|seen| (Source::Parameter(parameter.clone().unbind()), seen)));
        }
    }

    /// Reads a module's output, and prepares the hook for its gradient. `None` if it cannot be read.
    pub fn read_output<'py>(
        this: &Bound<'py, Self>,
        forward_pass: &Bound<'py, PyAny>,
        name: OutputName,
        tensor: &Bound<'py, PyAny>,
    ) -> PyResult<Option<Bound<'py, Entry>>> {
        let (py, tape) = (this.py(), this.get());
        let version = match memory::version_of(tensor) {
            // A tensor from inference mode has none.
            Err(error) if error.is_instance_of::<PyRuntimeError>(py) => None,
            version => Some(version?.extract()?),
        };
        let state = (version, tensor.getattr(intern!(py, "requires_grad"))?.is_truthy()?);
        let (entries, observation) = match tape.repeated_output(tensor, state, forward_pass) {
            Some(repeated) => repeated,
            None => {
                let Some(observation) = tape.recorder.get().observe_one(tensor)? else { return Ok(None) };
                let entries = PyList::empty(py);
                let hook = OutputHook::of(this, tensor, forward_pass, &entries)?;
                locked(&tape.unattached).extend(hook);
                let output = Output {
                    tensor: PyWeakrefReference::new(tensor)?.unbind(),
                    state,
                    forward_pass: forward_pass.clone().unbind(),
                    entries: entries.clone().unbind(),
                    observation: observation.clone(),
                };
                // The old one is dropped after the lock, since that may run Python code.
                let _earlier = locked(&tape.latest).replace(output);
                (entries, observation)
            }
        };
        let entry = Bound::new(py, Entry::activation(name, observation))?;
        entries.append(&entry)?;
        Ok(Some(entry))
    }

    fn repeated_output<'py>(
        &self,
        tensor: &Bound<'py, PyAny>,
        state: (Option<u64>, bool),
        forward_pass: &Bound<PyAny>,
    ) -> Option<(Bound<'py, PyList>, Observation)> {
        let (py, latest) = (tensor.py(), locked(&self.latest));
        let latest = latest.as_ref().filter(|latest| {
            state.0.is_some() && latest.state == state && latest.forward_pass.is(forward_pass)
        })?;
        let is_same = latest.tensor.bind(py).upgrade().is_some_and(|alive| alive.is(tensor));
        is_same.then(|| (latest.entries.bind(py).clone(), latest.observation.clone()))
    }

    fn take_backward(&self) -> Option<Backward> {
        locked(&self.backward).take()
    }
}

#[pymethods]
impl Tape {
    #[new]
    fn new(recorder: Py<Recorder>) -> Self {
        Self {
            recorder,
            latest: Mutex::default(),
            unattached: Mutex::default(),
            backward: Mutex::default(),
            skips_gradients: false.into(),
        }
    }

    fn output<'py>(
        this: &Bound<'py, Self>,
        forward_pass: &Bound<'py, PyAny>,
        path: &str,
        model: Py<PyAny>,
        tensor: &Bound<'py, PyAny>,
    ) -> PyResult<Option<Bound<'py, Entry>>> {
        Self::read_output(
            this,
            forward_pass,
            OutputName { path: path.into(), index: None, model: Some(model) },
            tensor,
        )
    }

    /// Has the tensor's gradient recorded for these entries, and the pass counted as reached.
    fn hook(
        this: &Bound<Self>,
        tensor: &Bound<PyAny>,
        forward_pass: &Bound<PyAny>,
        entries: &Bound<PyList>,
    ) -> PyResult<()> {
        let hook = OutputHook::of(this, tensor, forward_pass, entries)?;
        hook.map_or(Ok(()), |(node, hook)| hook.attach(node.into_bound(this.py())))
    }

    /// Must come before backward can reach the outputs, and soon, since until then their graph is held.
    fn attach_hooks(&self, py: Python) -> PyResult<()> {
        let hooks = std::mem::take(&mut *locked(&self.unattached));
        hooks.into_iter().try_for_each(|(node, hook)| hook.attach(node.into_bound(py)))
    }

    fn begin_backward(&self, fail: Py<PyAny>) {
        let backward = Backward { fail, reached: Vec::new(), gradients: Vec::new(), parameters: Vec::new() };
        let _abandoned = locked(&self.backward).replace(backward);
    }

    fn skip_gradients(&self, skips: bool) {
        self.skips_gradients.store(skips, Ordering::Relaxed);
    }

    /// Drops the weak reference to the latest output.
    fn forget_output(&self) {
        let _latest = locked(&self.latest).take();
    }

    fn abandon_backward(&self) {
        drop(self.take_backward());
    }

    /// Reads these parameters' gradients in shared launches.
    fn parameter_gradients(
        &self,
        parameters: Vec<Bound<PyAny>>,
        gradients: Vec<Bound<PyAny>>,
    ) -> PyResult<()> {
        let observations = match self.skips_gradients.load(Ordering::Relaxed) {
            true => vec![None; gradients.len()],
            false => self.recorder.get().observe_unmeasured(&gradients)?,
        };
        parameters.iter().zip(observations).for_each(|(parameter, seen)| self.add_gradient(parameter, seen));
        Ok(())
    }

    /// By their ids: the parameters that have had a gradient in this pass, or only those whose was read.
    fn parameters(&self, py: Python, only_read: bool) -> HashMap<usize, Py<PyAny>> {
        let backward = locked(&self.backward);
        let all = backward.iter().flat_map(|backward| &backward.parameters);
        let wanted = all.filter(|(_, is_read)| *is_read || !only_read);
        wanted.map(|(parameter, _)| (parameter.as_ptr().addr(), parameter.clone_ref(py))).collect()
    }

    /// The forward passes that this backward pass has gone through, in no order and some more than once.
    fn reached(&self, py: Python) -> Vec<Py<PyAny>> {
        let backward = locked(&self.backward);
        backward.iter().flat_map(|backward| &backward.reached).map(|pass| pass.clone_ref(py)).collect()
    }

    /// Ends the backward pass, and hands the recorder one microbatch: these entries, the gradients, and
    /// what the script added during backward.
    fn commit(
        &self,
        entries: Vec<Bound<Entry>>,
        added_in_backward: Vec<Bound<Entry>>,
        microbatch: u32,
        name_of_parameter: &Bound<PyAny>,
    ) -> PyResult<()> {
        let py = name_of_parameter.py();
        let gradients =
            once_each(self.take_backward().map(|backward| backward.gradients).unwrap_or_default());
        let (mut calls, microbatch) =
            (Calls::with_capacity(entries.len() + gradients.len()), Some(microbatch));
        let add = |place: Place, seen| locked(&self.recorder.get().inner).add(place, seen, None);
        let add_entries = |entries: &[Bound<Entry>], calls: &mut Calls| {
            for entry in entries.iter().map(Bound::get) {
                let name = entry.settle_name(py, calls)?;
                add(
                    Place { name, phase: entry.phase, role: &entry.role, microbatch },
                    entry.observation.clone(),
                );
            }
            Ok(())
        };
        add_entries(&entries, &mut calls)?;
        for (source, seen) in gradients {
            let (name, role) = match source {
                Source::Output(entry) => ([entry.get().name(), ".grad"].concat(), Role::ActivationGradient),
                Source::Parameter(parameter) => {
                    let name: PyBackedStr = name_of_parameter.call1((parameter,))?.extract()?;
                    ([&*name, ".grad"].concat(), Role::Gradient)
                }
            };
            let name = &calls.numbered(name, &role);
            add(Place { name, phase: Phase::Backward, role: &role, microbatch }, seen);
        }
        add_entries(&added_in_backward, &mut calls)
    }

    /// Hands the recorder entries that belong to no microbatch, as part of the optimizer's phase.
    fn commit_apart(&self, py: Python, entries: Vec<Bound<Entry>>) -> PyResult<()> {
        let mut calls = Calls::with_capacity(entries.len());
        for entry in entries.iter().map(Bound::get) {
            let name = entry.settle_name(py, &mut calls)?;
            let place = Place { name, phase: Phase::Optimizer, role: &entry.role, microbatch: None };
            locked(&self.recorder.get().inner).add(place, entry.observation.clone(), None);
        }
        Ok(())
    }
}

/// Keeps the last gradient of each source. An output's stands where its first did, and a parameter's last.
///
/// A parameter that several checkpointed segments share accumulates more than once.
fn once_each(gradients: Vec<(Source, Observation)>) -> Vec<(Source, Observation)> {
    let last: HashMap<usize, (usize, Observation)> = gradients
        .iter()
        .enumerate()
        .map(|(at, (source, seen))| (source.identity(), (at, seen.clone())))
        .collect();
    if last.len() == gradients.len() {
        return gradients;
    }
    let mut outputs = HashSet::new();
    let keep = |(at, (source, _)): (usize, (Source, Observation))| {
        let (last_at, seen) = &last[&source.identity()];
        let is_kept = match source {
            Source::Output(_) => outputs.insert(source.identity()),
            Source::Parameter(_) => at == *last_at,
        };
        is_kept.then(|| (source, seen.clone()))
    };
    gradients.into_iter().enumerate().filter_map(keep).collect()
}
