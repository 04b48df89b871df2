//! One page that needs no network and runs no script.

mod axes;
mod chart;
mod heat;
mod layers;

use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::escape::plain;
use super::{Document, lines_to_text};
use crate::compare::{Findings, SettingDifference};
use crate::log::import::UNDATED;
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
            body class={ "exit" (document.exit_code) } {
                header {
                    h1 {
                        strong { (["✓ ", "✗ ", "? "][usize::from(document.exit_code.min(2))]) (word) }
                        (plain(&document.headline()[word.len()..]))
                    }
                    @for line in document.lines.iter().skip(1).take_while(|line| line.starts_with(' ')).take(12) {
                        p { (plain(line)) }
                    }
                }
                p.note { "samerun " (plain(subject)) }
                @if let Some(findings) = &document.findings { (evidence(findings)) }
                h2 { "The whole report" }
                pre { (lines_to_text(document.lines.iter().cloned())) }
            }
        }
    };
    page.into_string() + "\n"
}

fn evidence(findings: &Findings) -> Markup {
    let onset = findings.first.as_ref().map(|first| first.step).filter(|&step| step != UNDATED);
    html! {
        @if let Some(trace) = &findings.trace {
            @if let Some(steps) = Steps::new(trace, onset) {
                @for chart in trace.charts.iter().filter(|chart| !chart.curves.is_empty()) { (chart::draw(chart, &steps)) }
                @if !trace.heat.curves.is_empty() { (heat::draw(&trace.heat, &steps)) }
            }
            @if let Some(first) = findings.first.as_ref().filter(|_| !trace.layers.rows.is_empty()) {
                (layers::draw(&trace.layers, first, &onset.map_or("The means".into(), |step| format!("Step {step}, in order"))))
            }
        }
        (settings(&findings.differences))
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
                        @for side in difference.sides() { td { (plain(&side)) } }
                    }
                }
            }
        }
    }
}
