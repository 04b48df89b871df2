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

use crate::compare::{Comparison, Options, list_differences};
use crate::log::Settings;
use crate::verdict::{Concern, Finding, Gap, Location, Outcome, Question, SettingDifference};
use ballot::{Ballot, Content};
use election::{Class, Election};

/// The result of a vote.
pub struct Vote {
    /// The comparison of the first outlier with its majority. Its outcome is that of the whole vote.
    pub comparison: Comparison,
    pub tally: Tally,
}

/// How each log fared.
#[derive(Default)]
pub struct Tally {
    pub outliers: Vec<Outlier>,
    pub camps: Vec<Camp>,
    /// Logs that could not be read or compared to their end.
    pub incomplete: Vec<Incomplete>,
}

pub struct Outlier {
    pub voter: Voter,
    pub finding: Finding,
}

pub struct Incomplete {
    pub voter: Voter,
    /// It has no verdict, and its evidence tells why.
    pub outcome: Outcome,
}

/// Why a vote cannot be held.
#[derive(Debug, thiserror::Error)]
#[error(
    "a vote needs two logs or more, and found {count}{}; name their files or their folder",
    .unreadable.as_ref().map(|failure| format!(" ({failure})")).unwrap_or_default()
)]
struct TooFewLogs {
    count: usize,
    unreadable: Option<crate::failure::Failure>,
}

/// Logs that agree with each other.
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

/// The logs of one configuration and environment, which owe each other the same bits.
#[derive(Default)]
struct SetupGroup {
    setup: Settings,
    classes: Vec<Class>,
    by_hash: HashMap<u64, usize>,
}

impl SetupGroup {
    fn size(&self) -> usize {
        self.classes.iter().map(|class| class.voters.len()).sum()
    }
}

/// `expected` is how many logs there should be, if the user knows.
pub fn vote(paths: &[PathBuf], expected: Option<usize>, options: &Options) -> Result<Vote> {
    let mut tally = Tally::default();
    let (mut groups, skipped) = gather(paths, options, &mut tally)?;
    let count = groups.iter().map(SetupGroup::size).sum::<usize>() + tally.incomplete.len();
    let unreadable = tally.incomplete.first().and_then(|log| log.outcome.evidence().failure.clone());
    ensure!(count >= 2, TooFewLogs { count, unreadable });

    groups.sort_by_cached_key(|group| std::cmp::Reverse(group.size()));
    let common = groups.first().map(|first| first.setup.clone()).unwrap_or_default();
    let mut all = Vec::new();
    let untraced = Options { trace: false, ..options.clone() };
    for (setup, SetupGroup { setup: settings, classes, .. }) in groups.into_iter().enumerate() {
        let mut differences = Vec::new();
        list_differences("setup", "", &common, &settings, &mut differences);
        let mut election = election::hold(classes, &untraced);
        if options.trace {
            trace_first_dissent(&mut election, options);
        }
        all.extend(tally.add(election, setup, &differences));
    }

    let mut comparison = Comparison::merge(all);
    comparison.outcome.revise(|evidence| {
        evidence.gaps.splice(0..0, tally.gaps(expected));
        evidence.gaps.extend((!skipped.is_empty()).then_some(Gap::FilesThatAreNoLogs(skipped)));
    });
    Ok(Vote { comparison, tally })
}

/// Reads each log once. Also returns the files in the folders that are no logs.
fn gather(paths: &[PathBuf], options: &Options, tally: &mut Tally) -> Result<(Vec<SetupGroup>, Vec<String>)> {
    let (mut groups, mut by_setup) = (Vec::<SetupGroup>::new(), HashMap::new());
    let (mut failures, mut logs) = (Vec::new(), Vec::new());
    let mut cast = Vec::new();
    for candidate in files::find(paths)? {
        match ballot::cast(&candidate.path, options) {
            Ok(ballots) => cast.push((candidate, ballots)),
            Err(error) => failures.push((candidate, error)),
        }
    }
    // A job's output often lies in the folder of its logs, and must not vote beside them.
    let is_console = |ballots: &[Ballot]| ballots.iter().all(|ballot| ballot.content.is_console());
    let ballots = cast.iter().flat_map(|(_, ballots)| ballots);
    let others: Vec<_> = ballots.map(|ballot| &ballot.content).filter(|own| !own.is_console()).collect();
    // A single table beside them, as of a GPU monitor, does not make them that.
    let has_other_logs = !matches!(others[..], [] | [Content::Foreign(_)]);
    let outputs: Vec<_> = cast
        .extract_if(.., |(file, ballots)| has_other_logs && !file.is_named && is_console(ballots))
        .collect();
    for (candidate, ballots) in cast {
        logs.push(candidate.path);
        for ballot in ballots {
            let mut key = Value::Object(ballot.setup.clone());
            key.sort_all_objects();
            let index = *by_setup.entry(key.to_string()).or_insert(groups.len());
            if index == groups.len() {
                groups.push(SetupGroup { setup: ballot.setup, ..SetupGroup::default() });
            }
            let SetupGroup { classes, by_hash, .. } = &mut groups[index];
            let class = *by_hash.entry(ballot.hash).or_insert(classes.len());
            match classes.get_mut(class) {
                Some(class) => class.voters.push(ballot.voter),
                None => classes.push(Class { voters: vec![ballot.voter], content: ballot.content }),
            }
        }
    }
    let [damaged, skipped] = files::sort_out(&logs, failures);
    for (file, error) in damaged {
        let outcome = Outcome::of_failure(Question::IsSame, error);
        tally.incomplete.push(Incomplete { voter: Voter::new(&file.path, None, None), outcome });
    }
    let skipped = skipped.iter().map(|(file, _)| file).chain(outputs.iter().map(|(file, _)| file));
    Ok((groups, skipped.map(|file| file.path.display().to_string()).collect()))
}

/// The page shows the earliest outlier against the majority.
fn trace_first_dissent(election: &mut Election, options: &Options) {
    let classes = &mut election.classes;
    let Some(winner) = classes.iter().position(|(_, comparison)| comparison.outcome.passed()) else { return };
    let dissent = (0..classes.len()).filter(|&index| classes[index].1.outcome.failed());
    let shown = dissent
        .min_by_key(|&index| classes[index].1.outcome.location().map(Location::moment))
        .unwrap_or(winner);
    classes[shown].1.trace = classes[winner].0.content.compare(&classes[shown].0.content, options).trace;
}

impl Tally {
    /// Returns the comparisons that speak for this setup.
    fn add(
        &mut self,
        Election { classes, has_majority }: Election,
        setup: usize,
        differences: &[SettingDifference],
    ) -> Vec<Comparison> {
        let camp = |members, standing, first| Camp {
            members,
            standing,
            setup,
            differences: differences.into(),
            first,
        };
        let (mut agreeing, mut dissenting, mut all) = (Vec::new(), Vec::new(), Vec::new());
        for (Class { voters, .. }, mut comparison) in classes {
            let names: Vec<_> = voters.iter().map(|voter| voter.name.clone()).collect();
            for warning in &mut comparison.warnings.0 {
                if let Concern::NonFiniteOnBothSides { metric } = &warning.concern {
                    warning.concern =
                        Concern::NonFiniteInLogs { metric: metric.clone(), logs: names.clone() };
                }
            }
            let outcome = &comparison.outcome;
            match outcome.finding().filter(|_| outcome.failed()) {
                _ if outcome.passed() => agreeing.extend(names),
                Some(finding) if has_majority => {
                    dissenting.push(camp(names, Standing::Outlier, Some(finding.location.clone())));
                    self.outliers
                        .extend(voters.into_iter().map(|voter| Outlier { voter, finding: finding.clone() }));
                }
                Some(finding) => {
                    dissenting.push(camp(names, Standing::Undecided, Some(finding.location.clone())))
                }
                None => {
                    self.incomplete.extend(
                        voters.into_iter().map(|voter| Incomplete { voter, outcome: outcome.clone() }),
                    );
                    continue;
                }
            }
            all.push(comparison);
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

    /// What the vote has left out, beside what its comparisons have.
    fn gaps(&self, expected: Option<usize>) -> Vec<Gap> {
        let is_alone = |camp: &&Camp| camp.standing == Standing::Alone;
        let mut gaps = Vec::new();
        if !self.incomplete.is_empty() {
            gaps.push(Gap::LogsWithoutVerdict { count: self.incomplete.len() });
        } else if self.camps.iter().all(|camp| is_alone(&camp)) {
            gaps.push(Gap::NoTwoLogsAlike);
        }
        let checked = self.camps.iter().filter(|camp| !is_alone(camp)).map(|camp| camp.members.len()).sum();
        gaps.extend(
            expected
                .filter(|&expected| checked < expected)
                .map(|expected| Gap::LogsMissing { checked, expected }),
        );
        let alone: Vec<_> =
            self.camps.iter().filter(is_alone).flat_map(|camp| camp.members.clone()).collect();
        gaps.extend((!alone.is_empty()).then_some(Gap::LogsAlone(alone)));
        gaps
    }
}
