//! Where a script's steps go: to `samerun record`, or to a log and a comparison in this process.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use anyhow::{Result, anyhow, bail};
use pyo3::prelude::*;
use samerun::launch::link::Link;
use samerun::launch::{Config, Outline, Welcome};
use samerun::log::{Ending, Step, Unseen, to_settings};
use samerun::report::Report;
use samerun::session::{Plan, Session};

use crate::recorder::{EndedStep, LateFacts, Recorder};
use crate::request::{Comparing, Process};
use crate::{Rendered, locked, render, to_python};

#[pyclass(frozen)]
pub struct Sink {
    state: Arc<Mutex<State>>,
    reference: Option<PathBuf>,
}

enum State {
    Invited(PathBuf),
    Linked(Box<Link>),
    Planned(Plan),
    Local(Box<Session>),
    Finished,
}

impl State {
    /// Tells `samerun record` how this process has ended. If that fails, it takes the process for dead.
    fn finish_with_status(&mut self, status: i32) {
        if let Self::Linked(link) = std::mem::replace(self, Self::Finished) {
            let failed = || Ending::failed(format!("the script exited with code {status}"));
            _ = link.finish(&if status == 0 { Ending::FINISHED } else { failed() });
        }
    }
}

impl Sink {
    fn new(state: State, reference: Option<PathBuf>) -> Self {
        Self { state: Arc::new(Mutex::new(state)), reference }
    }

    fn with<T: Send>(&self, py: Python, action: impl FnOnce(&mut State) -> Result<T> + Send) -> PyResult<T> {
        py.detach(|| action(&mut locked(&self.state))).map_err(to_python)
    }
}

#[pymethods]
impl Sink {
    /// Sends the steps to the `samerun record` that listens in `folder`.
    #[staticmethod]
    fn launched(folder: PathBuf, reference: Option<PathBuf>) -> Self {
        Self::new(State::Invited(folder), reference)
    }

    /// Keeps the steps in this process. Also returns the settings to start from, which are the reference's.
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
            compare: compare.clone(),
            guards: None,
            options: Comparing::parse(options).map_err(to_python)?,
        };
        let config = || Ok(serde_json::to_string(&Config::from_reference(plan.check()?.as_ref())?)?);
        let config = config().map_err(to_python)?;
        Ok((Self::new(State::Planned(plan), compare), config))
    }

    /// The [`Outline`] of this rank's reference as JSON, which is known before the first step.
    fn reference(&self, rank: u32) -> PyResult<Option<String>> {
        let outline = |set: &PathBuf| Ok(serde_json::to_string(&Outline::read(set, rank)?)?);
        self.reference.as_ref().map(outline).transpose().map_err(to_python)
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
                    let steps_that_cannot_stop = if plan.may_stop() { 0 } else { u64::MAX };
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

    fn gap(&self, py: Python, code: &str, subject: Option<String>) -> PyResult<()> {
        self.with(py, |state| {
            let unseen = Unseen { code: serde_json::from_value(code.into())?, subject };
            match state {
                State::Linked(link) => link.gap(&unseen),
                State::Local(session) => session.gap(&unseen),
                _ => Ok(()),
            }
        })
    }

    /// Says that the process has finished, if it is killed before another step.
    fn rest(&self) {
        if let State::Linked(link) = &mut *locked(&self.state) {
            _ = link.rest();
        }
    }

    /// Finishes once the exit status is known, which a shell around the script may hide from `samerun record`.
    fn finish_at_exit(&self) {
        let (is_linked, state) = (matches!(*locked(&self.state), State::Linked(_)), self.state.clone());
        if is_linked {
            crate::exit::with_exit_status(move |status| locked(&state).finish_with_status(status));
        }
    }

    fn finish_with_status(&self, py: Python, status: i32) {
        py.detach(|| locked(&self.state).finish_with_status(status));
    }

    /// Returns the report, unless `samerun record` gives it.
    fn finish(&self, py: Python, failure: Option<String>) -> PyResult<Option<Rendered>> {
        self.with(py, |state| {
            Ok(match std::mem::replace(state, State::Finished) {
                State::Linked(link) => link.finish(&failure.map_or(Ending::FINISHED, Ending::failed)).map(|()| None)?,
                State::Local(session) => Some(Report::of_run(&session.finish(failure.map(|failure| anyhow!(failure).into())))),
                State::Planned(_) => {
                    let silence = "no optimizer step was taken, so there is nothing to record; train inside the with block";
                    Some(Report::of_error(anyhow!(failure.unwrap_or(silence.into()))))
                }
                State::Invited(_) | State::Finished => None,
            })
        })
        .map(|report| report.map(render))
    }
}
