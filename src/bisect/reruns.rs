//! Asks for runs, names their logs, and compares them.

use std::num::NonZeroU64;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{Bisection, Search};
use crate::compare::{Comparison, Options, compare_sets};
use crate::log::{Reader, Step, ranks};
use crate::record::Recording;
use crate::session::Plan;
use crate::verdict::StepRange;

/// Runs are this long at first, and this many times longer on each further round, so that an early
/// difference does not wait for a whole reference.
const HORIZON: u64 = 16;
/// Up to here every step is a check step.
const DETAILED_STEPS: u64 = 256;

/// One run that a bisection wants.
pub struct Request {
    /// The log to write, and the reference whose first divergence ends the run.
    pub plan: Plan,
    /// Stop after this many steps, if the workload has more.
    pub most_steps: NonZeroU64,
    pub recording: Recording,
    /// Write this down of one step, beside the log.
    pub trace: Option<(Traced, u64)>,
}

/// What is too slow or too bulky to record in every step.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Traced {
    Operators,
    /// The lines that move a global generator.
    Draws,
    /// One number for each position of each sample in each output.
    Rows,
}

/// Where the trace of the run with this log goes. Each rank adds its number as to a log.
pub fn trace_path(log: &Path) -> PathBuf {
    log.with_extension("trace")
}

pub(super) fn read_trace<Line: DeserializeOwned>(log: &Path, rank: u32) -> Result<Vec<Line>> {
    let path = ranks::path(&trace_path(log), rank);
    let lines = crate::text::read(&path)?.lines().map(serde_json::from_str).collect::<Result<_, _>>();
    lines.with_context(|| format!("{} is malformed", path.display()))
}

/// A workload that can be run again and again.
pub trait Runner {
    /// An error means that the run failed, not that it differed.
    fn run(&self, request: &Request) -> Result<()>;
}

/// The runs of one bisection.
pub struct Reruns<'a> {
    folder: PathBuf,
    runs: u32,
    progress: &'a dyn Fn(&str),
    /// What counts as a difference.
    pub options: Options,
    /// How far the user wants it to look.
    pub most_steps: u64,
}

/// How to run a workload once.
#[derive(Clone, Copy)]
pub(super) struct Trial<'a> {
    pub label: &'a str,
    pub steps: u64,
    pub against: Option<&'a Path>,
    pub trace: Option<(Traced, u64)>,
}

impl<'a> Trial<'a> {
    pub fn new(label: &'a str, steps: u64) -> Self {
        Self { label, steps, against: None, trace: None }
    }

    /// It ends with the traced step, which it numbers as `earlier_log` does.
    pub fn tracing(label: &'a str, what: Traced, step: u64, earlier_log: &Path) -> Result<Self> {
        Ok(Self { trace: Some((what, step)), ..Self::new(label, steps_to(earlier_log, step)?) })
    }

    pub fn against(self, reference: &'a Path) -> Self {
        Self { against: Some(reference), ..self }
    }
}

impl<'a> Reruns<'a> {
    /// Keeps its logs in a new folder inside `parent`.
    pub fn new(parent: &Path, options: Options, progress: &'a dyn Fn(&str)) -> Result<Self> {
        let folder = std::fs::create_dir_all(parent)
            .and_then(|()| tempfile::Builder::new().prefix("samerun-bisect-").tempdir_in(parent));
        let folder = folder.with_context(|| {
            format!("cannot make a folder in {}; choose another with --logs", parent.display())
        })?;
        Ok(Self {
            folder: std::path::absolute(folder.keep())?,
            runs: 0,
            progress,
            options,
            most_steps: u64::MAX,
        })
    }

    /// Returns the run's log.
    pub(super) fn run(&mut self, runner: &dyn Runner, trial: Trial) -> Result<PathBuf> {
        self.runs += 1;
        (self.progress)(&format!("Run {}: {} (steps: at most {})", self.runs, trial.label, trial.steps));
        let name: String = trial
            .label
            .chars()
            .take(60)
            .map(|letter| if letter.is_alphanumeric() { letter } else { '-' })
            .collect();
        let log = self.folder.join(format!("{:02}-{name}.jsonl", self.runs));
        let mut recording = Recording::default();
        if trial.steps <= DETAILED_STEPS {
            recording.check_frequency = NonZeroU64::MIN;
        }
        let plan = Plan {
            generate: Some(log.clone()),
            compare: trial.against.map(PathBuf::from),
            options: self.options.clone(),
            ..Plan::default()
        };
        let most_steps = NonZeroU64::new(trial.steps).unwrap_or(NonZeroU64::MIN);
        let ran = runner.run(&Request { plan, most_steps, recording, trace: trial.trace });
        ran.with_context(|| format!("run {} ({}) failed", self.runs, trial.label))?;
        Ok(log)
    }

    /// Compares two of its logs, up to step `last` if given.
    pub(super) fn compare(&self, reference: &Path, run: &Path, last: Option<u64>) -> Result<Comparison> {
        let options = Options { steps: StepRange { first: None, last }, ..self.options.clone() };
        compare_sets((reference, Reader::open(reference)?), (run, Reader::open(run)?), &options)
    }

    /// The lengths of the rounds.
    pub(super) fn horizons(&self) -> impl Iterator<Item = u64> + use<> {
        let most = self.most_steps;
        std::iter::successors(Some(HORIZON.min(most)), move |&steps| {
            (steps < most).then(|| steps.saturating_mul(HORIZON).min(most))
        })
    }

    pub(super) fn conclude(&self, comparison: Comparison, search: Search) -> Bisection {
        Bisection { comparison, logs: self.folder.clone(), runs: self.runs, search }
    }
}

impl Drop for Reruns<'_> {
    /// Removes the folder only if it is empty.
    fn drop(&mut self) {
        _ = std::fs::remove_dir(&self.folder);
    }
}

/// Whether a round that compared this much has seen the whole workload.
pub(super) fn is_whole(comparison: &Comparison, horizon: u64) -> bool {
    comparison.steps_compared < horizon
}

/// How many steps a run of this workload takes to reach step `number`, which a resume makes fewer.
pub(super) fn steps_to(log: &Path, number: u64) -> Result<u64> {
    let first = Reader::open(log)?.next_step()?.map_or(0, |step| step.number);
    Ok((number + 1).saturating_sub(first.max(1)).max(1))
}

/// One rank's step `number`, or its first training step.
pub(super) fn read_step(set: &Path, rank: u32, number: Option<u64>) -> Result<Step> {
    let mut reader = Reader::open(&ranks::path(set, rank))?;
    while let Some(step) = reader.next_step()? {
        if number.map_or(step.number > 0, |number| step.number == number) {
            return Ok(step);
        }
    }
    anyhow::bail!("{} ends before the step that differs", reader.name())
}
