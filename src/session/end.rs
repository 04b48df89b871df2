//! Ends the sessions of all ranks together, since their logs replace the old ones together or not at all.

use super::golden::{self, Kept, NotReplaced};
use super::replacement::{self, Replacement};
use super::{Judgement, Run, Session};
use crate::failure::Failure;
use crate::log::{self, Ending, UnseenKind, ranks};
use crate::verdict::{Evidence, Gap, Outcome, Question};

/// How a run has ended.
pub struct End {
    /// What kept it from its proper end.
    pub failure: Option<Failure>,
    pub length: Length,
    /// Whether it had a signal with which schedulers announce a preemption.
    pub was_warned: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Length {
    /// It took fewer steps than the user asked for.
    Short,
    /// The user has not said how many it should take.
    Unknown,
    AsAsked,
}

/// Seals the logs and gives the verdict over all ranks.
pub fn finish(first: Session, others: Vec<Session>, End { mut failure, length, was_warned }: End) -> Run {
    let mut sessions: Vec<_> = [first].into_iter().chain(others).collect();
    let has_diverged = sessions.iter().any(Session::has_diverged);
    for twins in
        sessions.iter_mut().filter_map(|session| session.calibrator.as_mut()).filter(|_| !has_diverged)
    {
        failure = failure.or_else(|| twins.expect_end().err().map(Into::into));
    }
    let kept = reason_to_keep(&sessions, length).filter(|_| failure.is_none());
    let ending = match &failure {
        Some(failure) => Ending::failed(failure.to_string()),
        None if has_diverged => Ending {
            outcome: log::Outcome::Stopped,
            reason: Some("samerun had found a divergence or a fault".into()),
            may_continue: kept.is_some(),
        },
        None => Ending {
            reason: kept.as_ref().map(Kept::to_string),
            may_continue: kept.is_some()
                || length == Length::Short
                || (was_warned && length == Length::Unknown),
            ..Ending::FINISHED
        },
    };
    for session in &mut sessions {
        if let Some(writer) = &mut session.writer {
            match writer.finish(&ending) {
                Ok(()) => session.facts.log = Some(writer.path().into()),
                Err(error) => failure = failure.or(Some(error.into())),
            }
        }
    }

    let own: Vec<_> = sessions.iter().map(|session| session.header.rank).collect();
    let is_staged = sessions.iter().any(Session::is_staged);
    let Session { plan, header, facts, .. } = &mut sessions[0];
    if let Some(set) = plan.generate.as_ref().filter(|_| is_staged && failure.is_none()) {
        match &kept {
            Some(Kept::Faulty) => {}
            Some(reason) => failure = Some(NotReplaced { set: set.clone(), reason: reason.clone() }.into()),
            None => {
                let replacement = plan.force.then(|| replacement::judge(set, header, &own));
                let is_done = match replacement {
                    Some(Replacement::Needless) => golden::discard_partials(set, &own).map(|()| true),
                    _ => golden::replace_set(set, header, &own),
                };
                match is_done {
                    Ok(true) => facts.log = Some(ranks::path(set, header.rank)),
                    Ok(false) => facts.awaits_other_ranks = true,
                    Err(error) => failure = Some(error.into()),
                }
                facts.replacement = replacement.filter(|_| failure.is_none());
            }
        }
        facts.kept = kept;
    }

    let mut run = sessions.remove(0).judge(failure.clone());
    for session in sessions {
        run.judgement = run.judgement.merge(session.judge(failure.clone()).judgement);
    }
    run
}

/// A log that is written beside a comparison is no golden one.
fn reason_to_keep(sessions: &[Session], length: Length) -> Option<Kept> {
    let first = &sessions[0];
    let set = first.plan.generate.as_ref().filter(|_| first.plan.compare.is_none())?;
    if !sessions.iter().any(Session::is_staged) {
        None
    } else if sessions.iter().any(|session| {
        session.has_diverged || session.monitor.as_ref().is_some_and(|own| own.fault().is_some())
    }) {
        Some(Kept::Faulty)
    } else if sessions.iter().any(|session| session.finiteness.is_broken()) {
        Some(Kept::NonFinite)
    } else if sessions.iter().any(|session| session.may_be_a_tail) {
        Some(Kept::MayBeATail)
    } else if !first.plan.force
        && sessions.iter().any(|session| session.facts.unseen.contains(&UnseenKind::FirstTakeDiffered.into()))
    {
        Some(Kept::OtherBits)
    } else if length == Length::AsAsked {
        None
    } else {
        let (steps, old_steps) = (first.facts.steps, golden::steps_of(&ranks::path(set, first.header.rank)));
        (steps < old_steps).then_some(Kept::Short { steps, old_steps })
    }
}

impl Session {
    /// Whether its log is written under another name, until it may replace the old one.
    fn is_staged(&self) -> bool {
        let paths = self.writer.as_ref().zip(self.plan.generate.as_ref());
        paths.is_some_and(|(writer, set)| {
            writer.path() == log::replace::partial(&ranks::path(set, self.header.rank))
        })
    }

    fn judge(self, failure: Option<Failure>) -> Run {
        let facts = self.facts;
        let comparison = self.comparison.map(|comparison| comparison.finish(failure.clone(), &facts.unseen));
        let gathered =
            self.is_gathered.then(|| self.plan.gathering.finish(&self.plan, failure.clone(), &facts.unseen));
        let settled = self.settled.map(|mut settled| {
            settled.outcome.revise(|evidence| evidence.failure = evidence.failure.take().or(failure.clone()));
            settled
        });
        let comparison = settled.or(comparison).or(gathered);
        let health = self.monitor.map(|mut monitor| {
            if let Some(tally) = &mut monitor.tally {
                tally.replica_steps = self.plan.replicas.steps_compared();
            }
            monitor.finish(failure.clone(), &facts.unseen)
        });
        let is_empty = facts.steps_kept == 0 && self.sampling.skips_steps();
        let judgement = match (comparison, health) {
            (Some(comparison), Some(health)) => Judgement::of_both(comparison, health),
            (Some(comparison), None) => Judgement::Compared(comparison.into()),
            (None, Some(health)) => Judgement::Checked(health.into()),
            (None, None) => Judgement::Recorded(
                Outcome::of(Evidence {
                    examined: facts.steps,
                    gaps: facts
                        .unseen
                        .iter()
                        .cloned()
                        .map(Gap::Unseen)
                        .chain(is_empty.then_some(Gap::NoStepSampled))
                        .collect(),
                    failure,
                    ..Evidence::none(Question::DidFinish)
                })
                .into(),
            ),
        };
        Run { facts, judgement }
    }
}
