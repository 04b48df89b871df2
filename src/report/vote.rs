//! The report on a vote.

use serde_json::{Value, json};

use super::wording::{self, Remedies, listing, place};
use super::{Case, CauseView, LocationView, Report, indented, shortened};
use crate::verdict::Location;
use crate::vote::{Camp, Incomplete, Outlier, Standing, Tally, Vote, Voter};

const REMEDIES: Remedies = Remedies { can_choose_steps: true };

impl Report {
    pub fn of_vote(Vote { comparison, tally }: &Vote) -> Self {
        let mut report = Self::start_comparison(comparison, REMEDIES);
        let parting = |first: &Location| {
            format!(", from {}: {}", place(first, comparison.ranks), wording::location(first))
        };
        if let Some(first) = tally.incomplete.first() {
            let count = tally.incomplete.len();
            report.view.error = Some(format!(
                "{count} of the logs could not be compared; {}: {}",
                first.voter.name,
                reason(first)
            ));
        }
        report.headline = headline(tally, report.view.error.as_deref());
        let outlier =
            |outlier: &Outlier| format!("{}{}", outlier.voter.name, parting(&outlier.finding.location));
        report.summary = shortened(tally.outliers.iter().map(outlier)).collect();
        report.summary.extend(
            report.view.cause.iter().filter(|_| comparison.outcome.failed()).map(|cause| cause.text.clone()),
        );

        let camps: Vec<_> = tally.camps.iter().filter(|camp| camp.standing != Standing::Outlier).collect();
        if !camps.is_empty() {
            report.body.push("Camps of logs that agree:".into());
            let line = |camp: &Camp| members(camp) + &camp.first.as_ref().map(parting).unwrap_or_default();
            report.body.extend(indented(shortened(camps.into_iter().map(line))));
        }
        if !tally.incomplete.is_empty() {
            report.body.push("No verdict on:".into());
            let line = |log: &Incomplete| format!("{}: {}", log.voter.name, reason(log));
            report.body.extend(indented(shortened(tally.incomplete.iter().map(line))));
        }
        report.add_warnings(&comparison.warnings);
        report.add_context();
        report.cases = cases(tally, parting);
        report.add_tally(tally);
        report
    }

    fn add_tally(&mut self, tally: &Tally) {
        let with = |voter: &Voter, more: Value| -> Value {
            let fields = [json!(voter), more].into_iter().filter_map(|part| part.as_object().cloned());
            fields.flatten().collect()
        };
        let outlier = |Outlier { voter, finding }: &Outlier| {
            with(
                voter,
                json!({"first": LocationView::from(&finding.location), "cause": CauseView::from(&finding.cause)}),
            )
        };
        let camp = |Camp { members, standing, setup, differences, first }: &Camp| {
            let first = first.as_ref().map(LocationView::from);
            json!({"members": members, "standing": standing, "setup": setup, "differences": differences, "first": first})
        };
        self.view.outliers = tally.outliers.iter().map(outlier).collect();
        self.view.camps = tally.camps.iter().map(camp).collect();
        self.view.incomplete =
            tally.incomplete.iter().map(|log| with(&log.voter, json!({"error": reason(log)}))).collect();
    }
}

fn reason(log: &Incomplete) -> String {
    wording::obstacle(&log.outcome, REMEDIES).unwrap_or_default()
}

fn headline(tally: &Tally, error: Option<&str>) -> String {
    let count = |standing| -> usize {
        tally.camps.iter().filter(|camp| camp.standing == standing).map(|camp| camp.members.len()).sum()
    };
    let all = tally.incomplete.len() + tally.camps.iter().map(|camp| camp.members.len()).sum::<usize>();
    match (count(Standing::Undecided), count(Standing::Outlier), error) {
        (0, 0, Some(error)) => format!(": {error}"),
        (0, 0, None) if tally.camps.len() == 1 => format!(": all {all} logs agree"),
        (0, 0, None) => match count(Standing::Alone) {
            0 => format!(": no outlier among {all} logs, in {} setups", tally.camps.len()),
            alone => format!(
                ": no outlier among {} logs; {alone} more could not be compared, since no other has that setup",
                all - alone
            ),
        },
        (0, 1, _) => format!(": 1 of {all} logs disagrees with the majority"),
        (0, outliers, _) => format!(": {outliers} of {all} logs disagree with the majority"),
        (undecided, ..) => format!(": there is no majority among {undecided} logs"),
    }
}

fn members(camp: &Camp) -> String {
    let changes: Vec<_> = camp
        .differences
        .iter()
        .map(|change| format!("{} {}", change.name, wording::change(change)))
        .collect();
    let setup = match camp.setup {
        0 => String::new(),
        _ => format!(" in another setup ({})", listing(&changes)),
    };
    format!("{}{setup}: {}", camp.members.len(), listing(&camp.members))
}

/// There is one for each log that has a verdict of its own.
fn cases(tally: &Tally, parting: impl Fn(&Location) -> String) -> Vec<Case> {
    let case = |name: &String, exit_code, text| Case { name: name.clone(), exit_code, text };
    let majorities = tally.camps.iter().filter(|camp| camp.standing == Standing::Majority);
    let agreeing = majorities.flat_map(|camp| &camp.members).map(|name| case(name, 0, String::new()));
    let outliers = tally.outliers.iter().map(|Outlier { voter, finding }| {
        case(&voter.name, 1, format!("disagrees with the majority{}", parting(&finding.location)))
    });
    let incomplete = tally.incomplete.iter().map(|log| case(&log.voter.name, 2, reason(log)));
    outliers.chain(incomplete).chain(agreeing).collect()
}
