//! Sends a live run's steps to a new log, to a comparison, or to both.

use std::path::PathBuf;

use anyhow::{Result, ensure};

use crate::compare::{Comparison, LiveComparison, Options, Progress};
use crate::failure::Failure;
use crate::health::{Check, Guards, Monitor};
use crate::log::{self, Ending, Header, Reader, Step, Unseen, Writer, ranks};
use crate::record::{CheckSchedule, Recording};
use crate::verdict::{Evidence, Gap, Outcome, Question, Verdict};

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

/// Why a plan cannot be carried out. Each message names the cause, and then the remedy.
#[derive(Debug, thiserror::Error)]
enum PlanError {
    #[error("{0} can be read only once, and a live run reads it twice; save it to a file")]
    ReferenceIsAPipe(PathBuf),
    #[error("{0} is both the reference and the new log; give --generate-log another name")]
    ReferenceIsTheNewLog(PathBuf),
}

/// A run in progress.
pub struct Session {
    writer: Option<Writer>,
    comparison: Option<LiveComparison>,
    monitor: Option<Monitor>,
    schedule: CheckSchedule,
    facts: RunFacts,
    has_diverged: bool,
}

/// What became of a live run.
pub struct Run {
    pub facts: RunFacts,
    pub judgement: Judgement,
}

/// What is known of a run, whatever it was held to.
#[derive(Default)]
pub struct RunFacts {
    /// Training steps taken.
    pub steps: u64,
    pub last_step: Option<u64>,
    /// The first and the last step's loss.
    pub losses: Option<[f64; 2]>,
    /// The first step with a NaN or an infinity.
    pub first_non_finite_step: Option<u64>,
    /// What the devices have warned of.
    pub warnings: Vec<String>,
    /// How fast it went, for `train`.
    pub timing: Option<Timing>,
    /// Where it ran, for `train`.
    pub device: Option<String>,
    /// Where the new log is.
    pub log: Option<PathBuf>,
    /// What the recorder could not see.
    pub unseen: Vec<Unseen>,
}

/// The answer to what the plan asked of a run.
pub enum Judgement {
    /// It only had to reach its end.
    Recorded(Box<Outcome>),
    Compared(Box<Comparison>),
    Checked(Box<Check>),
}

/// The mean over the steps after warm-up, recording included.
#[derive(Clone, Copy)]
pub struct Timing {
    pub step_ms: f64,
    pub samples_per_second: f64,
}

impl Judgement {
    pub fn outcome(&self) -> &Outcome {
        match self {
            Self::Recorded(outcome) => outcome,
            Self::Compared(comparison) => &comparison.outcome,
            Self::Checked(check) => &check.outcome,
        }
    }

    pub fn outcome_mut(&mut self) -> &mut Outcome {
        match self {
            Self::Recorded(outcome) => outcome,
            Self::Compared(comparison) => &mut comparison.outcome,
            Self::Checked(check) => &mut check.outcome,
        }
    }

    /// Makes one judgement of two ranks'.
    pub fn merge(self, other: Self) -> Self {
        match (self, other) {
            (Self::Compared(own), Self::Compared(other)) => {
                Self::Compared(Comparison::merge([*own, *other]).into())
            }
            (Self::Checked(own), Self::Checked(other)) => Self::Checked(Check::merge([*own, *other]).into()),
            (own, other) => {
                let mut both = [own, other];
                both.sort_by_key(|judgement| judgement.outcome().gravity());
                let [mut worse, better] = both;
                worse.outcome_mut().merge(better.outcome().clone());
                worse
            }
        }
    }

    /// A run that is both compared and watched passes only if it passes both.
    fn of_both(mut comparison: Comparison, health: Check) -> Self {
        // A fault stops the run, which leaves a comparison that found nothing without its last steps.
        if health.outcome.failed() && !comparison.outcome.is(Verdict::Diverged) {
            return Self::Checked(health.into());
        }
        comparison.warnings.merge(health.warnings);
        comparison.outcome.add_gaps(health.outcome.evidence().gaps.iter().cloned());
        Self::Compared(comparison.into())
    }
}

impl Plan {
    /// Checks both paths before any work is done, changes neither, and returns the reference's header.
    pub fn check(&self) -> Result<Option<Header>> {
        let mut reference = None;
        if let Some(compare) = &self.compare {
            let can_be_read_twice = !compare.exists() || compare.is_file() || compare.is_dir();
            ensure!(can_be_read_twice, PlanError::ReferenceIsAPipe(compare.clone()));
            reference = Some(Reader::open(compare)?.header().clone());
        }
        if let Some(generate) = &self.generate {
            let is_reference = |compare: &PathBuf| {
                let written = [generate.clone(), generate.with_added_extension("partial")];
                written.iter().any(|written| compare.canonicalize().ok() == written.canonicalize().ok())
            };
            ensure!(
                !self.compare.as_ref().is_some_and(is_reference),
                PlanError::ReferenceIsTheNewLog(generate.clone())
            );
            Writer::check_path(generate, self.force)?;
        }
        Ok(reference)
    }

    /// Whether any step of a run under this plan can make it stop.
    pub fn may_stop(&self) -> bool {
        self.compare.is_some() || self.guards.is_some()
    }

    /// Opens the reference and creates the new log of the rank that `header` describes.
    pub fn start(&self, header: &Header, recording: &Recording) -> Result<Session> {
        let reference =
            self.compare.as_ref().map(|set| ranks::open(set, header.rank, header.world_size)).transpose()?;
        let create = |set: &PathBuf| Writer::create(&ranks::path(set, header.rank), self.force, header);
        Ok(Session {
            writer: self.generate.as_ref().map(create).transpose()?,
            comparison: reference
                .map(|reference| LiveComparison::new(reference, header, self.options.clone())),
            monitor: self.guards.map(|guards| Monitor::new(header, guards, self.options.trace)),
            schedule: CheckSchedule::new(recording),
            facts: RunFacts::default(),
            has_diverged: false,
        })
    }
}

impl Session {
    /// Takes the next step, and returns whether the run should go on.
    pub fn push(&mut self, step: &Step) -> Result<bool> {
        self.facts.steps += u64::from(step.number > 0);
        self.facts.last_step = Some(step.number);
        if step.has_non_finite() {
            self.facts.first_non_finite_step.get_or_insert(step.number);
        }
        if let Some(loss) = step.loss {
            self.facts.losses.get_or_insert([loss.0; 2])[1] = loss.0;
        }
        let progress =
            self.comparison.as_mut().map_or(Progress::Continue, |comparison| comparison.push(step));
        if let Some(writer) = &mut self.writer {
            writer.step(step, self.schedule.is_check_step(step))?;
        }
        let is_healthy = self.monitor.as_mut().is_none_or(|monitor| monitor.push(step));
        self.has_diverged |= progress == Progress::Diverged || !is_healthy;
        Ok(!self.has_diverged && (progress == Progress::Continue || self.writer.is_some()))
    }

    /// Whether the run was told to stop because it diverged.
    pub fn has_diverged(&self) -> bool {
        self.has_diverged
    }

    /// Marks the run as stopped because another rank diverged.
    pub fn stop(&mut self) {
        self.has_diverged = true;
        if let Some(comparison) = &mut self.comparison {
            comparison.stop();
        }
    }

    /// Says, once, what the recorder could not see.
    pub fn gap(&mut self, unseen: &Unseen) -> Result<()> {
        if self.facts.unseen.contains(unseen) {
            return Ok(());
        }
        self.facts.unseen.push(unseen.clone());
        self.writer.as_mut().map_or(Ok(()), |writer| writer.gap(unseen))
    }

    /// Seals the log and gives the verdict. `failure` is what kept the run from its proper end.
    pub fn finish(self, mut failure: Option<Failure>) -> Run {
        let mut facts = self.facts;
        if let Some(writer) = self.writer {
            let ending = match &failure {
                Some(failure) => Ending::failed(failure.to_string()),
                None if self.has_diverged => Ending {
                    outcome: log::Outcome::Stopped,
                    reason: Some("samerun had found a divergence or a fault".into()),
                },
                None => Ending::FINISHED,
            };
            match writer.finish(&ending) {
                Ok(path) => facts.log = Some(path),
                Err(error) => failure = failure.or(Some(error.into())),
            }
        }
        let comparison = self.comparison.map(|comparison| comparison.finish(failure.clone(), &facts.unseen));
        let health = self.monitor.map(|monitor| monitor.finish(failure.clone(), &facts.unseen));
        let judgement = match (comparison, health) {
            (Some(comparison), Some(health)) => Judgement::of_both(comparison, health),
            (Some(comparison), None) => Judgement::Compared(comparison.into()),
            (None, Some(health)) => Judgement::Checked(health.into()),
            (None, None) => Judgement::Recorded(
                Outcome::of(Evidence {
                    examined: facts.steps,
                    gaps: facts.unseen.iter().cloned().map(Gap::Unseen).collect(),
                    failure,
                    ..Evidence::none(Question::DidFinish)
                })
                .into(),
            ),
        };
        Run { facts, judgement }
    }
}
