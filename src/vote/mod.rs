//! One workload on many nodes, and no reference: who disagrees with the majority, and from where?

mod ballot;
mod election;
mod files;

use std::collections::HashMap;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use serde::Serialize;
use serde_json::Value;

pub use ballot::Voter;

use crate::compare::{
    Cause, Findings, Location, Options, SettingDifference, Verdict, Warning, list_differences, merge,
};
use crate::log::Settings;
use crate::text::listing;
use election::{Class, Election};

/// What a vote found, beside the findings on its first outlier.
#[derive(Default, Serialize)]
pub struct Vote {
    pub outliers: Vec<Outlier>,
    pub camps: Vec<Camp>,
    /// Logs that could not be read or compared to their end.
    pub incomplete: Vec<Incomplete>,
}

#[derive(Serialize)]
pub struct Outlier {
    #[serde(flatten)]
    pub voter: Voter,
    pub first: Option<Location>,
    pub cause: Option<Cause>,
}

#[derive(Serialize)]
pub struct Incomplete {
    #[serde(flatten)]
    pub voter: Voter,
    pub error: String,
}

/// Logs that agree with each other.
#[derive(Serialize)]
pub struct Camp {
    pub members: Vec<String>,
    pub standing: Standing,
    /// Numbers the configurations and environments, from 0 for the most common.
    pub setup: usize,
    /// How its setup differs from that one.
    pub differences: Vec<SettingDifference>,
    /// Where it parts from the largest camp of its setup.
    pub first: Option<Location>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Standing {
    Majority,
    Outlier,
    /// Its setup has no majority.
    Undecided,
    /// No other log of its setup could be compared with it.
    Alone,
}

#[derive(Default)]
struct Constituency {
    setup: Settings,
    classes: Vec<Class>,
    by_hash: HashMap<u64, usize>,
}

impl Constituency {
    fn size(&self) -> usize {
        self.classes.iter().map(|class| class.voters.len()).sum()
    }
}

pub fn vote(paths: &[PathBuf], options: &Options) -> Result<(Findings, Vote)> {
    let mut vote = Vote::default();
    let (mut constituencies, skipped) = gather(paths, options, &mut vote)?;
    let count = constituencies.iter().map(Constituency::size).sum::<usize>() + vote.incomplete.len();
    let unreadable = vote.incomplete.first().map(|log| format!(" ({})", log.error)).unwrap_or_default();
    ensure!(
        count >= 2,
        "a vote needs two logs or more, and found {count}{unreadable}; name their files or their folder"
    );

    constituencies.sort_by_cached_key(|constituency| std::cmp::Reverse(constituency.size()));
    let common = constituencies.first().map(|first| first.setup.clone()).unwrap_or_default();
    let mut all = Vec::new();
    let untraced = Options { trace: false, ..options.clone() };
    for (setup, Constituency { setup: settings, classes, .. }) in constituencies.into_iter().enumerate() {
        let mut differences = Vec::new();
        list_differences("setup", "", &common, &settings, &mut differences);
        let mut election = election::hold(classes, &untraced);
        if options.trace {
            trace_first_dissent(&mut election, options);
        }
        all.extend(vote.add(election, setup, &differences));
    }

    let mut findings = merge(all);
    findings.error = vote.error();
    if findings.first.is_none() || findings.passed {
        findings.passed &= findings.error.is_none();
        findings.verdict = if findings.passed { findings.verdict } else { Verdict::Incomplete };
    }
    let alone =
        vote.camps.iter().filter(|camp| camp.standing == Standing::Alone).flat_map(|camp| &camp.members);
    for (names, remark) in
        [(alone.collect::<Vec<_>>(), "no other log has its setup"), (skipped.iter().collect(), "no logs")]
    {
        let names: Vec<_> = names.into_iter().map(String::as_str).collect();
        findings.not_compared.extend((!names.is_empty()).then(|| format!("{}: {remark}", listing(names))));
    }
    Ok((findings, vote))
}

/// Reads each log once. Also returns the files in the folders that are no logs.
fn gather(paths: &[PathBuf], options: &Options, vote: &mut Vote) -> Result<(Vec<Constituency>, Vec<String>)> {
    let (mut constituencies, mut by_setup) = (Vec::<Constituency>::new(), HashMap::new());
    let (mut failures, mut logs) = (Vec::new(), Vec::new());
    for candidate in files::find(paths)? {
        let ballots = match ballot::cast(&candidate.path, options) {
            Ok(ballots) => ballots,
            Err(error) => {
                failures.push((candidate, error));
                continue;
            }
        };
        logs.push(candidate.path);
        for ballot in ballots {
            let mut key = Value::Object(ballot.setup.clone());
            key.sort_all_objects();
            let index = *by_setup.entry(key.to_string()).or_insert(constituencies.len());
            if index == constituencies.len() {
                constituencies.push(Constituency { setup: ballot.setup, ..Constituency::default() });
            }
            let Constituency { classes, by_hash, .. } = &mut constituencies[index];
            let class = *by_hash.entry(ballot.hash).or_insert(classes.len());
            match classes.get_mut(class) {
                Some(class) => class.voters.push(ballot.voter),
                None => classes.push(Class { voters: vec![ballot.voter], content: ballot.content }),
            }
        }
    }
    let [damaged, skipped] = files::sort_out(&logs, failures);
    for (file, error) in damaged {
        vote.incomplete
            .push(Incomplete { voter: Voter::new(&file.path, None, None), error: format!("{error:#}") });
    }
    Ok((constituencies, skipped.iter().map(|(file, _)| file.path.display().to_string()).collect()))
}

/// The page shows the earliest outlier against the majority.
fn trace_first_dissent(election: &mut Election, options: &Options) {
    let classes = &mut election.classes;
    let Some(winner) = classes.iter().position(|(_, findings)| findings.passed) else { return };
    let dissent = (0..classes.len()).filter(|&index| election::differs(&classes[index].1));
    let shown =
        dissent.min_by_key(|&index| classes[index].1.first.as_ref().map(Location::moment)).unwrap_or(winner);
    classes[shown].1.trace = classes[winner].0.content.compare(&classes[shown].0.content, options).trace;
}

impl Vote {
    /// Returns the findings that speak for this setup.
    fn add(
        &mut self,
        Election { classes, has_majority }: Election,
        setup: usize,
        differences: &[SettingDifference],
    ) -> Vec<Findings> {
        let camp = |members, standing, first| Camp {
            members,
            standing,
            setup,
            differences: differences.into(),
            first,
        };
        let (mut agreeing, mut dissenting, mut all) = (Vec::new(), Vec::new(), Vec::new());
        for (Class { voters, .. }, mut findings) in classes {
            for warning in &mut findings.warnings {
                let name = warning.text.trim_end_matches(Warning::ON_BOTH_SIDES);
                warning.text = format!(
                    "{name} is NaN or infinite in {}",
                    listing(voters.iter().map(|voter| voter.name.as_str()).collect())
                );
            }
            let names = voters.iter().map(|voter| voter.name.clone());
            if findings.passed {
                agreeing.extend(names);
            } else if election::differs(&findings) {
                let standing = if has_majority { Standing::Outlier } else { Standing::Undecided };
                dissenting.push(camp(names.collect(), standing, findings.first.clone()));
                let outlier =
                    |voter| Outlier { voter, first: findings.first.clone(), cause: findings.cause.clone() };
                self.outliers.extend(voters.into_iter().filter(|_| has_majority).map(outlier));
            } else {
                let error = findings.error.unwrap_or_default();
                self.incomplete
                    .extend(voters.into_iter().map(|voter| Incomplete { voter, error: error.clone() }));
                continue;
            }
            all.push(findings);
        }
        let standing = match agreeing.len() {
            0 => return all,
            _ if !has_majority => Standing::Undecided,
            1 => Standing::Alone,
            _ => Standing::Majority,
        };
        self.camps.push(camp(agreeing, standing, None));
        self.camps.append(&mut dissenting);
        all
    }

    /// Why the vote cannot pass, even with no outlier.
    fn error(&self) -> Option<String> {
        if let Some(Incomplete { voter, error }) = self.incomplete.first() {
            return Some(format!(
                "{} of the logs could not be compared; {}: {error}",
                self.incomplete.len(),
                voter.name
            ));
        }
        self.camps.iter().all(|camp| camp.standing == Standing::Alone).then(|| {
            "nothing was compared: no two logs have the same configuration, environment and rank; run one workload \
             on equal machines, or use samerun compare"
                .into()
        })
    }
}
