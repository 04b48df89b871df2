//! The pairing of a port's tensors, in a few lines.

use std::sync::LazyLock;

use regex::Regex;

use super::listing;
use crate::verdict::Paired;

const MOST_LINES: usize = 8;
static LAYER_NUMBER: LazyLock<Option<Regex>> = LazyLock::new(|| Regex::new(r"\.\d+(\.|$)").ok());

/// One line for each kind of module, whichever its layer.
pub fn pairing(pairs: &[Paired]) -> Vec<String> {
    let modules = |names: &[String]| {
        let module = |name: &String| {
            let module = name.strip_suffix(".weight").or(name.strip_suffix(".bias")).unwrap_or(name);
            LAYER_NUMBER
                .as_ref()
                .map_or(module.into(), |number| number.replace_all(module, ".*$1").into_owned())
        };
        listing(&names.iter().map(module).collect::<Vec<String>>())
    };
    let mut lines = Vec::new();
    // A bias follows its weight, and says nothing new.
    for pair in pairs.iter().filter(|pair| !pair.reference[0].ends_with(".bias")) {
        let line = format!("  {} = {}", modules(&pair.reference), modules(&pair.run));
        if !lines.contains(&line) {
            lines.push(line);
        }
    }
    if lines.len() > MOST_LINES {
        let more = lines.len() - (MOST_LINES - 1);
        lines.splice(MOST_LINES - 1.., [format!("  and {more} more, which --format json lists")]);
    }
    lines.splice(0..0, (!pairs.is_empty()).then(|| "Paired by their content, the reference's first:".into()));
    lines
}
