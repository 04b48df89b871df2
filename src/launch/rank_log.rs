//! One rank's session, which the processes of that rank write to one after another.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;

use super::history::History;
use super::messages::{Welcome, Wish};
use super::{Config, requeue};
use crate::log::{Header, Reader, Step, Unseen, UnseenKind, ranks};
use crate::record::with_added_values;
use crate::session::{Length, Plan, Session};
use crate::verdict::Outcome;

/// A process, as it comes with its first step.
pub struct Arrival<'a> {
    pub header: &'a Header,
    /// Its weights before that step, as step 0.
    pub initial: &'a Step,
    /// How many steps its optimizer had taken, if that counts them.
    pub optimizer_steps: Option<u64>,
}

pub struct RankLog {
    pub session: Session,
    plan: Plan,
    config: Config,
    history: History,
    /// The last step that `--num-steps` allows.
    last_wanted: Option<u64>,
    /// What the latest process added after its last step. It is a step of its own only if no process follows.
    closing: Option<Step>,
    /// What the latest process has resumed with, until its first step takes that along.
    restored: Option<Arc<Step>>,
    /// The models as the latest process has left them.
    final_state: Option<Step>,
    /// The script and the arguments of the latest process.
    command: Option<serde_json::Value>,
    has_finished: bool,
}

impl RankLog {
    /// Starts the log of a rank's first process. If `may_continue`, an unfinished log in its place goes on.
    pub fn open(
        plan: &Plan,
        config: &Config,
        arrival: &Arrival,
        may_continue: bool,
    ) -> Result<(Self, Welcome)> {
        let unfinished = requeue::unfinished(plan, arrival.header.rank).filter(|_| may_continue);
        let mut may_be_a_tail = false;
        if let Some(requeue::Unfinished { path, is_spare }) = unfinished {
            let (mut log, reader) = Self::replay(plan, config, &path)?;
            may_be_a_tail = log.has_unknown_weights(arrival) && !log.is_other_program(arrival);
            let resumed_from = log.resume_point(arrival).filter(|&step| step > 0 && log.last_step() > 0);
            if resumed_from.is_some() {
                log.session.take_over(&path, &reader)?;
                return log.resume(arrival).map(|welcome| (log, welcome));
            } else if is_spare {
                std::fs::remove_file(crate::log::replace::resolved(&path))?;
            }
        }
        let mut log = Self::new(Session::start(plan, arrival.header, &config.recording)?, plan, config);
        if may_be_a_tail {
            log.doubt_the_start()?;
        }
        let given = config.first_step.map(|first| first.get() - 1);
        let resumed_from = given
            .or_else(|| step_in_reference(plan, arrival))
            .or_else(|| step_of_first_rank(plan, arrival))
            .or(arrival.optimizer_steps);
        log.begin(resumed_from, 0, arrival).map(|welcome| (log, welcome))
    }

    /// Takes over an unfinished log whose rank has no process any more.
    pub fn adopt(plan: &Plan, config: &Config, path: &Path) -> Result<Self> {
        let (mut log, reader) = Self::replay(plan, config, path)?;
        log.session.take_over(path, &reader)?;
        Ok(log)
    }

    fn new(session: Session, plan: &Plan, config: &Config) -> Self {
        Self {
            session,
            plan: plan.clone(),
            config: config.clone(),
            history: History::default(),
            last_wanted: None,
            closing: None,
            restored: None,
            final_state: None,
            command: None,
            has_finished: false,
        }
    }

    /// Compares and checks the steps that the log holds, so that the verdict is about the whole run.
    fn replay(plan: &Plan, config: &Config, path: &Path) -> Result<(Self, Reader)> {
        let mut reader = Reader::open(path)?;
        let mut log =
            Self::new(Session::without_log(plan, reader.header(), &config.recording)?, plan, config);
        while let Some(step) = requeue::next_step(&mut reader)? {
            log.take(&step)?;
        }
        Ok((log, reader))
    }

    /// Goes on with a further process.
    pub fn resume(&mut self, arrival: &Arrival) -> Result<Welcome> {
        let (resumed_from, last) = (self.resume_point(arrival), self.last_step());
        let step = resumed_from.unwrap_or(last);
        let world_size = self
            .session
            .facts()
            .attempts
            .last()
            .map_or(self.session.header().world_size, |last| last.world_size);
        if step == 0 {
            self.last_wanted = None;
        } else if arrival.header.world_size != world_size {
            self.session.gap(&UnseenKind::WorldSizeChanged.into())?;
        }
        if step > last && !self.config.sampling.skips_steps() {
            self.session.gap(&UnseenKind::StepsBeforeResume.into())?;
        }
        let is_doubtful = step == 0 && self.has_unknown_weights(arrival);
        if step > 0 && !self.has_finished && self.is_other_program(arrival) {
            self.session.gap(&UnseenKind::ChangedOnResume.into())?;
        }
        self.closing.take_if(|_| step != last);
        self.final_state = None;
        self.history.go_back_to(step);
        self.session.restart(step, arrival.header)?;
        if is_doubtful {
            self.doubt_the_start()?;
        }
        self.begin(resumed_from, last, arrival)
    }

    fn has_unknown_weights(&self, arrival: &Arrival) -> bool {
        self.last_step() > 0 && self.history.find(arrival.initial, arrival.optimizer_steps).is_none()
    }

    fn is_other_program(&self, arrival: &Arrival) -> bool {
        ["script_sha256", "determinism"]
            .iter()
            .any(|name| self.session.header().config.get(*name) != arrival.header.config.get(*name))
    }

    /// An optimizer without state counts no steps, so a resume from weights that no step had looks like a fresh start.
    fn doubt_the_start(&mut self) -> Result<()> {
        self.session.may_be_a_tail = true;
        self.session.gap(&UnseenKind::UnknownResumeStep.into())
    }

    /// The weights decide. Failing those, the optimizer's count does.
    fn resume_point(&self, Arrival { header, initial, optimizer_steps }: &Arrival) -> Option<u64> {
        let by_weights = self.history.find(initial, *optimizer_steps);
        let is_restart = || by_weights.is_some() && header.config.get("command") == self.command.as_ref();
        match by_weights.or(*optimizer_steps) {
            // After a process that has finished, a fresh one is the command's next stage.
            Some(0) if self.has_finished && !is_restart() => Some(self.last_step()),
            step => step,
        }
    }

    /// `guess` stands in if the step that the process resumes from is not known.
    fn begin(&mut self, resumed_from: Option<u64>, guess: u64, arrival: &Arrival) -> Result<Welcome> {
        (self.command, self.has_finished) = (arrival.header.config.get("command").cloned(), false);
        if resumed_from.is_none() {
            self.session.gap(&UnseenKind::UnknownResumeStep.into())?;
        }
        let resumed_from = resumed_from.unwrap_or(guess);
        // A resume has no step 0.
        self.restored = (resumed_from > 0).then(|| {
            let whole = arrival.initial.context.restored.as_deref().unwrap_or(arrival.initial);
            Arc::new(Step { number: resumed_from, ..whole.clone() })
        });
        let wish = match resumed_from {
            0 => self.take(arrival.initial)?,
            _ => self.wish_after(resumed_from, resumed_from.saturating_add(1), true),
        };
        let to_go = self.last_wanted.map_or(u64::MAX, |wanted| wanted.saturating_sub(resumed_from));
        let steps_that_cannot_stop = if self.plan.may_stop() { 0 } else { to_go.saturating_sub(1) };
        Ok(Welcome { resumed_from, steps_that_cannot_stop, wish })
    }

    pub fn take(&mut self, step: &Step) -> Result<Wish> {
        self.final_state = step.is_final().then(|| step.clone());
        if step.is_final() {
            return Ok(Wish::GoOn { next_may_stop: true });
        }
        if step.number > 0 && step.is_closing() {
            self.closing = Some(step.clone());
            return Ok(Wish::GoOn { next_may_stop: true });
        }
        let Some(closing) = self.closing.take() else { return self.push(step) };
        if let Ok(merged) = with_added_values(&closing, step) {
            return self.push(&merged);
        }
        for slot in &closing.layout.slots {
            self.session
                .gap(&Unseen { code: UnseenKind::AddedOutsideStep, subject: Some(slot.name.clone()) })?;
        }
        self.push(step)
    }

    fn push(&mut self, step: &Step) -> Result<Wish> {
        if let Some(restored) = self.restored.take() {
            let mut first = step.clone();
            first.context.restored = Some(restored);
            return self.push(&first);
        }
        if self.history.add(step) {
            self.session.gap(&UnseenKind::FirstTakeDiffered.into())?;
        }
        let goes_on = self.session.push(step)?;
        Ok(self.wish_after(step.number, step.number.max(1), goes_on))
    }

    /// `first` is the run's first training step, unless that is known already.
    fn wish_after(&mut self, step: u64, first: u64, goes_on: bool) -> Wish {
        // Steps are counted by their numbers, so those that were skipped on purpose count too.
        if let Some(count) = self.config.num_steps {
            self.last_wanted.get_or_insert(first.saturating_add(count.get() - 1));
        }
        match self.last_wanted.map(|wanted| wanted.saturating_sub(step)) {
            _ if self.session.has_diverged() => Wish::Diverged,
            to_go if !goes_on || to_go == Some(0) => Wish::Enough,
            to_go => Wish::GoOn { next_may_stop: self.plan.may_stop() || to_go == Some(1) },
        }
    }

    /// Notes that the latest process has ended well.
    pub fn mark_finished(&mut self) {
        self.has_finished = true;
    }

    fn last_step(&self) -> u64 {
        self.session.facts().last_step.unwrap_or(0)
    }

    /// Ends the log of a rank that an elastic restart from step `last` has left out.
    pub fn retire(&mut self, last: u64) -> Result<()> {
        (self.closing, self.final_state) = (None, None);
        self.session.go_back_to(last)?;
        self.session.gap(&UnseenKind::WorldSizeChanged.into())
    }

    /// The verdict of a rank that has come to its reference's end. Other nodes can only be told while the job lives.
    pub fn settle(&mut self) -> Result<Option<Outcome>> {
        if !self.session.has_met_reference() {
            return Ok(None);
        }
        self.close()?;
        Ok(self.session.settle().map(|comparison| comparison.outcome.clone()))
    }

    /// No process follows.
    pub fn close(&mut self) -> Result<Length> {
        let length = match self.last_wanted {
            Some(wanted) if self.last_step() >= wanted => Length::AsAsked,
            Some(_) => Length::Short,
            None => Length::Unknown,
        };
        self.closing.take().map(|closing| self.push(&closing)).transpose()?;
        self.final_state.take().map(|state| self.session.push_final(state)).transpose()?;
        Ok(length)
    }
}

fn step_in_reference(plan: &Plan, arrival: &Arrival) -> Option<u64> {
    step_in(Reader::open(&ranks::path(plan.compare.as_ref()?, arrival.header.rank)).ok()?, arrival)
}

/// A rank that an elastic restart has added has no past of its own.
fn step_of_first_rank(plan: &Plan, arrival: &Arrival) -> Option<u64> {
    let first = Reader::open(&requeue::unfinished(plan, 0)?.path).ok()?;
    let is_added =
        arrival.header.rank >= first.header().world_size && first.header().run == arrival.header.run;
    is_added.then(|| step_in(first, arrival))?
}

/// The step of this log whose weights the process begins with.
fn step_in(mut reference: Reader, Arrival { initial, optimizer_steps, .. }: &Arrival) -> Option<u64> {
    reference.skip_metrics();
    let (mut history, knows_restored) = (History::default(), !reference.header().lacks.todays_recorder);
    let (mut began_afresh, mut last) = (false, 0);
    while let Ok(Some(step)) = reference.next_step() {
        history.add(&step);
        began_afresh |= step.number == 0 && step.context.restored.is_none() && knows_restored;
        last = step.number;
        // The usual case needs no more of the reference.
        if Some(step.number) == *optimizer_steps
            && history.find(initial, *optimizer_steps) == *optimizer_steps
        {
            break;
        }
    }
    // A resume that loads its optimizer and forgets its weights has those of step 0.
    let has_only_optimizer = began_afresh && optimizer_steps.is_some_and(|count| (1..last).contains(&count));
    history.find(initial, *optimizer_steps).filter(|&step| step > 0 || !has_only_optimizer)
}
