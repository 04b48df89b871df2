//! Makes series of the rows that a run has logged, and chooses their steps.

use std::collections::{BTreeSet, HashSet};

use anyhow::{Result, bail};

use super::messages::Row;
use crate::log::import::cell::{self, Reading};
use crate::log::import::scalars::MOST_SERIES;
use crate::log::import::{Format, Hints, Kind, Numbering, Scalars, Series, StepSource, Unread, names};

/// It counts the calls of `log`, unless the script gives a step.
const OWN_STEP: &str = "_step";
const OWN_CLOCKS: [&str; 2] = ["_timestamp", "_runtime"];

pub struct History<'a> {
    hints: &'a Hints,
    /// Until the end, the step of each point is the index of its row.
    scalars: Scalars,
    /// The `_step` of each row.
    steps: Vec<u64>,
    texts: BTreeSet<String>,
}

impl<'a> History<'a> {
    pub fn new(hints: &'a Hints) -> Self {
        Self { hints, scalars: Scalars::new(Format::Wandb), steps: Vec::new(), texts: BTreeSet::new() }
    }

    pub fn add(&mut self, row: Row) -> Result<()> {
        let mut leaves = Vec::new();
        for item in row.items {
            leaves.extend(item.leaves()?);
        }
        // The size of an image and the bins of a histogram are numbers too.
        let media: HashSet<_> = leaves.iter().filter_map(|(name, _)| name.strip_suffix("._type")).collect();
        let index = self.steps.len() as u64;
        let mut step = row.step.and_then(|step| u64::try_from(step.number).ok());
        for (name, text) in &leaves {
            if name == OWN_STEP {
                step = cell::step(text).or(step);
            } else if name.match_indices('.').take(64).any(|(end, _)| media.contains(&name[..end])) {
                self.scalars.leave_out(Unread::OtherEvents);
            } else if !OWN_CLOCKS.contains(&name.as_str()) {
                self.add_value(name, index, text)?;
            }
        }
        self.steps.push(step.unwrap_or(index));
        Ok(())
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
            self.scalars.add_streamed(name, row, reading, self.hints)?;
        } else if self.texts.len() < MOST_SERIES && !self.texts.contains(name) {
            self.texts.insert(name.into());
        }
        Ok(())
    }

    pub fn finish(self) -> Result<Scalars> {
        let Self { hints, mut scalars, mut steps, texts } = self;
        let mixed =
            scalars.series.iter().find(|series| series.kind != Kind::Cost && texts.contains(&series.name));
        if let Some(Series { name, .. }) = mixed {
            bail!("{name} is a number in some rows and text in others; log the text under another name");
        }
        let counter = trainers_counter(&scalars, hints).map(|index| scalars.series.remove(index));
        if let Some(counter) = &counter {
            // A row without the counter belongs to the step before it.
            let (mut counts, mut latest) = (counter.points.iter().peekable(), 0);
            for (row, step) in (0..).zip(&mut steps) {
                while let Some(count) = counts.next_if(|count| count.step == row) {
                    latest = count.value as u64;
                }
                *step = latest;
            }
        }
        for series in &mut scalars.series {
            series.points.iter_mut().for_each(|point| point.step = steps[point.step as usize]);
            // A restart begins another file, so no value replaces an earlier one.
            series.is_interleaved = true;
        }
        let source = StepSource::Field(counter.map_or(OWN_STEP.into(), |counter| counter.name));
        scalars.numbering = Some(Numbering { source, through_epochs: false });
        scalars.unread.extend((!texts.is_empty()).then(|| Unread::Text(texts.into_iter().collect())));
        scalars.unread.extend(scalars.has_nulls.then_some(Unread::NullLosses));
        Ok(scalars.finish())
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
        let mut counts = subject.points.iter().map(|point| {
            let found = counter.points.binary_search_by_key(&point.step, |count| count.step);
            found.ok().map(|index| counter.points[index].value)
        });
        let Some(first) = counts.next().flatten() else { return false };
        let last = counts.try_fold(first, |before, count| count.filter(|&count| count >= before));
        last.is_some_and(|last| last > first || subject.points.len() == 1)
            && counter.points.iter().all(|count| cell::is_step(count.value))
    };
    let named = (0..).zip(&scalars.series).filter_map(|(index, series): (usize, _)| {
        let is_wanted = hints.step_rank(&series.name).filter(|&rank| rank == 0 || series.name != "epoch");
        Some((is_wanted?, index))
    });
    named.filter(|&(_, index)| counts_subject(&scalars.series[index])).min().map(|(_, index)| index)
}
