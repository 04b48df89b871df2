//! torchtitan's loss files: a step and a loss on each line, and no header.

use anyhow::{Result, bail};

use super::cell::{self, Reading};
use super::{Format, MOST_TITLE_LINES, Scalars, lines};

pub fn read(text: &str) -> Result<Option<Vec<Scalars>>> {
    let rows = lines(text).filter(|(_, line)| !line.starts_with('#'));
    let loss = |text: &str| text.replace(',', ".");
    let is_row = |line| {
        pair(line)
            .is_some_and(|(step, text)| cell::step(step).is_some() && Reading::parse(&loss(text)).is_some())
    };
    let Some(title) = rows.clone().take(MOST_TITLE_LINES).position(|(_, line)| is_row(line)) else {
        return Ok(None);
    };
    // What starts with a digit is a damaged row, and no title.
    let title = rows
        .clone()
        .take(title)
        .take_while(|(_, line)| !line.starts_with(|first: char| first.is_ascii_digit()));

    let mut scalars = Scalars::new(Format::Torchtitan);
    for (number, line) in rows.skip(title.count()) {
        let Some((step, text)) = pair(line) else {
            bail!("line {number} is not a step and a loss; mend it, or name the columns in a header")
        };
        scalars.add("loss", cell::require_step(step, number)?, Reading::require(&loss(text), number)?)?;
    }
    Ok(Some(vec![scalars.finish()]))
}

fn pair(line: &str) -> Option<(&str, &str)> {
    let mut words = line.split_whitespace();
    words.next().zip(words.next()).filter(|_| words.next().is_none())
}
