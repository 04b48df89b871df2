//! One page that needs no network and runs no script.

mod axes;
mod chart;
mod errors;
mod heat;
mod labels;
mod layers;

use maud::{DOCTYPE, Markup, PreEscaped, html};
use serde_json::json;

use super::escape::plain;
use super::{Document, Report, lines_to_text, wording};
use crate::verdict::SettingDifference;
use axes::Steps;

pub fn render(document: &Document, subject: &str) -> String {
    let word = document.verdict_word();
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                title { "samerun: " (plain(document.headline())) }
                style { (PreEscaped(include_str!("style.css"))) }
            }
            body class={ "exit" (document.exit_code()) } {
                header {
                    h1 {
                        strong { (["✓ ", "✗ ", "? "][usize::from(document.exit_code().min(2))]) (word) }
                        (plain(&document.headline()[word.len()..]))
                    }
                    @for line in document.summary().iter().take(12) {
                        p { (plain(line)) }
                    }
                }
                p.note { "samerun " (plain(subject)) }
                @if let Some(report) = &document.report { (evidence(report)) }
                h2 { "The whole report" }
                pre { (lines_to_text(document.lines.iter().cloned())) }
            }
        }
    };
    page.into_string() + "\n"
}

/// The page's table of tensors, for programs.
pub(super) fn rows(report: &Report) -> Vec<serde_json::Value> {
    let of_step = report.trace.iter().flat_map(|trace| &trace.layers).map(|row| {
        let state = labels::cells(&row.content).pop();
        json!({"name": row.name, "phase": row.phase, "microbatch": row.microbatch, "differs": row.stands_out, "size": row.size(), "text": state})
    });
    let of_errors = report.errors.iter().flat_map(|[old, new]| {
        let before = |name: &str| old.iter().find(|(own, _)| own == name).map(|(_, error)| *error);
        new.iter().map(move |(name, error)| json!({"name": name, "old_error": before(name), "error": error}))
    });
    of_step.chain(of_errors).collect()
}

fn evidence(report: &Report) -> Markup {
    let onset = report.view.first.as_ref().and_then(|first| first.step);
    html! {
        @if let Some(errors) = &report.errors {
            (errors::draw(errors, report.outcome.location().and_then(|first| first.tensor.as_deref())))
        }
        @if let Some(trace) = &report.trace {
            @if let Some(steps) = Steps::new(trace, onset) {
                @for chart in trace.charts.iter().filter(|chart| !chart.curves.is_empty()) { (chart::draw(chart, &steps)) }
                @for chart in trace.heat.iter().filter(|chart| !chart.curves.is_empty()) { (heat::draw(chart, &steps)) }
            }
            @if let Some(first) = report.outcome.location().filter(|_| !trace.layers.is_empty()) {
                (layers::draw(&trace.layers, first, &onset.map_or("The means".into(), |step| format!("Step {step}, in order"))))
            }
        }
        (settings(&report.view.differences))
    }
}

fn settings(differences: &[SettingDifference]) -> Markup {
    html! {
        @if !differences.is_empty() {
            h2 { "Settings that differ" }
            table #settings {
                tr { th { "Section" } th { "Name" } th { "Reference" } th { "Run" } }
                @for difference in differences {
                    tr {
                        td { (difference.section) }
                        td { (plain(&difference.name)) }
                        @for side in wording::setting_values(difference) { td { (plain(&side)) } }
                    }
                }
            }
        }
    }
}
