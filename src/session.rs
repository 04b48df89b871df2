//! Sends a live run's steps to a new log, to a comparison, or to both.

use std::path::PathBuf;

use anyhow::{Result, anyhow, ensure};

use crate::compare::{Comparison, Findings, Options, Progress, Verdict};
use crate::health::{Guards, Monitor};
use crate::log::{Ending, Header, Outcome, Reader, Step, Writer, ranks};
use crate::record::{CheckSchedule, Recording};

/// What to do with a run's steps.
#[derive(Clone)]
pub struct Plan {
    /// The new log, or the set of them.
    pub generate: Option<PathBuf>,
    /// Whether it may replace an existing one.
    pub force: bool,
    /// The reference, or the set of them.
    pub compare: Option<PathBuf>,
    /// How to compare with it.
    pub options: Options,
    /// Whether to watch the run's health, and by which limits.
    pub guards: Option<Guards>,
}

/// A run in progress.
pub struct Session {
    writer: Option<Writer>,
    comparison: Option<Comparison>,
    monitor: Option<Monitor>,
    schedule: CheckSchedule,
    notes: Vec<String>,
    summary: RunSummary,
    stopped_at_divergence: bool,
}

/// What became of a run.
#[derive(Default)]
pub struct RunSummary {
    /// Training steps taken.
    pub steps: u64,
    /// The first and the last step's loss.
    pub losses: Option<[f64; 2]>,
    /// The first step with a NaN or an infinity.
    pub first_non_finite_step: Option<u64>,
    /// Doubts about the run's set-up.
    pub warnings: Vec<String>,
    /// How fast it went, for `train`.
    pub timing: Option<Timing>,
    /// Where it ran, for `train`.
    pub device: Option<String>,
    /// Where the new log is.
    pub log: Option<PathBuf>,
    /// The comparison's result, if there was a reference.
    pub findings: Option<Findings>,
    /// What the recorder could not see.
    pub notes: Vec<String>,
    /// What cut the run short, if there was no reference.
    pub error: Option<String>,
}

/// The mean over the steps after warm-up, recording included.
#[derive(Clone, Copy)]
pub struct Timing {
    pub step_ms: f64,
    pub samples_per_second: f64,
}

impl Plan {
    /// Checks both paths before any work is done, changes neither, and returns the reference's header.
    pub fn check(&self) -> Result<Option<Header>> {
        let mut reference = None;
        if let Some(compare) = &self.compare {
            ensure!(
                !compare.exists() || compare.is_file() || compare.is_dir(),
                "{} can be read only once, and a live run reads it twice; save it to a file",
                compare.display()
            );
            reference = Some(Reader::open(compare)?.header().clone());
        }
        if let Some(generate) = &self.generate {
            let is_reference = |compare: &PathBuf| {
                let written = [generate.clone(), generate.with_added_extension("partial")];
                written.iter().any(|written| compare.canonicalize().ok() == written.canonicalize().ok())
            };
            ensure!(
                !self.compare.as_ref().is_some_and(is_reference),
                "{} is both the reference and the new log; give --generate-log another name",
                generate.display()
            );
            Writer::check_path(generate, self.force)?;
        }
        Ok(reference)
    }

    /// Opens the reference and creates the new log of the rank that `header` describes.
    pub fn start(&self, header: &Header, recording: &Recording) -> Result<Session> {
        let reference =
            self.compare.as_ref().map(|set| ranks::open(set, header.rank, header.world_size)).transpose()?;
        let create = |set: &PathBuf| Writer::create(&ranks::path(set, header.rank), self.force, header);
        Ok(Session {
            writer: self.generate.as_ref().map(create).transpose()?,
            comparison: reference.map(|reference| Comparison::new(reference, header, self.options.clone())),
            monitor: self.guards.map(|guards| Monitor::new(header, guards, self.options.trace)),
            schedule: CheckSchedule::new(recording),
            notes: Vec::new(),
            summary: RunSummary::default(),
            stopped_at_divergence: false,
        })
    }
}

impl Session {
    /// Takes the next step, and returns whether the run should go on.
    pub fn push(&mut self, step: &Step) -> Result<bool> {
        self.summary.steps += u64::from(step.number > 0);
        self.summary.first_non_finite_step =
            self.summary.first_non_finite_step.or(step.has_non_finite().then_some(step.number));
        if let Some(loss) = step.loss {
            self.summary.losses.get_or_insert([loss.0; 2])[1] = loss.0;
        }
        let progress =
            self.comparison.as_mut().map_or(Progress::Continue, |comparison| comparison.push(step));
        if let Some(writer) = &mut self.writer {
            writer.step(step, self.schedule.is_check_step(step))?;
        }
        let is_healthy = self.monitor.as_mut().is_none_or(|monitor| monitor.push(step));
        self.stopped_at_divergence = progress == Progress::Diverged || !is_healthy;
        Ok(!self.stopped_at_divergence && (progress == Progress::Continue || self.writer.is_some()))
    }

    /// Whether any step can make [`Session::push`] stop the run.
    pub fn may_stop(&self) -> bool {
        self.comparison.is_some() || self.monitor.is_some()
    }

    /// Whether the run was told to stop because it diverged.
    pub fn has_diverged(&self) -> bool {
        self.stopped_at_divergence
    }

    /// Marks the run as stopped because another rank diverged.
    pub fn stop(&mut self) {
        self.stopped_at_divergence = true;
        if let Some(comparison) = &mut self.comparison {
            comparison.stop();
        }
    }

    /// Says, once, what the recorder could not see.
    pub fn note(&mut self, text: &str) -> Result<()> {
        if self.notes.iter().any(|known| known == text) {
            return Ok(());
        }
        self.notes.push(text.into());
        self.writer.as_mut().map_or(Ok(()), |writer| writer.note(text))
    }

    /// Seals the log and gives the verdict. `result` says whether the run itself went well.
    pub fn finish(self, mut result: Result<()>) -> RunSummary {
        let mut summary = self.summary;
        if let Some(writer) = self.writer {
            let ending = match &result {
                Err(error) => Ending::failed(format!("{error:#}")),
                Ok(()) if self.stopped_at_divergence => Ending {
                    outcome: Outcome::Stopped,
                    reason: Some("samerun had found a divergence or a fault".into()),
                },
                Ok(()) => Ending::FINISHED,
            };
            match writer.finish(&ending) {
                Ok(path) => summary.log = Some(path),
                Err(error) => result = result.and(Err(error)),
            }
        }
        let failure = result.err().map(|error| format!("{error:#}"));
        let ending = || failure.clone().map_or(Ok(()), |failure| Err(anyhow!(failure)));
        let compared = self.comparison.map(|comparison| comparison.finish(ending(), &self.notes));
        summary.findings = match (compared, self.monitor.map(|monitor| monitor.finish(ending()))) {
            // A fault stops the run, which leaves a comparison that found nothing without its last steps.
            (Some(compared), Some(health))
                if compared.verdict != Verdict::Diverged && health.verdict == Verdict::Faulty =>
            {
                Some(health)
            }
            (Some(mut compared), Some(health)) => {
                compared.warnings.extend(health.warnings);
                Some(compared)
            }
            (compared, health) => compared.or(health),
        };
        summary.error = failure.filter(|_| summary.findings.is_none());
        RunSummary { notes: self.notes, ..summary }
    }
}
