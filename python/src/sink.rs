//! Where a script's steps go: to `samerun record`, or to a log and a comparison in this process.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use pyo3::prelude::*;
use samerun::health::Guards;
use samerun::launch::link::Invitation;
use samerun::launch::{Config, Outline};
use samerun::log::{Reader, Step, Unseen};
use samerun::report::Report;
use samerun::session::Plan;

use crate::recorder::{EndedStep, LateFacts, Recorder};
use crate::request::{Comparing, Process};
use crate::route::{Route, Target};
use crate::twins::Twins;
use crate::{Rendered, locked, render, to_python};

#[pyclass(frozen)]
pub struct Sink {
    route: Arc<Mutex<Route>>,
    reference: Option<PathBuf>,
    keeps_log: bool,
}

impl Sink {
    fn new(target: Target, reference: Option<PathBuf>) -> Self {
        let keeps_log = match &target {
            Target::Launcher(invitation) => invitation.keeps_log,
            Target::Here(plan) => plan.generate.is_some(),
        };
        Self { keeps_log, route: Arc::new(Mutex::new(Route::new(target))), reference }
    }

    fn with<T: Send>(&self, py: Python, action: impl FnOnce(&mut Route) -> Result<T> + Send) -> PyResult<T> {
        py.detach(|| action(&mut locked(&self.route))).map_err(to_python)
    }
}

#[pymethods]
impl Sink {
    /// Sends the steps to the `samerun record` that has given this invitation.
    #[staticmethod]
    fn launched(invitation: &str) -> PyResult<Self> {
        let invitation: Invitation =
            serde_json::from_str(invitation).map_err(|error| to_python(error.into()))?;
        let reference = invitation.reference.clone().map(PathBuf::from);
        Ok(Self::new(Target::Launcher(invitation), reference))
    }

    /// Keeps the steps in this process. Also returns the settings to start from, which are the reference's.
    #[staticmethod]
    #[pyo3(signature = (generate, force, compare, options, twins=None, guard=false, checks_sampler=false))]
    fn local(
        generate: Option<PathBuf>,
        force: bool,
        compare: Option<PathBuf>,
        options: &str,
        twins: Option<&Twins>,
        guard: bool,
        checks_sampler: bool,
    ) -> PyResult<(Self, String)> {
        let options = Comparing::parse(options).map_err(to_python)?;
        let plan = Plan {
            generate,
            force,
            compare: compare.clone(),
            twins: twins.map(|twins| twins.0.twins.clone()),
            guards: (guard || checks_sampler).then_some(Guards::DEFAULT),
            announce: (guard && options.keep_going)
                .then_some(|fault| eprintln!("samerun: {}", Report::notice(fault))),
            options,
            ..Plan::default()
        };
        let config = || Ok(serde_json::to_string(&Config::from_reference(plan.check()?.as_ref())?)?);
        let config = config().map_err(to_python)?;
        Ok((Self::new(Target::Here(plan), compare), config))
    }

    /// Returns the `config` with what the user has `asked` for, and what to say before the run starts.
    fn settle(&self, config: &str, asked: &str, by_token: bool) -> PyResult<(String, Option<String>)> {
        let settle = || {
            let mut config: Config = serde_json::from_str(config)?;
            config.settle(serde_json::from_str(asked)?, by_token, self.reference.is_some())?;
            Ok((serde_json::to_string(&config)?, config.widening.widen.map(Report::widening_notice)))
        };
        settle().map_err(to_python)
    }

    /// The [`Outline`] of the reference as JSON, unless there is none or the run's own log is kept.
    fn outline(&self) -> PyResult<Option<String>> {
        let outline = |set: &PathBuf| Ok(serde_json::to_string(&Outline::read(set)?)?);
        let is_light = |set: &PathBuf| Reader::open(set).is_ok_and(|log| log.header().sampling().light);
        self.reference
            .as_ref()
            .filter(|set| !self.keeps_log && !is_light(set))
            .map(outline)
            .transpose()
            .map_err(to_python)
    }

    /// Whether a log or a comparison takes the steps, and not only a guard.
    fn takes_steps(&self) -> bool {
        self.keeps_log || self.reference.is_some()
    }

    /// A name for the run, which the ranks may agree on.
    fn run_name(&self) -> String {
        locked(&self.route).run_name()
    }

    /// The rank and the world size that a launcher inside the command has given this process.
    fn given_rank(&self) -> Option<[u32; 2]> {
        locked(&self.route).given_rank()
    }

    fn start(&self, py: Python, process: &str, config: &str) -> PyResult<()> {
        self.with(py, |route| route.start(Process::parse(process)?, serde_json::from_str(config)?))
    }

    /// Takes a step that has arrived, and returns whether the run should go on. Steps count from 0 in each process.
    fn push(
        &self,
        py: Python,
        recorder: &Recorder,
        step: &EndedStep,
        facts: LateFacts,
        milliseconds: Option<f32>,
    ) -> PyResult<bool> {
        self.with(py, |route| route.push(Step { milliseconds, ..recorder.complete(step, facts)? }))
    }

    /// What is added to the numbers of this process's steps. It is 0 until step 0 has been pushed.
    fn resumed_from(&self, py: Python) -> PyResult<u64> {
        self.with(py, |route| Ok(route.resumed_from()))
    }

    /// Whether this step of the process can stop it.
    fn may_stop_at(&self, py: Python, step: u64) -> PyResult<bool> {
        self.with(py, |route| Ok(route.may_stop_at(step)))
    }

    fn gap(&self, py: Python, code: &str, subject: Option<String>) -> PyResult<()> {
        self.with(py, |route| route.gap(Unseen { code: serde_json::from_value(code.into())?, subject }))
    }

    /// Says that the process has finished, if it is killed before another step.
    fn rest(&self, py: Python) {
        py.detach(|| locked(&self.route).rest());
    }

    /// Ends the recording, and lets the job train on.
    fn give_up(&self, py: Python, reason: &str) {
        py.detach(|| locked(&self.route).give_up(reason));
    }

    /// For a forked child, which must leave its parent's log and connection alone.
    fn disown(&self) {
        // A thread of the parent may have held the lock, and that thread is gone.
        if let Ok(mut route) = self.route.try_lock() {
            route.disown();
        }
    }

    /// Finishes once the exit status is known, which a shell around the script may hide from `samerun record`.
    fn finish_at_exit(&self) {
        let (is_linked, route) = (locked(&self.route).is_linked(), self.route.clone());
        if is_linked {
            crate::exit::with_exit_status(move |status| locked(&route).finish_with_status(status));
        }
    }

    fn finish_with_status(&self, py: Python, status: i32) {
        py.detach(|| locked(&self.route).finish_with_status(status));
    }

    /// Returns the report, unless `samerun record` gives it. A run that `left_early` may be short of its end.
    #[pyo3(signature = (failure, left_early=false))]
    fn finish(&self, py: Python, failure: Option<String>, left_early: bool) -> Option<Rendered> {
        py.detach(|| locked(&self.route).finish(failure, left_early)).map(render)
    }
}
