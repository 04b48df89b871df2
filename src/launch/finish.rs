//! Makes one run of the ranks' logs, once the command has ended.

use anyhow::Result;

use super::messages::Conclusion;
use super::rank_log::RankLog;
use super::{Config, requeue};
use crate::session::{self, End, Length, Plan, Run};
use crate::verdict::Gap;

/// Seals the logs, which are in the order of their ranks, and gives the verdict. `None` if there is no log.
pub fn finish(
    mut logs: Vec<RankLog>,
    plan: &Plan,
    config: &Config,
    conclusion: &Conclusion,
    was_warned: bool,
) -> Option<Run> {
    let mut failure = conclusion.failure.clone();
    if let Err(error) = retire_ranks(&mut logs, plan, config, conclusion.world_size) {
        failure = failure.or(Some(error.into()));
    }
    let mut length = Length::AsAsked;
    for log in logs.iter_mut().filter(|log| log.session.header().rank < conclusion.world_size) {
        match log.close() {
            Ok(own) => length = length.min(own),
            Err(error) => failure = failure.or(Some(error.into())),
        }
    }
    let mut sessions = logs.into_iter().map(|RankLog { mut session, .. }| {
        if conclusion.has_diverged {
            session.stop();
        }
        session
    });
    let mut run = session::finish(sessions.next()?, sessions.collect(), End { failure, length, was_warned });
    let elsewhere =
        conclusion.ranks_elsewhere.map(|[count, world_size]| Gap::RanksElsewhere { count, world_size });
    run.judgement.outcome_mut().add_gaps(elsewhere);
    Some(run)
}

/// Ends the logs of the ranks that an elastic restart has left out, so that the set still opens.
fn retire_ranks(logs: &mut Vec<RankLog>, plan: &Plan, config: &Config, world_size: u32) -> Result<()> {
    let Some(first) = logs.first().map(|log| &log.session) else { return Ok(()) };
    let (header, attempts) = (first.header().clone(), first.facts().attempts.clone());
    // After a restart from the beginning, the header has only the new ranks.
    for log in logs.extract_if(.., |log| log.session.header().rank >= world_size.max(header.world_size)) {
        log.session.discard();
    }
    for rank in world_size..header.world_size {
        if header.rank == 0
            && logs.iter().all(|log| log.session.header().rank != rank)
            && let Some(unfinished) = requeue::unfinished(plan, rank)
        {
            logs.push(RankLog::adopt(plan, config, &unfinished.path)?);
        }
        let without_it = attempts.iter().rev().take_while(|attempt| attempt.world_size <= rank);
        let last = without_it.map(|attempt| attempt.resumed_from).min();
        if let Some((log, last)) = logs.iter_mut().find(|log| log.session.header().rank == rank).zip(last) {
            log.retire(last)?;
        }
    }
    Ok(())
}
