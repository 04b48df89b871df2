//! The library's recorder, as a Python class.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyList;
use samerun::launch::Config;
use samerun::log::{Microbatch, Number, Phase, Role, Samples, Shape, Step};
use samerun::record::{self, Facts, KernelUse, Place, Reader, Subject};

use crate::memory::{self, Found};
use crate::tensor::{Observation, Places, Rows, phase_and_role};
use crate::{locked, to_python};

/// The name of a tensor that the metrics describe, and what they make of it.
type Measured<'a> = (&'a str, Option<Subject>);

fn subject_of(phase: Phase, role: &Role) -> Option<Subject> {
    record::Recorder::subject_of(role).filter(|_| phase == Phase::Optimizer)
}

/// No lock is held while Python code runs, so threads with and without the GIL cannot block each other for good.
#[pyclass(frozen)]
pub struct Recorder {
    /// Locked, since autograd calls hooks from threads of its own.
    pub inner: Mutex<record::Recorder>,
    /// A `tensors.indirect.IndirectReader`, for the tensors that cannot be read as they are.
    indirect_reader: Mutex<Option<Py<PyAny>>>,
    /// Whether even the others must take it.
    is_always_indirect: AtomicBool,
}

impl Recorder {
    /// `None` for a tensor that cannot be read, which the indirect reader has then noted.
    pub fn observe_one(&self, tensor: &Bound<PyAny>) -> PyResult<Option<record::Observation>> {
        let found = if self.is_always_indirect.load(Ordering::Relaxed) { None } else { Found::of(tensor)? };
        match self.read_one(tensor.py(), found, ("", None))? {
            Some(observation) => Ok(Some(observation)),
            None => self.read_indirectly(tensor, ("", None), false),
        }
    }

    pub fn observe_unmeasured(&self, tensors: &[Bound<PyAny>]) -> PyResult<Vec<Option<record::Observation>>> {
        self.observe_many(tensors, |_| ("", None))
    }

    fn observe_many<'a>(
        &self,
        tensors: &[Bound<PyAny>],
        measured: impl Fn(usize) -> Measured<'a> + Sync,
    ) -> PyResult<Vec<Option<record::Observation>>> {
        let Some(py) = tensors.first().map(Bound::py) else { return Ok(Vec::new()) };
        let mut observations = match self.is_always_indirect.load(Ordering::Relaxed) {
            true => vec![None; tensors.len()],
            false => self.read_all(py, &self.find(py, tensors)?, &measured)?,
        };
        for (index, observation) in observations.iter_mut().enumerate().filter(|(_, seen)| seen.is_none()) {
            *observation = self.read_indirectly(&tensors[index], measured(index), true)?;
        }
        Ok(observations)
    }

    fn read_list(
        &self,
        places: &Places,
        tensors: &[Bound<PyAny>],
    ) -> PyResult<Vec<Option<record::Observation>>> {
        if places.0.len() != tensors.len() {
            return Err(to_python(anyhow::anyhow!(
                "internal error, please report it: a tensor has no place"
            )));
        }
        self.observe_many(tensors, |index| {
            let (name, phase, role) = &places.0[index];
            (name.as_str(), subject_of(*phase, role))
        })
    }

    fn add_all(&self, places: &Places, observations: impl IntoIterator<Item = Option<record::Observation>>) {
        let mut recorder = locked(&self.inner);
        for ((name, phase, role), observation) in places.0.iter().zip(observations) {
            if let Some(observation) = observation {
                let place = Place { name, phase: *phase, role, microbatch: None };
                recorder.add(place, observation, subject_of(*phase, role));
            }
        }
    }

    fn read_indirectly(
        &self,
        tensor: &Bound<PyAny>,
        (name, subject): Measured,
        is_listed: bool,
    ) -> PyResult<Option<record::Observation>> {
        let (py, is_update) = (tensor.py(), subject.map(|subject| subject == Subject::Update));
        let seen = self
            .indirect_reader(py)?
            .call_method1(intern!(py, "read"), (tensor, name, is_update, is_listed))?;
        Ok(seen.extract::<Option<Bound<Observation>>>()?.map(|seen| seen.get().0.clone()))
    }

    /// Wrappers such as DTensor are opened all at once, so that their shards still share launches.
    fn find(&self, py: Python, tensors: &[Bound<PyAny>]) -> PyResult<Vec<Option<Found>>> {
        if tensors.iter().try_fold(true, |all, tensor| memory::is_plain(tensor).map(|plain| all && plain))? {
            return tensors.iter().map(Found::of).collect();
        }
        let opened = self.indirect_reader(py)?.call_method1(intern!(py, "unwrap"), (tensors,))?;
        opened.cast::<PyList>()?.iter().map(|tensor| Found::of(&tensor)).collect()
    }

    fn read_one(
        &self,
        py: Python,
        tensor: Option<Found>,
        (name, subject): Measured,
    ) -> PyResult<Option<record::Observation>> {
        let Some(tensor) = tensor else { return Ok(None) };
        let mut observation = None;
        self.with_gil_if_quick(py, tensor.is_quick(), |recorder| {
            let followed = recorder.followed(name, subject);
            memory::read_all(&mut recorder.reader, [(&tensor, followed, &mut observation)])
        })?;
        Ok(observation)
    }

    fn read_all<'a>(
        &self,
        py: Python,
        tensors: &[Option<Found>],
        measured: &(impl Fn(usize) -> Measured<'a> + Sync),
    ) -> PyResult<Vec<Option<record::Observation>>> {
        let mut observations = vec![None; tensors.len()];
        self.with_gil_if_quick(py, tensors.iter().flatten().all(Found::is_quick), |recorder| {
            let with_places = tensors.iter().zip(&mut observations).enumerate();
            let requests = with_places.filter_map(|(index, (found, observation))| {
                let (name, subject) = measured(index);
                Some((found.as_ref()?, recorder.followed(name, subject), observation))
            });
            let requests: Vec<_> = requests.collect();
            memory::read_all(&mut recorder.reader, requests)
        })?;
        Ok(observations)
    }

    fn with_gil_if_quick(
        &self,
        py: Python,
        is_quick: bool,
        action: impl FnOnce(&mut record::Recorder) -> Result<()> + Send,
    ) -> PyResult<()> {
        if is_quick { action(&mut locked(&self.inner)).map_err(to_python) } else { self.detached(py, action) }
    }

    fn indirect_reader<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let indirect_reader =
            locked(&self.indirect_reader).as_ref().map(|indirect_reader| indirect_reader.bind(py).clone());
        indirect_reader.context("the recording has ended").map_err(to_python)
    }

    fn detached<T: Send>(
        &self,
        py: Python,
        action: impl FnOnce(&mut record::Recorder) -> Result<T> + Send,
    ) -> PyResult<T> {
        py.detach(|| action(&mut locked(&self.inner))).map_err(to_python)
    }

    pub fn complete(&self, step: &EndedStep, facts: LateFacts) -> Result<Step> {
        let mut step =
            locked(&step.0).take().context("internal error, please report it: a step ended twice")?;
        step.facts = facts.try_into()?;
        locked(&self.inner).complete(step)
    }
}

#[pymethods]
impl Recorder {
    #[new]
    fn new(config: &str, indirect_reader: Py<PyAny>) -> PyResult<Self> {
        let config: Config = serde_json::from_str(config).map_err(|error| to_python(error.into()))?;
        let mut recorder = record::Recorder::new(config.recording.groups, config.health);
        recorder.reader = Reader::new(KernelUse::from_environment().map_err(to_python)?);
        Ok(Self {
            inner: Mutex::new(recorder),
            indirect_reader: Mutex::new(Some(indirect_reader)),
            is_always_indirect: false.into(),
        })
    }

    /// Frees what it has on GPUs, and lets go of the indirect reader, which the garbage collector cannot see in here.
    fn close(&self, py: Python) {
        let indirect_reader = locked(&self.indirect_reader).take();
        drop(indirect_reader);
        py.detach(|| locked(&self.inner).reader = Reader::new(KernelUse::Never));
    }

    fn always_read_indirectly(&self) {
        self.is_always_indirect.store(true, Ordering::Relaxed);
    }

    fn use_threads(&self, count: usize) {
        locked(&self.inner).reader.threads = count;
    }

    fn suggest_group(&self, path: &str, group: &str) {
        locked(&self.inner).suggest_group(path, group);
    }

    fn observe(&self, tensor: &Bound<PyAny>) -> PyResult<Option<Observation>> {
        Ok(self.observe_one(tensor)?.map(Observation))
    }

    fn observe_all(&self, tensors: Vec<Bound<PyAny>>) -> PyResult<Vec<Option<Observation>>> {
        let observations = self.observe_unmeasured(&tensors)?;
        Ok(observations.into_iter().map(|seen| seen.map(Observation)).collect())
    }

    /// `None` unless each row can be read as it is.
    fn observe_rows(&self, tensor: &Bound<PyAny>) -> PyResult<Option<Rows>> {
        let Some(found) = Found::of(tensor)? else { return Ok(None) };
        let rows = self.read_all(tensor.py(), &found.rows(tensor.py()), &|_| ("", None))?;
        Ok(rows.into_iter().collect::<Option<_>>().map(Rows))
    }

    /// For the indirect reader: `None` unless the tensor can be read as it is.
    #[pyo3(signature = (tensor, name="", is_update=None))]
    fn try_read(
        &self,
        tensor: &Bound<PyAny>,
        name: &str,
        is_update: Option<bool>,
    ) -> PyResult<Option<Observation>> {
        let subject = is_update.map(|is_update| if is_update { Subject::Update } else { Subject::Gradient });
        Ok(self.read_one(tensor.py(), Found::of(tensor)?, (name, subject))?.map(Observation))
    }

    /// Keeps parameters as the start of their first update, without adding them to the step.
    fn remember(&self, names: Vec<String>, parameters: Vec<Bound<PyAny>>) -> PyResult<()> {
        self.observe_many(&parameters, |index| (&names[index], Some(Subject::Update))).map(drop)
    }

    /// For what belongs to no microbatch.
    fn add(&self, name: &str, phase: &str, role: &str, observation: &Observation) -> PyResult<()> {
        let (phase, role) = phase_and_role(phase, role)?;
        locked(&self.inner).add(
            Place { name, phase, role: &role, microbatch: None },
            observation.0.clone(),
            None,
        );
        Ok(())
    }

    /// Reads and adds a whole list of such tensors.
    fn record(&self, places: &Places, tensors: Vec<Bound<PyAny>>) -> PyResult<()> {
        self.add_all(places, self.read_list(places, &tensors)?);
        Ok(())
    }

    /// The first half of `record`, for a list whose turn in the step has not come.
    fn read(&self, places: &Places, tensors: Vec<Bound<PyAny>>) -> PyResult<Vec<Option<Observation>>> {
        Ok(self.read_list(places, &tensors)?.into_iter().map(|seen| seen.map(Observation)).collect())
    }

    fn add_read(&self, places: &Places, observations: Vec<Option<Bound<Observation>>>) {
        self.add_all(places, observations.iter().map(|seen| Some(seen.as_ref()?.get().0.clone())));
    }

    fn end_step(&self, py: Python, number: u64) -> PyResult<EndedStep> {
        let step = self.detached(py, |recorder| recorder.end_step(number))?;
        Ok(EndedStep(Mutex::new(Some(step))))
    }

    /// With `must_wait`, the answer is always yes.
    fn has_arrived(&self, py: Python, step: &EndedStep, must_wait: bool) -> PyResult<bool> {
        let Some(round) = locked(&step.0).as_ref().map(record::EndedStep::round) else { return Ok(true) };
        self.detached(py, |recorder| {
            if must_wait {
                recorder.reader.wait_for(round)?;
            }
            recorder.reader.has_arrived(round)
        })
    }

    /// Waits for all that has been read so far, in the middle of a step.
    fn catch_up(&self, py: Python) -> PyResult<()> {
        self.detached(py, |recorder| recorder.reader.send().and_then(|round| recorder.reader.wait_for(round)))
    }

    fn take_warnings(&self) -> Vec<String> {
        locked(&self.inner).reader.take_warnings()
    }

    /// The launches, the transfers and the waits so far.
    fn traffic(&self) -> (u64, u64, u64) {
        let traffic = locked(&self.inner).reader.traffic();
        (traffic.launches, traffic.transfers, traffic.waits)
    }

    /// The bytes that the kernel has read so far, and those of them that took its careful loop.
    fn bytes_read(&self) -> (u64, u64) {
        let traffic = locked(&self.inner).reader.traffic();
        (traffic.bytes, traffic.careful_bytes)
    }
}

#[pyclass(frozen)]
pub struct EndedStep(Mutex<Option<record::EndedStep>>);

/// An `_outbox.Facts`, whose numbers have all arrived.
#[derive(FromPyObject)]
pub struct LateFacts {
    settings: Vec<(String, String)>,
    microbatches: Vec<LateMicrobatch>,
    metrics: Vec<(String, f64)>,
    /// The rest are JSON.
    guarded: Option<String>,
    tokens: Option<String>,
    sampler: Option<String>,
    context: Option<String>,
}

#[derive(FromPyObject)]
struct LateMicrobatch {
    loss: Option<f64>,
    samples: Option<u64>,
    tokens: Option<u64>,
    loss_tokens: Option<u64>,
    weight: Option<f64>,
    inputs: Vec<(String, Shape, u64)>,
}

impl TryFrom<LateFacts> for Facts {
    type Error = serde_json::Error;

    fn try_from(
        LateFacts { settings, microbatches, metrics, guarded, tokens, sampler, context }: LateFacts,
    ) -> Result<Self, Self::Error> {
        let convert = |LateMicrobatch { loss, samples, tokens, loss_tokens, weight, inputs }| Microbatch {
            inputs: inputs.into_iter().map(|(input, shape, sum)| Samples { input, shape, sum }).collect(),
            loss: loss.map(Number),
            samples,
            tokens,
            loss_tokens,
            weight: weight.map(Number),
        };
        Ok(Self {
            settings,
            microbatches: microbatches.into_iter().map(convert).collect(),
            metrics,
            gradient_scale: None,
            guarded: guarded.as_deref().map(serde_json::from_str).transpose()?,
            tokens: tokens.as_deref().map(serde_json::from_str).transpose()?,
            sampler: sampler.as_deref().map(serde_json::from_str).transpose()?,
            context: context.as_deref().map(serde_json::from_str).transpose()?.unwrap_or_default(),
        })
    }
}
