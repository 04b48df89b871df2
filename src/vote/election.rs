//! The vote among the logs of one setup.

use std::cmp::Reverse;

use super::ballot::{Content, Voter};
use crate::compare::{Comparison, Options};

/// Only the largest classes stand, which keeps the comparisons in proportion to the logs.
const MOST_CANDIDATES: usize = 3;

/// Logs with the same hash.
pub struct Class {
    pub voters: Vec<Voter>,
    pub content: Content,
}

pub struct Election {
    /// Each class has its comparison against the winner or, if there is none, the strongest candidate.
    pub classes: Vec<(Class, Comparison)>,
    pub has_majority: bool,
}

fn differs(comparison: &Comparison) -> bool {
    comparison.outcome.failed()
}

pub fn hold(mut classes: Vec<Class>, options: &Options) -> Election {
    classes.sort_by_cached_key(|class| Reverse((class.voters.len(), class.content.detail())));
    let compare =
        |reference: usize, run: usize| classes[reference].content.compare(&classes[run].content, options);
    let against =
        |candidate: usize| (0..classes.len()).map(|run| compare(candidate, run)).collect::<Vec<_>>();
    let count = |results: &[Comparison], counts: fn(&Comparison) -> bool| -> usize {
        classes
            .iter()
            .zip(results)
            .filter(|(_, comparison)| counts(comparison))
            .map(|(class, _)| class.voters.len())
            .sum()
    };
    // A log that does not even equal itself is cut off or empty, and cannot stand.
    let own: Vec<_> = (0..classes.len()).map(|class| compare(class, class)).collect();
    let whole = (0..classes.len()).filter(|&class| own[class].outcome.passed());
    // A log with fewer metrics, steps or digits can agree with two that differ from each other.
    let richest = whole.clone().min_by_key(|&class| Reverse(classes[class].content.detail()));
    let richest = richest.map(|class| (class, against(class)));

    let mut best: Option<(Vec<Comparison>, usize, bool)> = None;
    for candidate in whole.take(MOST_CANDIDATES) {
        let known =
            richest.as_ref().filter(|(class, _)| *class == candidate).map(|(_, results)| results.clone());
        let results = known.unwrap_or_else(|| against(candidate));
        let hides_a_difference = richest.as_ref().is_some_and(|(class, finer)| {
            results[*class].outcome.passed()
                && results.iter().zip(finer).any(|(own, finer)| !differs(own) && differs(finer))
        });
        let agreeing = count(&results, |comparison| comparison.outcome.passed());
        let wins = agreeing > count(&results, differs);
        if !hides_a_difference && (wins || best.as_ref().is_none_or(|&(_, most, _)| agreeing > most)) {
            best = Some((results, agreeing, wins));
            if wins {
                break;
            }
        }
    }
    let fallback = || (richest.map_or(own, |(_, results)| results), false);
    let (results, has_majority) = best.map_or_else(fallback, |(results, _, wins)| (results, wins));
    Election { classes: classes.into_iter().zip(results).collect(), has_majority }
}
