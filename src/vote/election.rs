//! The vote among the logs of one setup.

use super::ballot::{Content, Voter};
use crate::compare::{Findings, Options, Verdict};

/// Only the largest classes stand, which keeps the comparisons in proportion to the logs.
const MOST_CANDIDATES: usize = 3;

/// Logs with the same hash.
pub struct Class {
    pub voters: Vec<Voter>,
    pub content: Content,
}

pub struct Election {
    /// Each with its comparison against the winner or, if there is none, the strongest candidate.
    pub classes: Vec<(Class, Findings)>,
    pub has_majority: bool,
}

pub fn differs(findings: &Findings) -> bool {
    matches!(findings.verdict, Verdict::Diverged | Verdict::Rounding) && !findings.passed
}

pub fn hold(mut classes: Vec<Class>, options: &Options) -> Election {
    classes.sort_by_key(|class| std::cmp::Reverse(class.voters.len()));
    // A log that does not even equal itself is cut off or empty, and cannot stand.
    let own: Vec<_> = classes.iter().map(|class| class.content.compare(&class.content, options)).collect();
    let candidates = classes.iter().zip(&own).filter(|(_, own)| own.passed).take(MOST_CANDIDATES);
    let count = |results: &[Findings], counts: fn(&Findings) -> bool| -> usize {
        classes
            .iter()
            .zip(results)
            .filter(|(_, findings)| counts(findings))
            .map(|(class, _)| class.voters.len())
            .sum()
    };
    let mut best: Option<(Vec<Findings>, usize, bool)> = None;
    for (candidate, itself) in candidates {
        let against = |class: &Class| match std::ptr::eq(class, candidate) {
            true => itself.clone(),
            false => candidate.content.compare(&class.content, options),
        };
        let results: Vec<_> = classes.iter().map(against).collect();
        let agreeing = count(&results, |findings| findings.passed);
        let wins = agreeing > count(&results, differs);
        if wins || best.as_ref().is_none_or(|&(_, most, _)| agreeing > most) {
            best = Some((results, agreeing, wins));
        }
        if wins {
            break;
        }
    }
    let (results, has_majority) = best.map_or((own, false), |(results, _, wins)| (results, wins));
    Election { classes: classes.into_iter().zip(results).collect(), has_majority }
}
