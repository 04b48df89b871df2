//! What `show` prints.

mod log;
mod scalars;
mod step;

use serde_json::Value;

pub use log::LogOverview;
pub use scalars::ScalarsOverview;
pub use step::StepOverview;

use crate::log::Settings;

fn list_settings(settings: &Settings, indent: &str, lines: &mut Vec<String>) {
    for (name, value) in settings {
        match value {
            Value::Null => {}
            Value::Array(items) if items.is_empty() => {}
            Value::Object(inner) => {
                lines.push(format!("{indent}{name}:"));
                list_settings(inner, &format!("{indent}  "), lines);
            }
            Value::String(text) => lines.push(format!("{indent}{name}: {text}")),
            other => lines.push(format!("{indent}{name}: {other}")),
        }
    }
}

/// Left-aligned columns.
pub fn table(rows: &[Vec<String>]) -> Vec<String> {
    let mut widths = vec![0; rows.iter().map(Vec::len).max().unwrap_or(0)];
    for row in rows {
        for (width, cell) in widths.iter_mut().zip(row) {
            *width = cell.chars().count().clamp(*width, 200);
        }
    }
    let line =
        |row: &Vec<String>| row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
    rows.iter().map(line).collect()
}
