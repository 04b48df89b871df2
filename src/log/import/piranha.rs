//! Piranha's debug output: the least, mean and largest value of each layer, forward and then backward.

use std::sync::LazyLock;

use anyhow::{Result, bail};
use regex::Regex;

use super::cell::{self, Reading};
use super::{Format, Scalars, lines, regex};
use crate::log::Phase;

static STATISTICS: LazyLock<Regex> =
    LazyLock::new(|| regex(r"(?i),\s*(fw activation|bw input delta)\s*,\s*min\s*,"));

pub fn recognises(text: &str) -> bool {
    STATISTICS.is_match(text)
}

pub fn read(text: &str) -> Result<Option<Vec<Scalars>>> {
    if !recognises(text) {
        return Ok(None);
    }
    let mut scalars = Scalars::new(Format::Piranha);
    // Iterations count within their epoch, so each epoch starts where the one before ended.
    let (mut epoch_start, mut step, mut layer) = (0, None::<u64>, String::new());
    for (number, line) in lines(text) {
        let line = line.to_lowercase();
        let mut add = |name: String, phase, text: &str| {
            let reading = Reading::require(text, number)?;
            scalars.add(&name, step.unwrap_or(0), reading).map(|series| series.phase = Some(phase))
        };
        let gradient = line.strip_prefix("max bw ").and_then(|rest| rest.split_once(" value:"));
        match line.split(',').map(str::trim).collect::<Vec<_>>()[..] {
            ["iteration", count] => {
                step = Some(cell::require_step(count, number)?.saturating_add(epoch_start).min(1 << 62))
            }
            [kind, pass, "min", least, "avg", mean, "max", largest] => {
                let phase = if pass.starts_with("fw") { Phase::Forward } else { Phase::Backward };
                for (statistic, text) in [("min", least), ("avg", mean), ("max", largest)] {
                    add(format!("{layer} {kind} {pass} {statistic}"), phase, text)?;
                }
            }
            [_, "fw activation" | "bw input delta", ..] => {
                bail!("line {number} lacks its min, avg or max; mend or remove it")
            }
            _ if line.starts_with("-- epoch") => epoch_start = step.map_or(0, |last| last + 1),
            _ if line.starts_with("layer ") => layer = line,
            _ => {
                if let Some((name, text)) = gradient {
                    add(format!("{layer} {name} max"), Phase::Backward, text)?;
                }
            }
        }
    }
    Ok(Some(vec![scalars.finish()]))
}
