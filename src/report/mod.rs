//! Findings in, a report out: one file for each format.

mod bisection;
pub mod csv;
mod document;
mod escape;
mod github;
pub mod html;
mod json;
pub mod junit;
mod markdown;
pub mod overview;
mod text;
mod vote;

use crate::bisect::Bisection;
use crate::compare::Findings;
use crate::health::RangeFindings;
use crate::session::RunSummary;
use crate::vote::Vote;

pub use document::{Case, Document};
pub use escape::lines_to_text;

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

/// What a command has to say.
#[derive(Default)]
pub struct Report {
    /// The comparison, if there was one.
    pub findings: Option<Findings>,
    /// The run, if there was one.
    pub run: Option<RunSummary>,
    /// What `bisect` found beyond that.
    pub bisection: Option<Bisection>,
    /// What `check --range` found.
    pub range: Option<RangeFindings>,
    /// What `vote` found.
    pub vote: Option<Vote>,
    /// The command to run next.
    pub next: Option<NextCommand>,
}

/// A command that takes the user further.
pub struct NextCommand {
    /// What it is for.
    pub purpose: &'static str,
    /// The command, quoted for a shell.
    pub command: String,
}

impl Report {
    /// A report of nothing but an error.
    pub fn failed(error: &anyhow::Error) -> Self {
        Self { findings: Some(Findings::failed(error)), ..Self::default() }
    }

    /// A report of a run, and of its comparison if it had one.
    pub fn of_run(mut run: RunSummary) -> Self {
        let failure =
            || run.error.clone().map(|error| Findings { error: Some(error), ..Findings::default() });
        Self { findings: run.findings.take().or_else(failure), run: Some(run), ..Self::default() }
    }

    /// 0 for a pass, 1 for a difference, 2 for no verdict.
    pub fn exit_code(&self) -> u8 {
        self.findings.as_ref().map_or(0, Findings::exit_code)
    }

    /// In a form that every format can be written from.
    pub fn into_document(self) -> Document {
        let cases = self
            .vote
            .as_ref()
            .zip(self.findings.as_ref())
            .map(|(vote, findings)| vote::cases(vote, findings));
        Document {
            cases: cases.unwrap_or_default(),
            findings: self.findings.clone(),
            ..Document::new(text::lines(&self), &json::fields(&self), self.exit_code())
        }
    }
}
