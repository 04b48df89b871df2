//! The step at which it went wrong, in the order of execution.

use maud::{Markup, html};

use super::labels;
use crate::report::escape::plain;
use crate::trace::Layer;
use crate::verdict::Location;

const SHOWN_BEFORE: usize = 5;
const SHOWN_AFTER: usize = 10;
const MOST_FOLDED: usize = 5000;
/// A difference that is this many times any before it is new, and not inherited.
const LEAP: f64 = 5.0;
const MOST_LEAPS: usize = 5;

/// The rows at which the difference leaps, the largest first.
fn leaps(rows: &[Layer]) -> Vec<&Layer> {
    let mut before = 0.0f64;
    let is_leap = |row: &&Layer| {
        let size = row.size().unwrap_or(0.0);
        let is_leap = size > LEAP * before;
        before = before.max(size);
        is_leap
    };
    by_size(rows.iter().filter(is_leap)).into_iter().take(MOST_LEAPS).collect()
}

fn by_size<'a>(rows: impl Iterator<Item = &'a Layer>) -> Vec<&'a Layer> {
    let size = |row: &Layer| row.size().unwrap_or(if row.stands_out { f64::INFINITY } else { 0.0 });
    let mut rows: Vec<_> = rows.collect();
    rows.sort_by(|one, other| size(other).total_cmp(&size(one)));
    rows
}

pub fn draw(rows: &[Layer], first: &Location, title: &str) -> Markup {
    let is_first = |row: &Layer| {
        (row.phase, row.microbatch, Some(&row.name)) == (first.phase, first.microbatch, first.tensor.as_ref())
    };
    let columns = rows.first().map_or(&[][..], |row| labels::columns(&row.content));
    let centre =
        rows.iter().position(is_first).or_else(|| rows.iter().position(|row| row.stands_out)).unwrap_or(0);
    let near = &rows[centre.saturating_sub(SHOWN_BEFORE)..rows.len().min(centre + SHOWN_AFTER)];
    let leaps = leaps(rows);
    let table = |rows: &[&Layer]| {
        html! {
            table {
                tr { th {} th { "Phase" } th { "Name" } @for column in columns { th { (column) } } }
                @for row in rows {
                    tr.first[is_first(row)].calm[!row.stands_out && !is_first(row)] {
                        td { @if is_first(row) { "▶ first" } @else if leaps.iter().any(|own| std::ptr::eq(*own, *row)) { "▲ leap" } @else if row.stands_out { "●" } }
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
        (table(&Vec::from_iter(near)))
        @if leaps.len() > 1 {
            h2 { "Where the difference leaps" }
            (table(&leaps))
        }
        @if near.len() < rows.len() {
            details {
                summary { "The whole step, the largest difference first: " (rows.len().min(MOST_FOLDED)) " of " (rows.len()) " rows" }
                (table(&by_size(rows.iter())[..rows.len().min(MOST_FOLDED)]))
            }
        }
    }
}
