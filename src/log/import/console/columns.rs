//! Rows of bare numbers, whose names stand in a header above them.

use std::borrow::Cow;

use super::vocabulary::Vocabulary;

#[derive(Default)]
pub struct Header {
    /// Its names, as wide gaps part them and as any space does.
    names: [Vec<String>; 2],
}

impl Header {
    /// Takes this line for the header, if it holds only words and names a score. A table with tabs has its own reader.
    pub fn see(&mut self, line: &str, vocabulary: &mut Vocabulary) {
        let line = without_borders(line.split(':').next().unwrap_or(line));
        let mut words = line.split(' ').filter(|word| !word.is_empty());
        if line.contains("  ")
            && words
                .clone()
                .all(|word| word.starts_with(char::is_alphabetic) && !word.contains(['\t', ',', '=']))
            && words.any(|word| vocabulary.get(word).is_score)
        {
            let parts = |gap| {
                line.split(gap)
                    .map(str::trim)
                    .filter(|name| !name.is_empty())
                    .map(|name| name.replace(['(', ')'], ""))
                    .collect()
            };
            self.names = ["  ", " "].map(parts);
        }
    }

    /// The line with a name before each number, if it is a row under this header.
    pub fn spell_out(&self, line: &str) -> Option<String> {
        let (row, rest) = line.split_once(':').unwrap_or((line, ""));
        let row = without_borders(row);
        let is_number = |cell: &&str| {
            cell.starts_with(|first: char| first.is_ascii_digit() || first == '-')
                || cell.eq_ignore_ascii_case("nan")
                || *cell == "inf"
        };
        let cells = row.split_whitespace();
        // The first cell may be a label.
        if self.names[0].is_empty() || !cells.clone().skip(1).all(|cell| is_number(&cell)) {
            return None;
        }
        let count = cells.clone().count();
        let names = self
            .names
            .iter()
            .find(|names| names.len() == count && cells.clone().filter(is_number).count() > 1)?;
        Some(
            names.iter().zip(cells).map(|(name, cell)| format!("{name}: {cell} | ")).collect::<String>()
                + rest,
        )
    }
}

fn without_borders(row: &str) -> Cow<'_, str> {
    if row.starts_with('|') { row.replace('|', "  ").into() } else { row.into() }
}
