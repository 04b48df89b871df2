//! What any command has to say, from which every format is written.

use serde::Serialize;

use super::{Format, github, json, lines_to_text, markdown};
use crate::compare::Findings;

pub struct Document {
    /// For people. The first is the headline.
    pub lines: Vec<String>,
    /// The whole JSON report.
    pub json: String,
    pub exit_code: u8,
    pub findings: Option<Findings>,
    /// What was judged one by one, such as the logs of a vote. If empty, the whole is one case.
    pub cases: Vec<Case>,
    /// The command got nowhere, and has said why on standard error.
    pub is_only_an_error: bool,
    /// Code of our own, to be printed as it is in place of the lines.
    pub script: Option<String>,
}

pub struct Case {
    pub name: String,
    pub exit_code: u8,
    pub text: String,
}

impl Document {
    pub fn new(lines: Vec<String>, fields: &impl Serialize, exit_code: u8) -> Self {
        Self {
            lines,
            json: json::object(fields),
            exit_code,
            findings: None,
            cases: Vec::new(),
            is_only_an_error: false,
            script: None,
        }
    }

    pub fn headline(&self) -> &str {
        self.lines.first().map_or("", String::as_str)
    }

    /// The word in capitals that a headline with a verdict starts with.
    pub fn verdict_word(&self) -> &str {
        let headline = self.headline();
        let end = headline
            .find(|letter: char| !letter.is_ascii_uppercase() && letter != ' ')
            .unwrap_or(headline.len());
        Some(headline[..end].trim_end()).filter(|word| word.len() > 3).unwrap_or_default()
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
