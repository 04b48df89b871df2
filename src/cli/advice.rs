//! Chooses the command that the user should run next.

use std::borrow::Cow;
use std::ffi::{OsStr, OsString};
use std::path::Path;

use clap::ValueEnum;

use crate::compare::{Comparison, is_inert};
use crate::launch::{Config, StepOn, Strict};
use crate::log::Reader;
use crate::report::{NextCommand, Purpose};
use crate::secret::mask;
use crate::session::{Judgement, Run};
use crate::verdict::{Cause, CauseKind, Finding, Gap, Outcome, Verdict};

/// What is needed to spell out a command.
pub struct Advisor<'a> {
    /// What the user typed, without the program's name.
    pub typed: &'a [OsString],
    /// The command that makes such runs: `train` or `record`.
    pub source: &'a str,
}

impl Advisor<'_> {
    pub fn after_run(&self, run: &Run, reference: Option<&Path>) -> Option<NextCommand> {
        match &run.judgement {
            Judgement::Compared(comparison) => self.after_comparison(comparison, reference?),
            Judgement::Recorded(outcome) if outcome.passed() => {
                let log = run.facts.log.as_deref().filter(|log| log.is_file())?;
                Some(NextCommand { purpose: Purpose::CheckAgainstNewLog, command: self.rerun(log) })
            }
            _ => None,
        }
    }

    pub fn after_comparison(&self, comparison: &Comparison, reference: &Path) -> Option<NextCommand> {
        let outcome = &comparison.outcome;
        if let Some(next) = self.in_full(outcome, reference) {
            return Some(next);
        }
        let Finding { location: first, cause } = outcome.finding().filter(|_| outcome.failed())?;
        let is_rounding = outcome.is(Verdict::Rounding);
        let (purpose, command) = match cause.kind() {
            _ if is_rounding
                && (outcome.evidence().failure.is_some() || outcome.blocking_gap().is_some()) =>
            {
                return None;
            }
            CauseKind::Rounding if is_rounding => (Purpose::AcceptRounding, self.allowing_rounding()),
            CauseKind::Init | CauseKind::Data | CauseKind::Rng
                if first.step <= 1 && is_unseeded(reference) =>
            {
                (
                    Purpose::Seed,
                    format!(
                        "samerun record --enable-determinism --generate-log seeded.jsonl{}",
                        self.script()
                    ),
                )
            }
            _ if first.tensor.is_none() => {
                let flags = format!(" --check-step {} --generate-log detailed.jsonl", first.step);
                (Purpose::NameTheTensor, self.rerun_with(reference, &flags))
            }
            _ if self.source == "train" && !comparison.differences.iter().all(is_inert) => {
                (Purpose::UseReferenceSettings, self.rerun(reference))
            }
            CauseKind::Corruption | CauseKind::Unknown => (Purpose::Repeat, self.rerun(reference)),
            _ => (
                Purpose::ShowReferenceStep,
                format!("samerun show {} --step {}", quoted(reference), first.step),
            ),
        };
        Some(NextCommand { purpose, command })
    }

    /// After a difference between logs that are light or leave out steps.
    fn in_full(&self, outcome: &Outcome, reference: &Path) -> Option<NextCommand> {
        let gaps = &outcome.evidence().gaps;
        gaps.iter().find(|gap| matches!(gap, Gap::Sampled(_)))?;
        let (first, last) = match (outcome.finding(), gaps.first()) {
            (Some(Finding { location, cause: Cause::NotRecorded { first_left_out: Some(first) } }), _) => {
                (*first, location.step)
            }
            (Some(Finding { location, .. }), _) if location.tensor.is_none() => {
                (location.step.saturating_sub(1), location.step)
            }
            (None, Some(Gap::TooThinToSize { step })) => (1, *step),
            _ => return None,
        };
        let config = config_of(reference)?;
        let end = format!("--num-steps {}", last.max(1));
        if config.sampling.is_full() {
            return Some(NextCommand {
                purpose: Purpose::CompareInFull,
                command: self.rerun_with(reference, &format!(" --steps ..{last}")),
            });
        }
        let strict = config.determinism.map(|Strict { seed, threads }| {
            format!(" --enable-determinism --seed {seed} --threads {threads}")
        });
        let step_on = config.step_on.to_possible_value().filter(|_| config.step_on != StepOn::Optimizer);
        let step_on = step_on.map(|value| format!(" --step-on {}", value.get_name()));
        let flags: String = strict.into_iter().chain(step_on).collect();
        let command = format!(
            "samerun record --generate-log full.jsonl --steps {first}..{last} {end}{flags}{}",
            self.script()
        );
        Some(NextCommand { purpose: Purpose::RecordInFull, command })
    }

    fn rerun(&self, reference: &Path) -> String {
        self.rerun_with(reference, "")
    }

    fn rerun_with(&self, reference: &Path, flags: &str) -> String {
        let resume = self.typed.windows(2).find(|pair| pair[0] == "--resume");
        let resume = resume.map(|pair| format!(" --resume {}", quoted(&pair[1]))).unwrap_or_default();
        format!("samerun {} --compare-log {}{flags}{resume}{}", self.source, quoted(reference), self.script())
    }

    fn script(&self) -> String {
        match self.typed.iter().position(|word| word == "--") {
            _ if self.source == "train" => String::new(),
            Some(start) if self.typed.iter().any(|word| word == "record") => {
                format!(" {}", without_secrets(&self.typed[start..]).join(" "))
            }
            _ => " -- COMMAND".into(),
        }
    }

    fn allowing_rounding(&self) -> String {
        let mut words = without_secrets(self.typed);
        let end_of_flags = words.iter().position(|word| word == "--").unwrap_or(words.len());
        // The new log exists by now.
        let has = |flag: &str| words[..end_of_flags].iter().any(|word| word.contains(flag));
        let force = if has("--generate-log") && !has("--force") { " --force" } else { "" };
        words.insert(end_of_flags, format!("--allow rounding{force}"));
        format!("samerun {}", words.join(" "))
    }
}

/// Whether `record` made the log, and left the seeds to the script.
fn is_unseeded(log: &Path) -> bool {
    config_of(log).is_some_and(|config| config.determinism.is_none())
}

fn config_of(log: &Path) -> Option<Config> {
    Reader::open(Some(log).filter(|log| log.is_file())?).ok()?.header().config_of("record").ok()
}

/// Quotes the words for the shell. Reports get published, so a wrapped command that may hold a secret is left out.
fn without_secrets(words: &[OsString]) -> Vec<String> {
    let own = words.iter().position(|word| word == "--").map_or(words.len(), |dashes| dashes + 1);
    let command: Vec<_> = words[own..].iter().map(|word| word.to_string_lossy()).collect();
    let is_harmless = |(word, masked): (&Cow<str>, String)| *word == masked || Path::new(&**word).exists();
    match command.iter().zip(mask(&command)).all(is_harmless) {
        true => words.iter().map(quoted).collect(),
        false => words[..own].iter().map(quoted).chain(["COMMAND".into()]).collect(),
    }
}

pub fn quoted(word: impl AsRef<OsStr>) -> String {
    let text = word.as_ref().to_string_lossy();
    shlex::try_quote(&text).map_or_else(|_| text.to_string(), String::from)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_command_that_may_hold_a_secret_is_left_out() {
        let shown = |line: &str| {
            super::without_secrets(&line.split(' ').map(Into::into).collect::<Vec<_>>()).join(" ")
        };
        for line in
            ["record -- python a.py --token 1", "record -- env HF=a python a.py", "record -- a.py --url x"]
        {
            assert_eq!(shown(line), "record -- COMMAND");
        }
        for line in ["record -- /bin/sh a.sh --max-token 9", "record --ignore head -- python a.py --lr 0.1"] {
            assert_eq!(shown(line), line);
        }
    }
}
