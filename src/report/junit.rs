//! JUnit XML, which most CI systems show as test results.

use maud::html;

use super::escape::plain;
use super::{Case, Document, lines_to_text};

/// `command` names the suite, and `subject` the only case of a document that has none.
pub fn render(document: &Document, command: &str, subject: &str) -> String {
    let whole =
        Case { name: subject.into(), exit_code: document.exit_code(), text: document.headline().into() };
    let mut cases: Vec<_> = document.report.iter().flat_map(|report| &report.cases).collect();
    // A vote without a majority fails though no single log does.
    if !cases.iter().any(|case| case.exit_code == document.exit_code()) {
        cases.push(&whole);
    }
    let count = |exit_code| cases.iter().filter(|case| case.exit_code == exit_code).count();
    let report = lines_to_text(document.lines.iter().cloned());
    let suite = plain(&format!("samerun.{command}"));
    let xml = html! {
        testsuites {
            testsuite name=(suite) tests=(cases.len()) failures=(count(1)) errors=(count(2)) {
                @for case in &cases {
                    @let message = plain(&case.text);
                    @let details = if std::ptr::eq(*case, &whole) { &report } else { &message };
                    testcase classname=(suite) name=(plain(&case.name)) {
                        @match case.exit_code {
                            0 => {}
                            1 => failure message=(message) { (details) },
                            _ => error message=(message) { (details) },
                        }
                    }
                }
                system-out { (report) }
            }
        }
    };
    format!("<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n{}\n", xml.into_string())
}
