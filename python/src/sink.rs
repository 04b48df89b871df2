//! Where a script's steps go: to `samerun record`, or to a log and a comparison in this process.

use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use anyhow::{Result, anyhow, bail};
use pyo3::prelude::*;
use samerun::launch::Config;
use samerun::launch::link::Link;
use samerun::log::{Ending, Step, to_settings};
use samerun::report::Report;
use samerun::session::{Plan, Session};

use crate::recorder::Recorder;
use crate::request::{Comparing, Process};
use crate::{Rendered, render, to_python};

#[pyclass(frozen)]
pub struct Sink(Mutex<State>);

enum State {
    Invited(PathBuf),
    Linked(Box<Link>),
    Planned(Plan),
    Local(Box<Session>),
    Finished,
}

impl Sink {
    fn with<T: Send>(&self, py: Python, action: impl FnOnce(&mut State) -> Result<T> + Send) -> PyResult<T> {
        py.detach(|| action(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))).map_err(to_python)
    }
}

#[pymethods]
impl Sink {
    /// To the `samerun record` that listens in `folder`.
    #[staticmethod]
    fn launched(folder: PathBuf) -> Self {
        Self(Mutex::new(State::Invited(folder)))
    }

    /// In this process. Also returns the settings to start from, which are the reference's.
    #[staticmethod]
    fn local(
        generate: Option<PathBuf>,
        force: bool,
        compare: Option<PathBuf>,
        options: &str,
    ) -> PyResult<(Self, String)> {
        let plan = Plan {
            generate,
            force,
            compare,
            guards: None,
            options: Comparing::parse(options).map_err(to_python)?,
        };
        let config = || Ok(serde_json::to_string(&Config::from_reference(plan.check()?.as_ref())?)?);
        let config = config().map_err(to_python)?;
        Ok((Self(Mutex::new(State::Planned(plan))), config))
    }

    /// Returns the last step that an earlier process of this run took, or 0.
    fn start(&self, py: Python, process: &str, config: &str) -> PyResult<u64> {
        self.with(py, |state| {
            let mut header = Process::parse(process)?;
            let (started, last_step) = match state {
                State::Invited(folder) => {
                    Link::connect(folder, &header).map(|(link, last)| (State::Linked(link.into()), last))?
                }
                State::Planned(plan) => {
                    let config: Config = serde_json::from_str(config)?;
                    header.config = to_settings(&config)?;
                    (State::Local(plan.start(&header, &config.recording)?.into()), 0)
                }
                _ => bail!("the recording has started already"),
            };
            *state = started;
            Ok(last_step)
        })
    }

    /// Takes the recorder's finished step, and returns whether the run should go on.
    fn push(
        &self,
        py: Python,
        recorder: &Recorder,
        number: u64,
        milliseconds: Option<f32>,
    ) -> PyResult<bool> {
        self.with(py, |state| {
            let step = Step { milliseconds, ..recorder.finish_step(number)? };
            match state {
                State::Linked(link) => link.push(&step),
                State::Local(session) => session.push(&step),
                _ => Ok(false),
            }
        })
    }

    fn note(&self, py: Python, text: &str) -> PyResult<()> {
        self.with(py, |state| match state {
            State::Linked(link) => link.note(text),
            State::Local(session) => session.note(text),
            _ => Ok(()),
        })
    }

    /// Returns the report, unless `samerun record` gives it.
    fn finish(&self, py: Python, failure: Option<String>) -> PyResult<Option<Rendered>> {
        self.with(py, |state| {
            Ok(match std::mem::replace(state, State::Finished) {
                State::Linked(link) => link.finish(&failure.map_or(Ending::FINISHED, Ending::failed)).map(|()| None)?,
                State::Local(session) => Some(Report::of_run(session.finish(failure.map_or(Ok(()), |failure| Err(anyhow!(failure)))))),
                State::Planned(_) => {
                    let silence = "no optimizer step was taken, so there is nothing to record; train inside the with block";
                    Some(Report::failed(&anyhow!(failure.unwrap_or(silence.into()))))
                }
                State::Invited(_) | State::Finished => None,
            })
        })
        .map(|report| report.map(render))
    }
}
