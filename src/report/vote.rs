//! A vote, for people and as cases.

use super::Case;
use super::text::{self, place, shortened};
use crate::compare::{Findings, Location};
use crate::text::listing;
use crate::vote::{Camp, Standing, Vote};

pub fn lines(vote: &Vote, findings: &Findings) -> Vec<String> {
    let mut lines = vec![headline(vote, findings)];
    let outliers = vote
        .outliers
        .iter()
        .map(|outlier| format!("  {}{}", outlier.voter.name, parting(outlier.first.as_ref(), findings)));
    lines.extend(shortened(outliers));
    lines.extend(findings.cause.iter().filter(|_| !findings.passed).map(|cause| format!("  {}", cause.text)));
    let camps: Vec<_> = vote.camps.iter().filter(|camp| camp.standing != Standing::Outlier).collect();
    lines.extend((!camps.is_empty()).then(|| "Camps of logs that agree:".into()));
    lines.extend(shortened(camps.into_iter().map(|camp| camp_line(camp, findings))));
    lines.extend((!vote.incomplete.is_empty()).then(|| "No verdict on:".into()));
    lines.extend(shortened(vote.incomplete.iter().map(|log| format!("  {}: {}", log.voter.name, log.error))));
    lines.extend(findings.warnings.iter().map(text::warning));
    lines.extend(text::context(findings));
    lines
}

fn headline(vote: &Vote, findings: &Findings) -> String {
    let count = |standing| -> usize {
        vote.camps.iter().filter(|camp| camp.standing == standing).map(|camp| camp.members.len()).sum()
    };
    let all = vote.incomplete.len() + vote.camps.iter().map(|camp| camp.members.len()).sum::<usize>();
    let word = text::verdict_word(findings.verdict);
    match (count(Standing::Undecided), count(Standing::Outlier), &findings.error) {
        (0, 0, Some(error)) => format!("{word}: {error}"),
        (0, 0, None) if vote.camps.len() == 1 => format!("{word}: all {all} logs agree"),
        (0, 0, None) => format!("{word}: no outlier among {all} logs, in {} setups", vote.camps.len()),
        (0, 1, _) => format!("{word}: 1 of {all} logs disagrees with the majority"),
        (0, outliers, _) => format!("{word}: {outliers} of {all} logs disagree with the majority"),
        (undecided, ..) => format!("{word}: there is no majority among {undecided} logs"),
    }
}

fn parting(first: Option<&Location>, findings: &Findings) -> String {
    first.map(|first| format!(", from {}: {}", place(first, findings), first.text)).unwrap_or_default()
}

fn camp_line(camp: &Camp, findings: &Findings) -> String {
    let members = listing(camp.members.iter().map(String::as_str).collect());
    let changes: Vec<_> =
        camp.differences.iter().map(|change| format!("{} {}", change.name, change.change())).collect();
    let setup = match camp.setup {
        0 => String::new(),
        _ => format!(" in another setup ({})", listing(changes.iter().map(String::as_str).collect())),
    };
    format!("  {}{setup}: {members}{}", camp.members.len(), parting(camp.first.as_ref(), findings))
}

/// One for each log that has a verdict of its own.
pub fn cases(vote: &Vote, findings: &Findings) -> Vec<Case> {
    let case = |name: &String, exit_code, text| Case { name: name.clone(), exit_code, text };
    let majorities = vote.camps.iter().filter(|camp| camp.standing == Standing::Majority);
    let agreeing = majorities.flat_map(|camp| &camp.members).map(|name| case(name, 0, String::new()));
    let outliers = vote.outliers.iter().map(|outlier| {
        case(
            &outlier.voter.name,
            1,
            format!("disagrees with the majority{}", parting(outlier.first.as_ref(), findings)),
        )
    });
    let incomplete = vote.incomplete.iter().map(|log| case(&log.voter.name, 2, log.error.clone()));
    outliers.chain(incomplete).chain(agreeing).collect()
}
