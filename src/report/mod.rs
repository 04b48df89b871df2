//! Findings in, text or JSON out.

mod bisection;
pub mod csv;
mod json;
pub mod overview;
mod text;

use crate::bisect::Bisection;
use crate::compare::Findings;
use crate::health::RangeFindings;
use crate::session::RunSummary;

pub use json::object as json_object;

/// How a report is written.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    /// For people; the wording may change
    #[default]
    Text,
    /// For programs; fields are only ever added
    Json,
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

    /// The whole report, ending in a line feed.
    pub fn render(&self, format: Format) -> String {
        match format {
            Format::Text | Format::Csv => lines_to_text(text::lines(self)),
            Format::Json => json::report(self),
        }
    }
}

/// Joins lines, spelling out control characters: names come from files and must not drive a terminal.
pub fn lines_to_text(lines: impl IntoIterator<Item = String>) -> String {
    let mut text = String::new();
    for line in lines {
        for character in line.trim_end().chars() {
            if character.is_control() {
                text.extend(character.escape_default());
            } else {
                text.push(character);
            }
        }
        text.push('\n');
    }
    text
}
