//! Chooses the command that the user should run next.

use std::ffi::OsString;
use std::path::Path;

use clap::ValueEnum;

use super::invocation::{Invocation, quoted};
use crate::compare::{Comparison, is_inert};
use crate::launch::{Config, StepOn, Strict};
use crate::log::{Header, Phase, Reader, Widening, Width, ranks};
use crate::report::{NextCommand, Purpose};
use crate::secret::harmless;
use crate::session::{Judgement, Run};
use crate::verdict::{Cause, CauseKind, Finding, Gap, Location, Outcome, SettingDifference, Verdict};

const PLACEHOLDER: &str = "COMMAND";
/// These say where a run begins.
const START_FLAGS: [&str; 2] = ["resume", "first-step"];
/// Without these, a further comparison would answer another question.
const QUESTION_FLAGS: [&str; 7] = ["steps", "allow", "ignore", "rename", "rtol", "atol", "num-steps"];
const STRICT_FLAGS: [&str; 4] = ["enable-determinism", "no-determinism", "seed", "threads"];

/// What is needed to spell out a command.
pub struct Advisor<'a> {
    typed: &'a Invocation,
    /// What makes such a run again. Its script is the placeholder if that is unknown, or may hold a secret.
    rerun: Invocation,
}

impl<'a> Advisor<'a> {
    /// For `train` and `record`. Reports get published, so they repeat no command that may hold a secret.
    pub fn of_live_run(typed: &'a Invocation) -> Self {
        Self {
            typed,
            rerun: rerun(&typed.subcommand, harmless(&typed.script)).with_flags_of(typed, &START_FLAGS),
        }
    }

    /// For `compare`, by the log of the run, which the command `source` has made.
    pub fn of_log(typed: &'a Invocation, source: &str, run: &Path) -> Self {
        let rerun = match source {
            "train" => Invocation::new("train"),
            _ => rerun("record", header_of(run).and_then(|header| header.code.command)),
        };
        Self { typed, rerun }
    }

    pub fn after_run(&self, run: &Run, reference: Option<&Path>) -> Vec<NextCommand> {
        match (&run.judgement, reference, run.facts.log.as_deref()) {
            (Judgement::Compared(comparison), Some(reference), _) => {
                self.after_comparison(comparison, reference)
            }
            (Judgement::Recorded(outcome), _, Some(log)) if outcome.passed() && log.is_file() => {
                let check = next(Purpose::CheckAgainstNewLog, self.rerun.clone().with("compare-log", log));
                or_else(Some(check), Some(next(Purpose::ShowLog, Invocation::new("show").with_file(log))))
            }
            _ => Vec::new(),
        }
    }

    pub fn after_comparison(&self, comparison: &Comparison, reference: &Path) -> Vec<NextCommand> {
        let outcome = &comparison.outcome;
        let best = self.in_full(outcome, reference).or_else(|| self.to_decide(comparison, reference));
        let best = best.or_else(|| self.after_difference(comparison, reference));
        let shown = outcome.location().filter(|_| outcome.failed()).and_then(|first| show(reference, first));
        or_else(best, shown.map(|shown| next(Purpose::ShowReferenceStep, shown)))
    }

    fn after_difference(&self, comparison: &Comparison, reference: &Path) -> Option<NextCommand> {
        let outcome = &comparison.outcome;
        let Finding { location: first, cause } = outcome.finding().filter(|_| outcome.failed())?;
        let is_rounding = outcome.is(Verdict::Rounding);
        if is_rounding && (outcome.evidence().failure.is_some() || outcome.blocking_gap().is_some()) {
            return None;
        }
        let is_train = self.rerun.subcommand == "train";
        let again = self.compare_again(reference);
        let chosen = match cause.kind() {
            _ if comparison.may_be_other_masks => self.anew(reference).map(|anew| {
                (
                    Purpose::FixDropout,
                    anew.with_switch("fixed-dropout").with("generate-log", free_name("fixed-dropout")),
                )
            }),
            CauseKind::Rounding if is_rounding => Some((Purpose::AcceptRounding, self.allowing_rounding())),
            CauseKind::Init | CauseKind::Data | CauseKind::Rng
                if first.step <= 1 && is_unseeded(reference) =>
            {
                let seeded = widened_as(self.rerun.clone(), reference).with_switch("enable-determinism");
                Some((Purpose::Seed, seeded.with("generate-log", free_name("seeded"))))
            }
            _ if first.tensor.is_none() => again.map(|again| {
                let detailed = again.with("check-step", first.step.to_string());
                (Purpose::NameTheTensor, detailed.with("generate-log", free_name("detailed")))
            }),
            _ if is_train && !comparison.differences.iter().all(is_inert) => {
                again.map(|own| (Purpose::UseReferenceSettings, own))
            }
            // Bisection runs the real commands, whose rounding would hide what widened runs have shown.
            _ if comparison.agreement.is_some() => None,
            CauseKind::Corruption => again.map(|again| (Purpose::Repeat, again)),
            CauseKind::Unknown if is_train => again.map(|again| (Purpose::Repeat, again)),
            CauseKind::Unknown | CauseKind::Rng | CauseKind::Data => {
                match self.bisect(reference, first, &comparison.differences) {
                    Some(bisect) => Some((Purpose::Bisect, bisect)),
                    None => again
                        .filter(|_| cause.kind() == CauseKind::Unknown)
                        .map(|again| (Purpose::Repeat, again)),
                }
            }
            _ => None,
        };
        chosen.map(|(purpose, command)| next(purpose, command))
    }

    /// After a difference that the logs cannot judge.
    fn to_decide(&self, comparison: &Comparison, reference: &Path) -> Option<NextCommand> {
        let outcome = &comparison.outcome;
        let undecided = outcome.finding().filter(|finding| finding.cause == Cause::Undecided);
        let step = match (outcome.blocking_gap(), undecided) {
            (Some(Gap::OlderRecorder { .. }), _) => {
                return Some(next(
                    Purpose::RecordAnew,
                    self.anew(reference)?.with("generate-log", reference).with_switch("force"),
                ));
            }
            (Some(Gap::Unverified { first, .. }), _) => first.step,
            (_, finding) => finding.filter(|_| comparison.agreement.is_none())?.location.step,
        };
        let anew = self.anew(reference).filter(|_| comparison.agreement.is_none())?.with_switch("widen");
        let is_in_training = comparison.steps_compared >= step;
        let anew = if is_in_training { anew.with("num-steps", step.max(1).to_string()) } else { anew };
        Some(next(Purpose::Widen, anew.with("generate-log", free_name("widened"))))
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
        let header = header_of(reference)?;
        let config: Config = header.config_of("record").ok()?;
        if config.sampling.is_full() {
            let start = if self.typed.has("steps") { first.to_string() } else { String::new() };
            return Some(next(
                Purpose::CompareInFull,
                self.compare_again(reference)?.with("steps", format!("{start}..{last}")),
            ));
        }
        let full = self.anew(reference)?.with("generate-log", free_name("full"));
        let full = full.with("steps", format!("{first}..{last}")).with("num-steps", last.max(1).to_string());
        Some(next(Purpose::RecordInFull, full))
    }

    /// Records the reference's own command again, with its settings.
    fn anew(&self, reference: &Path) -> Option<Invocation> {
        let header = header_of(reference)?;
        let config: Config = header.config_of("record").ok()?;
        let mut anew = header.code.command.map_or(self.rerun.clone(), |script| rerun("record", Some(script)));
        anew = widened_as(anew, reference);
        if let Some(count) = config.num_steps {
            anew = anew.with("num-steps", count.to_string());
        }
        if let Some(Strict { seed, threads, .. }) = config.determinism {
            anew = anew
                .with_switch("enable-determinism")
                .with("seed", seed.to_string())
                .with("threads", threads.to_string());
        }
        if let Some(step_on) =
            config.step_on.to_possible_value().filter(|_| config.step_on != StepOn::Optimizer)
        {
            anew = anew.with("step-on", step_on.get_name());
        }
        Some(anew)
    }

    fn compare_again(&self, reference: &Path) -> Option<Invocation> {
        let again =
            self.rerun.clone().with("compare-log", reference).with_flags_of(self.typed, &QUESTION_FLAGS);
        // The settings of `train` are left to the reference on purpose.
        let strict: &[&str] = if again.subcommand == "record" { &STRICT_FLAGS } else { &[] };
        reference.is_file().then(|| again.with_flags_of(self.typed, strict))
    }

    /// Only where the two commands differ is it known how to run the reference's code again.
    fn bisect(
        &self,
        reference: &Path,
        first: &Location,
        changes: &[SettingDifference],
    ) -> Option<Invocation> {
        let header =
            header_of(reference).filter(|_| !self.typed.has("steps") && !self.typed.has("rename"))?;
        // Bisection makes a reference of its own, which has no calibration to convict by.
        let config: Config = header.config_of("record").ok().filter(|_| !header.calibrated)?;
        let against: Vec<OsString> = header.code.command?.into_iter().map(Into::into).collect();
        // A script that was edited in place would run its new code on both sides.
        let is_shared =
            |word: &OsString| word.as_encoded_bytes().ends_with(b".py") && self.rerun.script.contains(word);
        let is_edited = changes.iter().any(|own| own.name == "script_sha256" || own.name.ends_with(".py"));
        if is_edited && against.iter().any(is_shared) {
            return None;
        }
        let mut bisect = Invocation::new("bisect");
        bisect.script =
            Some(self.rerun.script.clone()).filter(|own| *own != against && *own != [PLACEHOLDER])?;
        bisect =
            bisect.with("against", against.iter().map(|word| quoted(word)).collect::<Vec<_>>().join(" "));
        bisect =
            bisect.with("num-steps", first.step.max(1).to_string()).with_flags_of(self.typed, &["ignore"]);
        if self.typed.has("allow") {
            bisect = bisect.with("allow", "rounding");
        }
        if let Some(step_on) =
            config.step_on.to_possible_value().filter(|_| config.step_on != StepOn::Optimizer)
        {
            bisect = bisect.with("step-on", step_on.get_name());
        }
        Some(if config.determinism.is_some() { bisect.with_switch("enable-determinism") } else { bisect })
    }

    fn allowing_rounding(&self) -> Invocation {
        let mut allowing = self.typed.clone().with("allow", "rounding");
        if !allowing.script.is_empty() {
            allowing.script.clone_from(&self.rerun.script);
        }
        // What the command writes exists by now.
        let writes = self.typed.has("generate-log") || self.typed.has("save-checkpoint");
        if writes { allowing.with_switch("force") } else { allowing }
    }
}

/// A command with a placeholder cannot be pasted, so another stands beside it.
fn or_else(best: Option<NextCommand>, other: Option<NextCommand>) -> Vec<NextCommand> {
    let needs_other = best.as_ref().is_none_or(|best| best.placeholder.is_some());
    best.into_iter().chain(other.filter(|_| needs_other)).collect()
}

/// Lists the step of a finding. A resume begins with what the step before has left, and so does the end.
pub fn show(set: &Path, first: &Location) -> Option<Invocation> {
    let is_between_steps = matches!(first.phase, Some(Phase::Init | Phase::Final));
    let step = first.step.saturating_sub(is_between_steps.into());
    let own = Some(ranks::path(set, first.rank)).filter(|log| log.is_file());
    let log = own.or_else(|| set.is_file().then(|| set.into()))?;
    Some(Invocation::new("show").with_file(log).with("step", step.to_string()))
}

pub fn next(purpose: Purpose, command: Invocation) -> NextCommand {
    NextCommand {
        purpose,
        command: command.to_line(),
        placeholder: (command.script == [PLACEHOLDER]).then_some(PLACEHOLDER),
    }
}

fn rerun(subcommand: &str, script: Option<Vec<String>>) -> Invocation {
    let mut rerun = Invocation::new(subcommand);
    rerun.script = script.unwrap_or(vec![PLACEHOLDER.into()]).into_iter().map(Into::into).collect();
    rerun
}

fn widened_as(command: Invocation, reference: &Path) -> Invocation {
    let Widening { widen, fixed_dropout } =
        header_of(reference).map(|header| header.widening()).unwrap_or_default();
    let command = if fixed_dropout { command.with_switch("fixed-dropout") } else { command };
    match widen {
        Some(Width::Float64) => command.with_switch("widen"),
        Some(width) => command.with("widen", width.to_string()),
        None => command,
    }
}

/// The name of a log that does not exist yet.
fn free_name(stem: &str) -> String {
    let numbered = (2..).map(|number| format!("{stem}-{number}.jsonl"));
    let mut names = [format!("{stem}.jsonl")].into_iter().chain(numbered);
    names.find(|name| !Path::new(name).exists()).unwrap_or_default()
}

/// Whether `record` made the log, and left the seeds to the script.
fn is_unseeded(log: &Path) -> bool {
    let config = header_of(log).and_then(|header| header.config_of::<Config>("record").ok());
    config.is_some_and(|config| config.determinism.is_none())
}

fn header_of(log: &Path) -> Option<Header> {
    Some(Reader::open(Some(log).filter(|log| log.is_file())?).ok()?.header().clone())
}
