//! Makes series of the rows that a run has logged, and chooses their steps.

use std::collections::{BTreeSet, HashSet};

use anyhow::{Result, bail};

use super::messages::{Item, Row};
use crate::log::import::cell::{self, Reading};
use crate::log::import::scalars::MOST_SERIES;
use crate::log::import::{
    Format, Hints, Kind, Numbering, Point, Points, Scalars, Series, StepSource, Unread, names,
};

/// It counts the calls of `log`, unless the script gives a step.
const OWN_STEP: &str = "_step";
const OWN_CLOCKS: [&str; 2] = ["_timestamp", "_runtime"];

pub struct History<'a> {
    hints: &'a Hints,
    /// Until the end, the step of each point is the index of its row.
    scalars: Scalars,
    /// A point for each row, at its `_step`.
    rows: Points,
    texts: BTreeSet<String>,
}

impl<'a> History<'a> {
    pub fn new(hints: &'a Hints) -> Self {
        Self { hints, scalars: Scalars::new(Format::Wandb), rows: Points::default(), texts: BTreeSet::new() }
    }

    pub fn add(&mut self, row: Row) -> Result<()> {
        let index = self.rows.len() as u64;
        let step = row.step.and_then(|step| u64::try_from(step.number).ok());
        let step = self.add_items(row.items, index)?.or(step);
        self.rows.push(Point { step: step.unwrap_or(index), value: 0.0, excess: None });
        Ok(())
    }

    /// What only the summary has, such as a final test's score, belongs to the last row.
    pub fn add_summary(&mut self, items: impl Iterator<Item = Item>) -> Result<()> {
        let is_new = |item: &Item| {
            let name = item.name();
            let is_below = |series: &Series| {
                series
                    .name
                    .strip_prefix(&name)
                    .is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', '[']))
            };
            !name.starts_with('_') && !self.scalars.series.iter().any(is_below)
        };
        let items = items.filter(is_new).collect();
        self.add_items(items, self.rows.len().saturating_sub(1) as u64).map(drop)
    }

    /// Returns the `_step` among them.
    fn add_items(&mut self, items: Vec<Item>, row: u64) -> Result<Option<u64>> {
        let (mut leaves, mut step) = (Vec::new(), None);
        for item in items {
            leaves.extend(item.leaves()?);
        }
        // The size of an image and the bins of a histogram are numbers too.
        let media: HashSet<_> = leaves.iter().filter_map(|(name, _)| name.strip_suffix("._type")).collect();
        for (name, text) in &leaves {
            if name == OWN_STEP {
                step = cell::step(text);
            } else if name.match_indices('.').take(64).any(|(end, _)| media.contains(&name[..end])) {
                self.scalars.leave_out(Unread::OtherEvents);
            } else if !OWN_CLOCKS.contains(&name.as_str()) {
                self.add_value(name, row, text)?;
            }
        }
        Ok(step)
    }

    fn add_value(&mut self, name: &str, row: u64, text: &str) -> Result<()> {
        let number = match text {
            "true" => Reading::parse("1"),
            "false" => Reading::parse("0"),
            _ => Reading::parse(text).map(Reading::unrounded),
        };
        if cell::is_blank(text) {
            self.scalars.has_nulls |= names::is_loss(name);
        } else if let Some(reading) = self.scalars.note_hash(name, text).or(number) {
            self.scalars.add(name, row, reading)?;
        } else if self.texts.len() < MOST_SERIES && !self.texts.contains(name) {
            self.texts.insert(name.into());
        }
        Ok(())
    }

    pub fn finish(self) -> Result<Scalars> {
        let Self { hints, mut scalars, rows, texts } = self;
        let is_text = |series: &Series| series.kind != Kind::Cost && texts.contains(&series.name);
        if let Some(Series { name, .. }) =
            scalars.series.iter().find(|own| is_text(own) && names::is_score(&own.name))
        {
            bail!("{name} is a number in some rows and text in others; log the text under another name");
        }
        // A model's answers may look like numbers now and then.
        scalars.series.retain(|series| !is_text(series));
        let counter = trainers_counter(&scalars, hints).map(|index| scalars.series.remove(index));
        for series in &mut scalars.series {
            match &counter {
                Some(counter) => {
                    let counts = counter.points.iter().map(|count| (count.step, count.value as u64));
                    series.points.renumber(step_of_row(counts))
                }
                None => series.points.renumber(step_of_row((0..).zip(rows.iter().map(|row| row.step)))),
            }
            // A restart begins another file, so only a rollback replaces earlier values.
            series.is_interleaved = series.steps().is_sorted();
        }
        let source = StepSource::Field(counter.map_or(OWN_STEP.into(), |counter| counter.name));
        scalars.numbering = Some(Numbering { source, through_epochs: false });
        scalars.unread.extend((!texts.is_empty()).then(|| Unread::Text(texts.into_iter().collect())));
        scalars.unread.extend(scalars.has_nulls.then_some(Unread::NullLosses));
        let mut scalars = scalars.finish();
        scalars.failure =
            scalars.failure.take().or(scalars.loss_that_stops(None).filter(|_| scalars.has_nulls));
        Ok(scalars)
    }
}

/// Looks rising rows up among the `steps` that some rows have. A row without one belongs to the step before it.
fn step_of_row(steps: impl Iterator<Item = (u64, u64)>) -> impl FnMut(u64) -> u64 {
    let (mut steps, mut latest) = (steps.peekable(), 0);
    move |row| {
        while let Some((_, step)) = steps.next_if(|&(own, _)| own <= row) {
            latest = step;
        }
        latest
    }
}

/// The best named step that stands beside each training loss and rises with it.
fn trainers_counter(scalars: &Scalars, hints: &Hints) -> Option<usize> {
    if hints.step_from.as_ref().is_some_and(|from| from.field().is_none_or(|name| name == OWN_STEP)) {
        return None;
    }
    let results =
        scalars.series.iter().filter(|own| own.kind == Kind::Result && hints.step_rank(&own.name).is_none());
    let subject =
        scalars.loss().map(|loss| &scalars.series[loss]).or(results.max_by_key(|own| own.points.len()))?;
    let counts_subject = |counter: &Series| {
        let mut own = counter.points.iter();
        let mut counts = subject.steps().map(|row| Some(own.find(|count| count.step == row)?.value));
        let Some(first) = counts.next().flatten() else { return false };
        // Any other counter that goes back may start anew in each epoch.
        let may_go_back = hints.step_rank(&counter.name) == Some(0) || counter.name.contains("global");
        let last =
            counts.try_fold(first, |before, count| count.filter(|&count| count >= before || may_go_back));
        last.is_some_and(|last| last > first || subject.points.len() == 1)
            && counter.points.iter().all(|count| cell::is_step(count.value))
    };
    let named = (0..).zip(&scalars.series).filter_map(|(index, series): (usize, _)| {
        // `_step` is finer than the epoch, which therefore counts only if the user asks for it.
        let rank = hints.step_rank(&series.name).filter(|&rank| rank == 0 || series.name != "epoch");
        Some((rank?, index))
    });
    named.filter(|&(_, index)| counts_subject(&scalars.series[index])).min().map(|(_, index)| index)
}
