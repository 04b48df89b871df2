//! The way of one process's steps, from before the first to after the last.

use anyhow::{Result, anyhow, bail};
use samerun::launch::link::{Invitation, Link};
use samerun::launch::{Arrival, Config, Hello, RankLog, Welcome, Wish, new_run_name};
use samerun::log::{Ending, Header, Step, Unseen, to_settings};
use samerun::report::Report;
use samerun::session::{self, End, Length, Plan};

pub enum Target {
    Launcher(Invitation),
    Here(Plan),
}

pub struct Route {
    target: Target,
    state: State,
    welcome: Option<Welcome>,
    /// Those that came before the route was open.
    early_gaps: Vec<Unseen>,
}

enum State {
    Idle,
    /// The first step has ended, and the state before it is still on its way from a GPU.
    Starting(Box<(Header, Hello, Config)>),
    Linked(Box<Link>),
    Local(Box<RankLog>),
    Finished,
}

impl Route {
    pub fn new(target: Target) -> Self {
        Self { target, state: State::Idle, welcome: None, early_gaps: Vec::new() }
    }

    pub fn run_name(&self) -> String {
        match &self.target {
            Target::Launcher(invitation) => invitation.run.clone(),
            Target::Here(_) => new_run_name(),
        }
    }

    pub fn given_rank(&self) -> Option<[u32; 2]> {
        match &self.target {
            Target::Launcher(invitation) => invitation.given_rank(),
            Target::Here(_) => None,
        }
    }

    pub fn start(&mut self, (header, hello): (Header, Hello), config: Config) -> Result<()> {
        if !matches!(self.state, State::Idle) {
            bail!("the recording has started already");
        }
        self.state = State::Starting((header, hello, config).into());
        Ok(())
    }

    pub fn push(&mut self, mut step: Step) -> Result<bool> {
        step.number = step.number.saturating_add(self.resumed_from());
        match &mut self.state {
            State::Starting(_) => self.open(&step),
            State::Linked(link) => link.push(&step),
            State::Local(log) => log.take(&step).map(|wish| matches!(wish, Wish::GoOn { .. })),
            State::Idle | State::Finished => Ok(true),
        }
    }

    fn open(&mut self, initial: &Step) -> Result<bool> {
        let State::Starting(starting) = std::mem::replace(&mut self.state, State::Idle) else {
            return Ok(true);
        };
        let (mut header, hello, config) = *starting;
        let goes_on;
        (self.state, self.welcome, goes_on) = match &self.target {
            Target::Launcher(invitation) => {
                let (link, welcome) = Link::connect(invitation, &hello, &header, initial)?;
                (State::Linked(link.into()), Some(welcome), true)
            }
            Target::Here(plan) => {
                header.config = to_settings(&config)?;
                let arrival = Arrival { header: &header, initial, optimizer_steps: hello.optimizer_steps };
                let (log, welcome) = RankLog::open(plan, &config, &arrival, false)?;
                (State::Local(log.into()), Some(welcome), matches!(welcome.wish, Wish::GoOn { .. }))
            }
        };
        std::mem::take(&mut self.early_gaps).into_iter().try_for_each(|unseen| self.gap(unseen))?;
        Ok(goes_on)
    }

    pub fn resumed_from(&self) -> u64 {
        self.welcome.map_or(0, |welcome| welcome.resumed_from)
    }

    pub fn may_stop_at(&self, step: u64) -> bool {
        match (&self.welcome, &self.target) {
            (Some(welcome), _) => step > welcome.steps_that_cannot_stop,
            (None, Target::Here(plan)) => plan.may_stop(),
            (None, Target::Launcher(Invitation { may_stop, config, .. })) => {
                *may_stop || config.num_steps.is_some_and(|count| step >= count.get())
            }
        }
    }

    pub fn gap(&mut self, unseen: Unseen) -> Result<()> {
        match &mut self.state {
            State::Linked(link) => link.gap(&unseen),
            State::Local(log) => log.session.gap(&unseen),
            _ => {
                self.early_gaps.push(unseen);
                Ok(())
            }
        }
    }

    pub fn is_linked(&self) -> bool {
        matches!(self.state, State::Linked(_))
    }

    pub fn rest(&mut self) {
        if let State::Linked(link) = &mut self.state {
            _ = link.rest();
        }
    }

    /// A log in this process stays open, since [`Route::finish`] gives its report.
    pub fn give_up(&mut self, reason: &str) {
        let Target::Launcher(invitation) = &self.target else { return };
        invitation.give_up(reason);
        if let State::Linked(link) = std::mem::replace(&mut self.state, State::Finished) {
            link.hang_up();
        }
    }

    pub fn disown(&mut self) {
        // To drop a log would free its parent's lock. A link only closes this process's copy of the socket.
        if let State::Local(log) = std::mem::replace(&mut self.state, State::Finished) {
            std::mem::forget(log);
        }
    }

    pub fn finish_with_status(&mut self, status: i32) {
        self.finish((status != 0).then(|| format!("the script exited with code {status}")), false);
    }

    pub fn finish(&mut self, failure: Option<String>, left_early: bool) -> Option<Report> {
        match (std::mem::replace(&mut self.state, State::Finished), &self.target) {
            (State::Linked(link), _) => {
                if let Err(error) = link.finish(&failure.map_or(Ending::FINISHED, Ending::failed)) {
                    self.give_up(&error.to_string());
                }
                None
            }
            (State::Local(mut log), _) => {
                let failure = failure.map(|failure| anyhow!(failure)).or(log.close().err()).map(Into::into);
                let length = if left_early { Length::Unknown } else { Length::AsAsked };
                Some(Report::of_run(&session::finish(
                    log.session,
                    Vec::new(),
                    End { failure, length, was_warned: false },
                )))
            }
            (State::Idle | State::Starting(_), Target::Here(_)) => {
                let silence = "no optimizer step was taken, so there is nothing to record; train inside the block, or pass \
                               step_on='backward' for updates by hand, or step_on='forward' for evaluation";
                Some(Report::of_error(anyhow!(failure.unwrap_or(silence.into()))))
            }
            _ => None,
        }
    }
}
