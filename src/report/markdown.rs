//! For a pull request or a job summary. Whatever came from a file stands inside code.

use super::escape::plain;
use super::{Document, lines_to_text};

pub fn render(document: &Document) -> String {
    let view = document.report.as_ref().map(|report| &report.view);
    // To write a log over one that it differs from is exit 0, and yet no pass.
    let has_replaced_other = view.is_some_and(|view| view.run["replaced"]["passed"] == false);
    let code_of_mark = if has_replaced_other && document.exit_code() == 0 { 2 } else { document.exit_code() };
    let mark = ["✅", "❌", "⚠️"][usize::from(code_of_mark.min(2))];
    let first = view.and_then(|view| view.first.as_ref());
    let step = first.and_then(|first| first.step).map(|step| format!(" at step {step}"));
    let verdict = document.verdict_word().to_lowercase();
    let title = format!("### {mark} samerun {verdict}{}", step.unwrap_or_default());
    let mut page = format!("{}\n\n", title.trim_end());

    let cause = view.and_then(|view| view.cause.as_ref());
    let facts = [
        ("Phase", first.and_then(|first| first.phase).map(|phase| phase.to_string())),
        ("Group", first.and_then(|first| first.group.clone())),
        ("Name", first.and_then(|first| first.tensor.clone())),
        (
            "Likely cause",
            cause.and_then(|cause| Some(serde_json::to_value(cause.kind).ok()?.as_str()?.into())),
        ),
    ];
    let facts =
        facts.into_iter().filter_map(|(label, value)| Some(format!("- **{label}:** {}\n", code(&value?))));
    page.extend(facts.chain(first.map(|_| "\n".into())));
    let text = lines_to_text(document.lines.iter().cloned());
    let fence = longer_than_any_in(&text, 3);
    page + &format!("{fence}text\n{text}{fence}\n")
}

fn code(text: &str) -> String {
    let ticks = longer_than_any_in(text, 1);
    let space = if ticks.len() > 1 { " " } else { "" };
    format!("{ticks}{space}{}{space}{ticks}", plain(text))
}

fn longer_than_any_in(text: &str, least: usize) -> String {
    let longest = text.split(|letter| letter != '`').map(str::len).max().unwrap_or(0);
    "`".repeat(least.max(longest + 1))
}
