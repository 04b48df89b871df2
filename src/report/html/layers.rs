//! The step at which it went wrong, in the order of execution.

use maud::{Markup, html};

use super::labels;
use crate::report::escape::plain;
use crate::trace::Layer;
use crate::verdict::Location;

const SHOWN_BEFORE: usize = 5;
const SHOWN_AFTER: usize = 10;
const MOST_FOLDED: usize = 5000;

pub fn draw(rows: &[Layer], first: &Location, title: &str) -> Markup {
    let is_first = |row: &Layer| {
        (row.phase, row.microbatch, Some(&row.name)) == (first.phase, first.microbatch, first.tensor.as_ref())
    };
    let columns = rows.first().map_or(&[][..], |row| labels::columns(&row.content));
    let centre =
        rows.iter().position(is_first).or_else(|| rows.iter().position(|row| row.stands_out)).unwrap_or(0);
    let near = &rows[centre.saturating_sub(SHOWN_BEFORE)..rows.len().min(centre + SHOWN_AFTER)];
    let table = |rows: &[Layer]| {
        html! {
            table {
                tr { th {} th { "Phase" } th { "Name" } @for column in columns { th { (column) } } }
                @for row in rows {
                    tr.first[is_first(row)].calm[!row.stands_out && !is_first(row)] {
                        td { @if is_first(row) { "▶ first" } @else if row.stands_out { "●" } }
                        td { @if let Some(phase) = row.phase { (phase) } @if let Some(index @ 1..) = row.microbatch { " " (index) } }
                        td { (plain(&row.name)) }
                        @for cell in labels::cells(&row.content) { td { (plain(&cell)) } }
                    }
                }
            }
        }
    };
    html! {
        h2 { (title) }
        (table(near))
        @if near.len() < rows.len() {
            details {
                summary { "The whole step: " (rows.len().min(MOST_FOLDED)) " of " (rows.len()) " rows" }
                (table(&rows[..rows.len().min(MOST_FOLDED)]))
            }
        }
    }
}
