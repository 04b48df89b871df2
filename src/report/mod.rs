//! Results in, words out. There is one file for each command's result, and one for each format.

mod bisection;
mod check;
mod checkpoint;
mod comparison;
pub mod csv;
mod document;
mod escape;
mod github;
pub mod html;
pub mod junit;
mod markdown;
mod next;
pub mod overview;
mod run;
mod selftest;
#[cfg(test)]
mod tests;
mod verification;
mod view;
mod vote;
mod wording;

pub use document::{Case, Document};
pub use escape::lines_to_text;
pub use next::{NextCommand, Purpose};
pub use selftest::{Against, MachineCheck};
pub use view::{CauseView, DriftView, LocationView, View};

use crate::trace::Trace;
use crate::verdict::{Outcome, Question, Verdict, Warnings};
use wording::Remedies;

const MOST_LISTED: usize = 12;
const LINES_OF_PASS: usize = 5;

/// How a report is written.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    /// For people; the wording may change
    #[default]
    Text,
    /// For programs; fields are only ever added
    Json,
    /// For a pull request or a job summary
    Markdown,
    /// The text, and annotations for GitHub Actions
    Github,
    /// For show: the metrics of every step
    Csv,
}

/// A result in words. Its exit code is always that of the outcome which it was made from.
#[derive(Debug)]
pub struct Report {
    outcome: Outcome,
    view: View,
    /// What follows the verdict's word on the first line.
    headline: String,
    /// The lines that belong to the headline.
    summary: Vec<String>,
    /// The lines after those.
    body: Vec<String>,
    warnings: Vec<String>,
    /// What a pass says below its headline if there is no room for all. Without it, the summary begins that.
    essentials: Option<Vec<String>>,
    cases: Vec<Case>,
    trace: Option<Box<Trace>>,
    /// For `verify`: the old and the new run's error at each output.
    errors: Option<[Vec<(String, f64)>; 2]>,
}

impl Report {
    /// A report of nothing but an error.
    pub fn of_error(error: anyhow::Error) -> Self {
        Self::new(&Outcome::of_failure(Question::IsSame, error), Remedies { can_choose_steps: false })
    }

    /// Starts with what every outcome says: the finding and its cause, or why there is no verdict.
    fn new(outcome: &Outcome, remedies: Remedies) -> Self {
        let view = View::new(outcome, remedies);
        let (mut headline, mut summary) = (String::new(), Vec::new());
        if outcome.is(Verdict::Incomplete) {
            let mut lines = view.error.iter().flat_map(|error| error.lines());
            headline = format!(": {}", lines.next().unwrap_or_default());
            summary.extend(lines.map(String::from));
        } else {
            summary.extend(view.first.iter().map(|first| first.text.clone()));
            summary.extend(view.cause.iter().map(|cause| cause.text.clone()));
            let is_fault = outcome.is(Verdict::Diverged) || outcome.is(Verdict::Faulty);
            let sources =
                outcome.location().filter(|_| is_fault).into_iter().flat_map(|first| &first.sources);
            let sources: Vec<_> =
                sources.map(|(class, line)| format!("{class}.forward, at {line}")).collect();
            let text = format!("It comes from {}.", sources.join(", or from the code before it in "));
            summary.extend((!sources.is_empty()).then_some(text));
            summary.extend(view.error.iter().map(|error| format!("Also: {error}")));
        }
        let (body, warnings, cases) = Default::default();
        Self {
            outcome: outcome.clone(),
            view,
            headline,
            summary,
            body,
            warnings,
            essentials: None,
            cases,
            trace: None,
            errors: None,
        }
    }

    pub fn outcome(&self) -> &Outcome {
        &self.outcome
    }

    /// The word in capitals that its headline starts with.
    fn word(&self) -> Option<&'static str> {
        let has_verified = self.outcome.passed() && !self.view.verify.is_null();
        self.outcome.verdict().map(|verdict| if has_verified { "PASSED" } else { wording::verdict(verdict) })
    }

    /// The lines of a pass for a reader who has not asked for all. `None` if it has no shorter form.
    fn brief(&self, headline: &str, all: usize) -> Option<Vec<String>> {
        // These two are listings that the user has asked for.
        let is_listing = !self.view.range.is_null() || !self.view.run["replaced"].is_null();
        if !self.outcome.passed() || self.word().is_none() || is_listing {
            return None;
        }
        let shown = self.warnings.iter().chain(self.essentials.as_ref().unwrap_or(&self.summary)).cloned();
        let mut lines: Vec<_> =
            [headline.into()].into_iter().chain(indented(shown)).take(LINES_OF_PASS - 1).collect();
        let is_whole = lines.len() == all || (self.essentials.is_none() && all <= LINES_OF_PASS);
        lines.push(match self.view.not_compared.len() {
            0 => "  --verbose gives the details.".into(),
            count => format!(
                "  --verbose gives the details, and lists {} that could not be looked at.",
                wording::counted(count as u64, "thing")
            ),
        });
        (!is_whole).then_some(lines)
    }

    pub fn view(&self) -> &View {
        &self.view
    }

    fn add_warnings(&mut self, warnings: &Warnings) {
        self.view.warnings = view::warnings(warnings);
        self.warnings = warnings.0.iter().map(wording::warning).collect();
        self.body.extend_from_slice(&self.warnings);
    }

    fn add_differences(&mut self) {
        let differences = &self.view.differences;
        if !differences.is_empty() {
            self.body.push("Settings that differ (reference → run):".into());
            let line = |difference: &crate::verdict::SettingDifference| {
                format!("{}: {}", difference.name, wording::change(difference))
            };
            let lines: Vec<_> = differences.iter().map(line).collect();
            let is_masked = lines.iter().any(|line| line.contains("***"));
            self.body.extend(indented(shortened(lines.into_iter())));
            self.body.extend(is_masked.then(|| {
                "  (A log keeps only *** and a short hash of a word that might be a secret.)".into()
            }));
        }
    }

    /// Lists what differs in the settings, and what was left out.
    fn add_context(&mut self) {
        self.add_differences();
        if !self.view.not_compared.is_empty() {
            let is_check = self.outcome.evidence().question == Question::IsHealthy;
            self.body.push(if is_check { "Not checked:" } else { "Not compared:" }.into());
            self.body.extend(indented(self.view.not_compared.iter().cloned()));
        }
    }
}

fn indented(lines: impl IntoIterator<Item = String>) -> impl Iterator<Item = String> {
    lines.into_iter().map(|line| format!("  {line}"))
}

fn shortened(lines: impl ExactSizeIterator<Item = String>) -> impl Iterator<Item = String> {
    let rest = lines.len().checked_sub(MOST_LISTED).filter(|&rest| rest > 0);
    lines.take(MOST_LISTED).chain(rest.map(|rest| format!("and {rest} more, which --format json lists")))
}
