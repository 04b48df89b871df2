//! Finds a blank cell where a loss belongs: pandas writes NaN that way.

use std::collections::{BTreeSet, HashMap};
use std::hash::{DefaultHasher, Hash, Hasher};

use super::{Kind, cell, names};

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
    /// How many have come before the first with the loss.
    leading: usize,
    /// The first of those, if it has another result. Without one, the training may not have begun.
    first_leading: Option<usize>,
}

impl Tally {
    /// The first blank that logging less often does not explain.
    fn unexplained(&self, loss: &str) -> Option<usize> {
        let is_in_each_later_row = self.blank == 0 && self.filled > 1;
        match () {
            _ if is_in_each_later_row => {
                self.first_leading.filter(|_| names::is_the_loss(loss) || self.filled > self.leading)
            }
            _ if self.filled > 4 * self.blank => self.first_blank,
            _ => self.first_break.filter(|_| self.filled > self.blank),
        }
    }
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
            if !cell::is_blank(text) {
                (tally.filled, tally.streak) = (tally.filled + 1, tally.streak + 1);
            } else if tally.filled > 0 {
                tally.first_blank.get_or_insert(number);
                tally.first_break = tally.first_break.or((tally.streak > 1).then_some(number));
                (tally.blank, tally.streak) = (tally.blank + 1, 0);
            } else {
                if tally.leading == 0 && cells.iter().any(is_result) {
                    tally.first_leading = Some(number);
                }
                tally.leading += 1;
            }
        }
    }

    /// The row and the loss of the first blank that may be a NaN.
    pub fn first(self) -> Option<(usize, String)> {
        let losses = |is_wanted: fn(&Tally) -> bool| {
            let wanted = self.tallies.iter().filter(|(_, tally)| is_wanted(tally));
            wanted.map(|((loss, _), _)| loss.as_str()).collect::<BTreeSet<_>>()
        };
        let (all, filled) = (losses(|_| true), losses(|tally| tally.filled > 0));
        let training_loss = names::find_loss(all.iter().copied()).and_then(|index| all.iter().nth(index));
        let never_filled = training_loss.filter(|_| names::find_loss(filled.iter().copied()).is_none());
        let first = |loss: &str, tally: &Tally| match never_filled {
            Some(&name) if name == loss && !filled.contains(loss) => tally.first_leading,
            _ => tally.unexplained(loss),
        };
        self.tallies.iter().filter_map(|((loss, _), tally)| Some((first(loss, tally)?, loss.clone()))).min()
    }
}

fn is_result(&(name, text): &(&str, &str)) -> bool {
    names::kind(name) == Kind::Result
        && names::step_rank(name).is_none()
        && cell::Reading::parse(text).is_some()
}
