//! What any command has to say, from which every format is written.

use serde::Serialize;

use super::{Format, Report, github, indented, lines_to_text, markdown, view};

pub struct Document {
    /// The lines for people. The first is the headline.
    pub(super) lines: Vec<String>,
    /// The whole JSON report.
    pub(super) json: String,
    /// A listing has no report, and so no verdict.
    pub(super) report: Option<Report>,
    exit_code: u8,
    /// Code of our own, to be printed as it is in place of the lines.
    script: Option<String>,
}

/// One of the things that a command has judged one by one, such as a log of a vote.
#[derive(Debug)]
pub struct Case {
    pub name: String,
    pub exit_code: u8,
    pub text: String,
}

impl From<Report> for Document {
    fn from(mut report: Report) -> Self {
        report.view.rows = super::html::rows(&report);
        let json = view::to_json(&report.view);
        Self::of_report(report, json)
    }
}

impl Document {
    pub(super) fn of_report(report: Report, json: String) -> Self {
        let headline = report.word().map(|word| format!("{word}{}", report.headline));
        let lines =
            headline.into_iter().chain(indented(report.summary.clone())).chain(report.body.clone()).collect();
        Self { lines, json, exit_code: report.outcome.exit_code(), report: Some(report), script: None }
    }

    /// What a command prints that judges nothing. A listing that is not whole is exit 2.
    pub fn listing(lines: Vec<String>, fields: &impl Serialize, is_whole: bool) -> Self {
        Self {
            lines,
            json: view::to_json(fields),
            report: None,
            exit_code: if is_whole { 0 } else { 2 },
            script: None,
        }
    }

    pub fn script(script: String) -> Self {
        let listing = Self::listing(Vec::new(), &serde_json::json!({"script": script}), true);
        Self { script: Some(script), ..listing }
    }

    /// For a rank whose report another process gives.
    pub fn silent(exit_code: u8) -> Self {
        Self { exit_code, ..Self::script(String::new()) }
    }

    /// The text, of which a pass has only a few lines.
    pub fn brief_text(&self) -> String {
        let brief = self.report.as_ref().and_then(|report| report.brief(self.headline(), self.lines.len()));
        brief.map_or_else(|| self.render(Format::Text), lines_to_text)
    }

    pub fn exit_code(&self) -> u8 {
        self.exit_code
    }

    pub(super) fn headline(&self) -> &str {
        self.lines.first().map_or("", String::as_str)
    }

    /// The lines that belong to the headline.
    pub(super) fn summary(&self) -> &[String] {
        let count = self.report.as_ref().map_or(0, |report| report.summary.len());
        self.lines.get(1..=count).unwrap_or_default()
    }

    /// The word in capitals that a headline with a verdict starts with, or else nothing.
    pub fn verdict_word(&self) -> &'static str {
        self.report.as_ref().and_then(Report::word).unwrap_or_default()
    }

    /// What goes to standard output, ending in a line feed.
    pub fn render(&self, format: Format) -> String {
        match format {
            Format::Text | Format::Csv => {
                self.script.clone().unwrap_or_else(|| lines_to_text(self.lines.iter().cloned()))
            }
            Format::Json => self.json.clone(),
            Format::Markdown => markdown::render(self),
            Format::Github => github::render(self),
        }
    }
}
