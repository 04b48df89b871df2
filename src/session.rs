//! Sends a live run's steps to a new log, to a comparison, or to both.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use crate::compare::{Comparison, Findings, Options, Progress};
use crate::log::{Ending, Header, Outcome, Reader, Step, Writer};
use crate::record::CheckSchedule;

/// What to do with a run's steps.
pub struct Plan {
    generate: Option<PathBuf>,
    force: bool,
    reference: Option<Reader>,
    options: Options,
}

/// A run in progress.
pub struct Session {
    writer: Option<Writer>,
    comparison: Option<Comparison>,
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
    /// Where the new log is.
    pub log: Option<PathBuf>,
    /// The comparison's result, if there was a reference.
    pub findings: Option<Findings>,
    /// What the recorder could not see.
    pub notes: Vec<String>,
    /// What cut the run short, if there was no reference.
    pub error: Option<String>,
}

impl Plan {
    /// Checks both paths before any work is done, and changes neither.
    pub fn new(
        generate: Option<PathBuf>,
        force: bool,
        compare: Option<&Path>,
        options: Options,
    ) -> Result<Self> {
        let reference = compare.map(Reader::open).transpose()?;
        if let Some(generate) = &generate {
            let same_file = |compare: &Path| {
                generate.canonicalize().is_ok_and(|new| compare.canonicalize().is_ok_and(|old| new == old))
            };
            ensure!(
                !compare.is_some_and(same_file),
                "{} is both the reference and the new log; give --generate-log another name",
                generate.display()
            );
            Writer::check_path(generate, force)?;
        }
        Ok(Self { generate, force, reference, options })
    }

    /// The reference's header, if there is one.
    pub fn reference(&self) -> Option<&Header> {
        self.reference.as_ref().map(Reader::header)
    }

    /// Creates the new log, if one is wanted.
    pub fn start(self, header: &Header, schedule: CheckSchedule) -> Result<Session> {
        Ok(Session {
            writer: self.generate.map(|path| Writer::create(&path, self.force, header)).transpose()?,
            comparison: self.reference.map(|reference| Comparison::new(reference, header, self.options)),
            schedule,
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
        if let Some(loss) = step.loss {
            self.summary.losses.get_or_insert([loss.0; 2])[1] = loss.0;
        }
        let progress =
            self.comparison.as_mut().map_or(Progress::Continue, |comparison| comparison.push(step));
        if let Some(writer) = &mut self.writer {
            writer.step(step, self.schedule.is_check_step(step))?;
        }
        self.stopped_at_divergence = progress == Progress::Diverged;
        Ok(progress == Progress::Continue || (progress == Progress::Exhausted && self.writer.is_some()))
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
                    reason: Some("it had diverged from its reference".into()),
                },
                Ok(()) => Ending::FINISHED,
            };
            match writer.finish(&ending) {
                Ok(path) => summary.log = Some(path),
                Err(error) => result = result.and(Err(error)),
            }
        }
        match self.comparison {
            Some(comparison) => summary.findings = Some(comparison.finish(result, &self.notes)),
            None => summary.error = result.err().map(|error| format!("{error:#}")),
        }
        RunSummary { notes: self.notes, ..summary }
    }
}
