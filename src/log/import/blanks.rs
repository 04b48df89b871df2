//! Finds a blank cell where a loss belongs: pandas writes NaN that way.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use super::{cell, names};

/// The rows that have the same other cells filled.
#[derive(Default)]
struct Tally {
    filled: usize,
    /// How many of them in a row have had the loss.
    streak: usize,
    blank: usize,
    first_blank: Option<usize>,
    /// The first blank after two rows with the loss, which logging on every other row does not leave.
    first_break: Option<usize>,
}

#[derive(Default)]
pub struct Blanks {
    /// By the name of the loss, and a hash of the names of the other filled cells.
    tallies: HashMap<(String, u64), Tally>,
}

impl Blanks {
    pub fn add(&mut self, number: usize, cells: &[(&str, &str)]) {
        // In an export of several runs, one simply ends before another.
        for &(loss, text) in cells.iter().filter(|(name, _)| !name.contains(" - ") && names::is_loss(name)) {
            let mut others = DefaultHasher::new();
            cells
                .iter()
                .filter(|(name, text)| *name != loss && !cell::is_blank(text))
                .for_each(|(name, _)| name.hash(&mut others));
            let tally = self.tallies.entry((loss.into(), others.finish())).or_default();
            if !text.is_empty() {
                (tally.filled, tally.streak) = (tally.filled + 1, tally.streak + 1);
            } else if tally.filled > 0 {
                tally.first_blank.get_or_insert(number);
                tally.first_break = tally.first_break.or((tally.streak > 1).then_some(number));
                (tally.blank, tally.streak) = (tally.blank + 1, 0);
            }
        }
    }

    /// The loss and the row of the first blank, if most rows like that one have the loss.
    pub fn first(self) -> Option<(usize, String)> {
        let mostly_filled = self.tallies.into_iter().filter(|(_, tally)| tally.filled > tally.blank);
        let first =
            |tally: Tally| if tally.filled > 4 * tally.blank { tally.first_blank } else { tally.first_break };
        mostly_filled.filter_map(|((loss, _), tally)| Some((first(tally)?, loss))).min()
    }
}
