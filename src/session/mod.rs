//! Sends a live run's steps to a new log, to a comparison, or to both.

mod calibration;
mod end;
mod gathering;
mod golden;
mod plan;
mod replacement;
mod replicas;
mod result;

use std::borrow::Cow;
use std::path::Path;

use anyhow::{Context, Result};

pub use calibration::{Twin, TwinLogs, run_twins};
pub use end::{End, Length, finish};
pub use gathering::Gathering;
pub use golden::Kept;
pub use plan::Plan;
pub use replacement::Replacement;
pub use replicas::LiveReplicas;
pub use result::{Judgement, Run, RunFacts, Timing};

use golden::Finiteness;

use crate::compare::{Calibrator, Comparison, LiveComparison, Progress};
use crate::failure::Failure;
use crate::health::Monitor;
use crate::log::{
    Attempt, Header, Outcome, Progress as LogProgress, Reader, Sampling, Step, Sums, Unseen, Writer,
    check_access, progress, ranks, replace,
};
use crate::record::{CheckSchedule, Recording};

/// One rank of a run in progress.
pub struct Session {
    plan: Plan,
    header: Header,
    writer: Option<Writer>,
    comparison: Option<LiveComparison>,
    /// What the comparison has come to, if other nodes had to know that before the command ended.
    settled: Option<Comparison>,
    /// Whether the plan's gathering compares it instead, together with the other ranks.
    is_gathered: bool,
    monitor: Option<Monitor>,
    calibrator: Option<Calibrator>,
    schedule: CheckSchedule,
    sampling: Sampling,
    facts: RunFacts,
    has_diverged: bool,
    finiteness: Finiteness,
    /// Whether it began anew, with other weights than the attempt before it.
    pub may_be_a_tail: bool,
}

impl Session {
    /// Opens the reference and creates the new log of the rank that `header` describes.
    pub fn start(plan: &Plan, header: &Header, recording: &Recording) -> Result<Self> {
        let mut session = Self::without_log(plan, header, recording)?;
        let Some(set) = &plan.generate else { return Ok(session) };
        let header = &session.header;
        let path = ranks::path(set, header.rank);
        // A rank that is new waits with the others, since the set is replaced as a whole.
        let is_older = |first: &Path| Reader::open(first).is_ok_and(|log| log.header().run != header.run);
        let old = match plan.force {
            true if path.is_file() => Some(path.clone()),
            true if set.is_file() && is_older(set) => Some(set.clone()),
            _ => None,
        };
        session.writer = Some(match old {
            Some(old) => {
                check_access(&path)?;
                let writer = Writer::create(&replace::partial(&path), true, header)?;
                replace::protect_partial(&path, &old);
                writer
            }
            None => Writer::create(&path, false, header)?,
        });
        Ok(session)
    }

    /// For a run whose log exists: its steps are pushed first, and [`Session::take_over`] follows.
    pub fn without_log(plan: &Plan, header: &Header, recording: &Recording) -> Result<Self> {
        let first = plan.compare.as_deref().map(Reader::open).transpose()?;
        let is_gathered = first.is_some_and(|first| !header.goes_rank_by_rank(first.header()));
        let reference = match &plan.compare {
            Some(set) if is_gathered => plan.gathering.join(plan, set, header).map(|()| None)?,
            set => set.as_ref().map(|set| ranks::open(set, header.rank, header.world_size)).transpose()?,
        };
        plan.replicas.join(header);
        Ok(Self {
            plan: plan.clone(),
            header: header_of_log(plan, header),
            sampling: header.sampling(),
            calibrator: plan.twins.as_ref().map(|twins| Calibrator::open(twins, header.rank)).transpose()?,
            writer: None,
            settled: None,
            is_gathered,
            comparison: reference
                .map(|reference| LiveComparison::new(reference, header, plan.options.clone())),
            monitor: plan.guards.map(|guards| Monitor::new(header, guards, plan.options.trace)),
            schedule: CheckSchedule::new(recording),
            facts: RunFacts::default(),
            has_diverged: false,
            finiteness: Finiteness::default(),
            may_be_a_tail: false,
        })
    }

    /// Goes on writing this `log`, which `reader` has read to its end.
    pub fn take_over(&mut self, log: &Path, reader: &Reader) -> Result<()> {
        reader.unseen().iter().try_for_each(|unseen| self.gap(unseen))?;
        self.facts.attempts = reader.attempts().into();
        // A log that has finished may be a golden one, so a copy goes on, which must earn its place.
        let set = self.plan.generate.as_deref().unwrap_or(log);
        let (own, mut log) = (ranks::path(set, self.header.rank), log.to_owned());
        if log == own
            && matches!(progress(&log), Some(LogProgress::Ended(end)) if end.outcome == Outcome::Finished)
        {
            log = replace::partial(&own);
            std::fs::copy(&own, &log).with_context(|| format!("cannot write {}", log.display()))?;
        }
        self.writer = Some(Writer::reopen(&log, self.facts.last_step.unwrap_or(0))?);
        Ok(())
    }

    pub fn header(&self) -> &Header {
        &self.header
    }

    pub fn facts(&self) -> &RunFacts {
        &self.facts
    }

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
        self.finiteness.add(step);
        let is_healthy = self.watch(step);
        let step = &*self.as_kept(step)?;
        self.facts.steps_kept += u64::from(step.number > 0 && !step.is_left_out());
        let progress = match &mut self.comparison {
            Some(comparison) => comparison.push(step),
            None if self.is_gathered => self.plan.gathering.push(self.header.rank, step),
            None => Progress::Continue,
        };
        let is_check_step = self.schedule.is_check_step(step);
        let calibration =
            self.calibrator.as_mut().map(|twins| twins.measure(step, is_check_step)).transpose()?;
        if let Some(writer) = &mut self.writer {
            let calibrated =
                calibration.map(|calibration| Step { calibration: Some(calibration), ..step.clone() });
            writer.step(calibrated.as_ref().unwrap_or(step), is_check_step)?;
        }
        self.has_diverged |= progress == Progress::Diverged || !is_healthy;
        Ok(!self.has_diverged && (progress == Progress::Continue || self.plan.generate.is_some()))
    }

    /// Returns whether the run's health lets it go on.
    fn watch(&mut self, step: &Step) -> bool {
        let Some(monitor) = &mut self.monitor else { return true };
        let was_healthy = monitor.fault().is_none();
        monitor.push(step);
        if monitor.compares_replicas()
            && let Some(fault) = self.plan.replicas.push(self.header.rank, step)
        {
            monitor.fail(fault);
        }
        match (monitor.fault(), self.plan.announce) {
            (Some(fault), Some(announce)) if was_healthy => announce(fault),
            (Some(_), None) => return false,
            _ => {}
        }
        true
    }

    /// What the log and the comparison get of a step.
    fn as_kept<'a>(&self, step: &'a Step) -> Result<Cow<'a, Step>> {
        let sums = if !step.is_final() && !self.sampling.has(step.number) {
            let guard = step.guarded.clone().filter(|guarded| guarded.mismatch.is_some());
            Sums { step: step.number, guard, ..Sums::default() }
        } else if self.sampling.light {
            Sums::of(step)
        } else {
            return Ok(Cow::Borrowed(step));
        };
        sums.into_step().map(Cow::Owned)
    }

    /// Takes the models' state after the last step.
    pub fn push_final(&mut self, state: Step) -> Result<()> {
        if self.sampling.last.is_some_and(|last| last.saturating_add(1) < state.number) {
            return Ok(());
        }
        let state = self.as_kept(&state)?.into_owned();
        self.writer.as_mut().map(|writer| writer.final_state(&state)).transpose()?;
        if let Some(comparison) = &mut self.comparison {
            comparison.push_final(vec![state]);
        } else if self.is_gathered {
            self.plan.gathering.push_final(self.header.rank, state);
        }
        Ok(())
    }

    /// Goes on with another process, which has this `header` and the weights of step `resumed_from`.
    ///
    /// The steps after that one leave the log. What was found in them stays found.
    pub fn restart(&mut self, resumed_from: u64, header: &Header) -> Result<()> {
        if resumed_from == 0 {
            self.header = header_of_log(&self.plan, header);
            self.facts = RunFacts {
                attempts: std::mem::take(&mut self.facts.attempts),
                unseen: std::mem::take(&mut self.facts.unseen),
                ..RunFacts::default()
            };
            self.writer.iter_mut().try_for_each(|writer| writer.start_over(&self.header))?;
        }
        if let Some(set) = self.plan.compare.as_ref().filter(|_| self.settled.is_some()) {
            let reference = ranks::open(set, header.rank, header.world_size)?;
            self.comparison = Some(LiveComparison::new(reference, header, self.plan.options.clone()));
            self.settled.take_if(|settled| !settled.outcome.failed());
        }
        self.plan.replicas.join(header);
        self.go_back_to(resumed_from)?;
        if let Some(twins) = &self.plan.twins {
            let calibrator = self.calibrator.insert(Calibrator::open(twins, header.rank)?);
            if resumed_from > 0 {
                calibrator.skip_to(resumed_from)?;
            }
        }
        let number = self.facts.attempts.last().map_or(2, |last| last.number.saturating_add(1));
        let attempt = Attempt { number, resumed_from, world_size: header.world_size };
        self.facts.attempts.push(attempt);
        self.writer.as_mut().map_or(Ok(()), |writer| writer.attempt(attempt))
    }

    /// Takes back the steps after `last`.
    pub fn go_back_to(&mut self, last: u64) -> Result<()> {
        let undone = self.facts.last_step.map(|latest| latest.saturating_sub(last));
        if let Some(undone @ 1..) = undone {
            self.facts.steps = self.facts.steps.saturating_sub(undone);
            self.facts.last_step = Some(last);
            self.writer.iter_mut().try_for_each(|writer| writer.go_back_to(last))?;
        }
        if let Some(comparison) = self.comparison.as_mut().filter(|_| undone != Some(0))
            && let Some(set) = &self.plan.compare
        {
            comparison.go_back(Reader::open(&ranks::path(set, self.header.rank))?.into());
        }
        if let Some(set) = self.plan.compare.as_ref().filter(|_| self.is_gathered && undone != Some(0)) {
            self.plan.gathering.go_back(self.header.rank, set)?;
        }
        // The gaps may have left the log with those steps.
        let Some(writer) = &mut self.writer else { return Ok(()) };
        self.facts.unseen.iter().try_for_each(|unseen| writer.gap(unseen))
    }

    /// The first fault of this rank so far, by its comparison or by its health.
    pub fn fault(&self) -> Option<crate::verdict::Finding> {
        self.comparison
            .as_ref()
            .and_then(LiveComparison::fault)
            .or(self.monitor.as_ref().and_then(Monitor::fault))
            .cloned()
    }

    /// Whether its comparison needs no further training step.
    pub fn has_met_reference(&mut self) -> bool {
        self.comparison.as_mut().is_some_and(LiveComparison::is_complete)
    }

    /// Ends the comparison ahead of the session.
    pub fn settle(&mut self) -> Option<&Comparison> {
        let comparison = self.comparison.take()?.finish(None, &self.facts.unseen);
        Some(self.settled.get_or_insert(comparison))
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
        self.plan.gathering.stop();
    }

    /// Says, once, what the recorder could not see.
    pub fn gap(&mut self, unseen: &Unseen) -> Result<()> {
        if self.facts.unseen.contains(unseen) {
            return Ok(());
        }
        self.facts.unseen.push(unseen.clone());
        self.comparison.iter_mut().for_each(|comparison| comparison.see_unseen(unseen));
        self.plan.gathering.see_unseen(unseen);
        self.writer.as_mut().map_or(Ok(()), |writer| writer.gap(unseen))
    }

    /// Removes the log of a rank that turned out to be no part of the run.
    pub fn discard(self) {
        self.writer.iter().for_each(Writer::discard);
    }

    /// Ends a run of one rank that has taken the steps asked for, unless `failure` kept it from that.
    pub fn finish(self, failure: Option<Failure>) -> Run {
        finish(self, Vec::new(), End { failure, length: Length::AsAsked, was_warned: false })
    }
}

/// The groups name every parameter, and a light log is not to grow with the model.
fn header_of_log(plan: &Plan, header: &Header) -> Header {
    let mut header = Header { calibrated: plan.twins.is_some(), ..header.clone() };
    if header.sampling().light {
        header.parameter_groups.clear();
        header.code.classes.clear();
    }
    header
}
