//! Finds the line at which a global generator came into another state.

use std::path::Path;

use anyhow::Result;
use serde::Deserialize;

use super::reruns::read_trace;
use crate::verdict::Side;

/// A line that has moved a generator, as `_draws.py` writes it. A generator's first one only has its state.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Drawn {
    pub generator: String,
    /// A checksum of the state that it has left.
    state: u32,
    pub source: String,
    pub code: String,
    /// For a line of a library, the source and the code of the project's line that led to it.
    pub caller: Option<(String, String)>,
    /// The functions that it ran in, the innermost first.
    pub functions: Vec<String>,
    /// Whether it began to iterate a `DataLoader`.
    pub is_loader: bool,
}

pub struct Draw {
    pub line: Drawn,
    /// The side that runs it more often. With `None`, both run it and it leaves other states.
    pub only_in: Option<Side>,
}

impl Drawn {
    /// Two versions of a script may have it in other files and lines.
    fn is_like(&self, other: &Self) -> bool {
        let caller = |own: &Self| own.caller.as_ref().map(|(_, code)| code.clone());
        (&self.code, caller(self), &self.functions) == (&other.code, caller(other), &other.functions)
    }
}

pub fn culprit(logs: [&Path; 2], rank: u32, generator: &str) -> Result<Option<Draw>> {
    let lasting = |log| read_trace(log, rank).map(|draws| lasting(draws, generator));
    Ok(first_unlike(&lasting(logs[0])?, &lasting(logs[1])?))
}

/// Leaves out the draws that were undone, as `fork_rng` undoes them.
fn lasting(draws: Vec<Drawn>, generator: &str) -> Vec<Drawn> {
    let mut kept: Vec<Drawn> = Vec::new();
    for draw in draws.into_iter().filter(|draw| draw.generator == generator) {
        match kept.iter().position(|earlier| earlier.state == draw.state) {
            Some(earlier) => kept.truncate(earlier + 1),
            None => kept.push(draw),
        }
    }
    kept
}

fn first_unlike(reference: &[Drawn], run: &[Drawn]) -> Option<Draw> {
    // Before its seed, a generator's states say nothing.
    let (old_start, new_start) = (0..reference.len())
        .find_map(|old| Some((old, run.iter().position(|new| new.state == reference[old].state)?)))?;
    let (reference, run) = (&reference[old_start + 1..], &run[new_start + 1..]);
    let agreeing = reference.iter().zip(run).take_while(|(old, new)| old.state == new.state).count();
    // A further draw leaves the state that the next one would have, if both take as many numbers.
    for index in (0..=agreeing).rev() {
        for (own, other, side) in [(run, reference, Side::Run), (reference, run, Side::Reference)] {
            let count =
                |line: &Drawn, draws: &[Drawn]| draws.iter().filter(|draw| draw.is_like(line)).count();
            if let Some(line) = own.get(index).filter(|line| count(line, own) > count(line, other)) {
                // An edited line is new on each side.
                let is_edited =
                    other.get(index).is_some_and(|edited| count(edited, other) > count(edited, own));
                return Some(Draw { line: line.clone(), only_in: (!is_edited).then_some(side) });
            }
        }
    }
    let line =
        run.get(agreeing).filter(|line| reference.get(agreeing).is_some_and(|old| old.is_like(line)))?;
    Some(Draw { line: line.clone(), only_in: None })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn found(reference: &[(&str, u32)], run: &[(&str, u32)]) -> Option<(String, Option<Side>)> {
        let [reference, run] = [reference, run].map(|lines| {
            let drawn = |&(code, state): &(&str, u32)| Drawn { code: code.into(), state, ..Drawn::default() };
            lasting([("", 0)].iter().chain(lines).map(drawn).collect(), "")
        });
        first_unlike(&reference, &run).map(|draw| (draw.line.code, draw.only_in))
    }

    #[test]
    fn the_stray_line_is_named_and_not_the_next_or_one_that_was_undone() {
        let plain = [("batch", 1), ("dropout", 5)];
        let stray = [("forked", 7), ("undo", 0), ("stray", 1), ("batch", 2), ("dropout", 6)];
        assert_eq!(found(&plain, &stray), Some(("stray".into(), Some(Side::Run))));
        assert_eq!(found(&stray, &plain), Some(("stray".into(), Some(Side::Reference))));
        assert_eq!(found(&plain, &[("batch", 2), ("dropout", 6)]), Some(("batch".into(), None)));
        assert_eq!(found(&plain, &plain), None);
    }
}
