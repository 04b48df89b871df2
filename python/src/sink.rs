//! Where a script's steps go: to `samerun record`, or to a log and a comparison in this process.

use std::path::PathBuf;
use std::sync::Mutex;

use anyhow::{Result, anyhow, bail};
use pyo3::prelude::*;
use samerun::launch::Config;
use samerun::launch::link::{Link, Welcome};
use samerun::log::{Ending, Step, to_settings};
use samerun::report::Report;
use samerun::session::{Plan, Session};

use crate::recorder::{EndedStep, LateFacts, Recorder};
use crate::request::{Comparing, Process};
use crate::{Rendered, locked, render, to_python};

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
        py.detach(|| action(&mut locked(&self.0))).map_err(to_python)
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

    /// Returns the two numbers of a [`Welcome`].
    fn start(&self, py: Python, process: &str, config: &str) -> PyResult<(u64, u64)> {
        self.with(py, |state| {
            let mut header = Process::parse(process)?;
            let (started, welcome) = match state {
                State::Invited(folder) => Link::connect(folder, &header)
                    .map(|(link, welcome)| (State::Linked(link.into()), welcome))?,
                State::Planned(plan) => {
                    let config: Config = serde_json::from_str(config)?;
                    header.config = to_settings(&config)?;
                    let session = plan.start(&header, &config.recording)?;
                    let steps_that_cannot_stop = if session.may_stop() { 0 } else { u64::MAX };
                    (State::Local(session.into()), Welcome { last_step: 0, steps_that_cannot_stop })
                }
                _ => bail!("the recording has started already"),
            };
            *state = started;
            Ok((welcome.last_step, welcome.steps_that_cannot_stop))
        })
    }

    /// Takes a step that has arrived, and returns whether the run should go on.
    fn push(
        &self,
        py: Python,
        recorder: &Recorder,
        step: &EndedStep,
        facts: LateFacts,
        milliseconds: Option<f32>,
    ) -> PyResult<bool> {
        self.with(py, |state| {
            let step = Step { milliseconds, ..recorder.complete(step, facts)? };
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
