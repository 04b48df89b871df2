//! The text report, and then annotations for GitHub Actions.

use super::escape::plain;
use super::{Document, lines_to_text};

pub fn render(document: &Document) -> String {
    let mut output = lines_to_text(document.lines.iter().cloned());
    if document.exit_code() != 0 {
        output += &annotation("error", document.lines.iter().take(1).chain(document.summary()));
    }
    for warning in document.report.iter().flat_map(|report| &report.warnings) {
        output += &annotation("warning", [warning]);
    }
    output
}

fn annotation<'a>(level: &str, lines: impl IntoIterator<Item = &'a String>) -> String {
    let lines: Vec<_> = lines.into_iter().map(|line| plain(line).replace('%', "%25")).collect();
    format!("::{level} title=samerun::{}\n", lines.join("%0A"))
}
