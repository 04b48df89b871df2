//! Where a run's steps go: to its own session, or to those that rank 0 keeps for all ranks.

use anyhow::Result;

use super::ddp::{Relay, Team};
use crate::failure::Failure;
use crate::log::{Header, Step};
use crate::record::Recording;
use crate::session::{Plan, Run, Session};
use crate::verdict::{Gap, Side};

pub enum Judges<'a> {
    Own(Box<Session>),
    OfRankZero(Box<Relay<'a>>),
}

impl<'a> Judges<'a> {
    pub fn start(team: Option<&'a Team>, plan: &Plan, header: Header, recording: &Recording) -> Result<Self> {
        Ok(match team {
            Some(team) => Self::OfRankZero(Relay::start(team, plan, header, recording)?.into()),
            None => Self::Own(Session::start(plan, &header, recording)?.into()),
        })
    }

    /// Returns whether the run should go on.
    pub fn push(&mut self, step: &Step) -> Result<bool> {
        match self {
            Self::Own(session) => session.push(step),
            Self::OfRankZero(relay) => relay.push(step),
        }
    }

    pub fn has_diverged(&self) -> bool {
        match self {
            Self::Own(session) => session.has_diverged(),
            Self::OfRankZero(relay) => relay.has_diverged(),
        }
    }

    /// A rank above 0 has no result of its own.
    pub fn finish(self, failure: Option<Failure>) -> Option<Run> {
        match self {
            Self::Own(session) => Some(session.finish(failure)),
            Self::OfRankZero(relay) => relay.finish(failure),
        }
    }
}

/// Lets a run that `--duration` has ended pass on the steps that it took, and lists the rest of the reference.
///
/// Steps that the user has asked for with `--steps` stay missing, and so do those of a run that broke off.
pub fn excuse_steps_after_duration(run: &mut Run, config: &super::Config, plan: &Plan) {
    let is_early = |&last: &u64| config.duration.is_some() && last < config.num_steps.get();
    let Some(last) = run.facts.last_step.filter(is_early) else { return };
    run.judgement.outcome_mut().revise(|evidence| {
        if evidence.failure.is_some() || plan.options.steps.last.is_some() {
            return;
        }
        for gap in &mut evidence.gaps {
            if let Gap::StepsOnlyIn { side: Side::Reference, steps, .. } = gap
                && steps.spans.iter().all(|span| span[0] > last)
            {
                *gap = Gap::AfterDuration(steps.clone());
            }
        }
        evidence.gaps.dedup();
    });
}
