//! What every importer makes of its file: named series of numbers.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Result, ensure};
use smallvec::SmallVec;

use super::cell::{Precision, Reading};
use super::{ImportFailure, Numbering, Point, Points, names};
use crate::failure::Failure;
use crate::log::{Phase, Reader, Settings};

pub(super) const MOST_SERIES: usize = 1 << 16;
const LONGEST_NAME: usize = 4096;

/// The step of a value that sums up a whole run.
pub const UNDATED: u64 = u64::MAX;

/// Logs of one format are expected to hold the same metrics.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Format {
    Samerun,
    Superbench,
    SuperbenchConsole,
    Megatron,
    Torchtitan,
    HuggingFace,
    Tensorboard,
    Piranha,
    Table,
    Console,
    Mlflow,
    Wandb,
}

impl Format {
    /// Whether its settings are whatever the script has logged, such as the path and the name of this one run.
    pub fn has_free_settings(self) -> bool {
        matches!(self, Self::Mlflow | Self::Wandb)
    }
}

/// What an importer left out.
#[derive(Clone, Debug, PartialEq)]
pub enum Unread {
    /// Columns that hold text.
    Text(Vec<String>),
    ValuesWithoutStep(Vec<String>),
    /// Several JSON writers turn NaN into `null`.
    NullLosses,
    /// Whatever a binary log holds beside scalars.
    OtherEvents,
    /// Megatron-LM writes "nan" for the steps before a resumed leg's first.
    StepsNotRun {
        before: u64,
    },
    /// It writes that for the steps after the last one too, and for those that it did not log.
    PaddedSteps {
        first: u64,
    },
    NumbersWithoutName {
        line: usize,
    },
    /// The names of numbers that stand in a sentence or a configuration.
    StrayNumbers(Vec<String>),
    /// The training has gone on after it.
    Crash {
        line: usize,
    },
    /// Only the first timings of a long log are kept.
    LaterCosts,
    OtherRanks {
        log: String,
        rank: u32,
    },
}

/// What a metric can tell about a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    /// Something that training computed.
    Result,
    /// Such as the epoch or the learning rate: it must agree, but that alone proves nothing.
    Bookkeeping,
    /// A timing or a memory figure, which differs between equal runs.
    Cost,
}

/// One run on one node.
#[derive(Clone, Debug)]
pub struct Scalars {
    /// What messages call the file.
    pub name: String,
    pub format: Format,
    /// The node, or the run of an export that holds several.
    pub host: Option<String>,
    pub config: Settings,
    /// In the order in which the file first names them.
    pub series: Vec<Series>,
    pub unread: Vec<Unread>,
    /// Why the run or its log broke off, if it did.
    pub failure: Option<Failure>,
    /// Some losses are `null`, which several JSON writers make of NaN.
    pub has_nulls: bool,
    /// Only a format in which the steps have to be chosen has one.
    pub numbering: Option<Numbering>,
    /// The text of each hash, by the bits of the number that stands for it.
    pub(super) hashes: HashMap<u64, String>,
    index: HashMap<String, usize>,
}

#[derive(Clone, Debug)]
pub struct Series {
    pub name: String,
    pub kind: Kind,
    pub phase: Option<Phase>,
    pub precision: Precision,
    /// The places that its format rounds to, however few digits that leaves.
    pub fixed_decimals: Option<i32>,
    /// By step, and within a step in the file's order.
    pub points: Points,
    /// Most steps have several values in a row, as of ranks or batches, so none replaces another.
    pub is_interleaved: bool,
    /// It comes from a progress bar, which shows the steps that it happens to be drawn in.
    pub is_sampled: bool,
    /// The line on which its name, or its node's, has a byte that is not UTF-8.
    pub damaged_on_line: Option<usize>,
}

/// The values of one step. A restart repeats steps.
pub type Values = SmallVec<[Point; 1]>;

impl Series {
    pub fn by_step(&self) -> impl Iterator<Item = Values> + Clone {
        let mut points = self.points.iter().peekable();
        std::iter::from_fn(move || {
            let mut values = Values::from([points.next()?]);
            while let Some(point) = points.next_if(|point| point.step == values[0].step) {
                values.push(point);
            }
            Some(values)
        })
    }

    pub fn steps(&self) -> impl Iterator<Item = u64> + Clone {
        self.by_step().map(|values| values[0].step)
    }

    /// The median distance between two logged steps, or 0 if there are too few to tell.
    pub fn interval(&self) -> u64 {
        let mut gaps = BTreeMap::<u64, usize>::new();
        for (step, next) in self.steps().zip(self.steps().skip(1)) {
            *gaps.entry(next - step).or_default() += 1;
        }
        let count: usize = gaps.values().sum();
        let mut sorted = gaps.into_iter().flat_map(|(gap, times)| std::iter::repeat_n(gap, times));
        if count < 2 { 0 } else { sorted.nth((count - 1) / 2).unwrap_or(0) }
    }

    pub(super) fn sort_within_steps(&mut self) {
        let sorted = |mut values: Values| {
            values.sort_by(|a, b| a.value.total_cmp(&b.value));
            values
        };
        self.points = self.by_step().flat_map(sorted).collect();
    }

    /// Without the values that a restart has replaced.
    pub fn latest(&self) -> impl Iterator<Item = Point> + Clone {
        self.by_step().flat_map(|values| {
            let replaced = if self.is_interleaved { 0 } else { values.len() - 1 };
            values.into_iter().skip(replaced)
        })
    }
}

impl Scalars {
    pub(super) fn new(format: Format) -> Self {
        Self {
            name: String::new(),
            format,
            host: None,
            config: Settings::new(),
            series: Vec::new(),
            unread: Vec::new(),
            failure: None,
            has_nulls: false,
            numbering: None,
            hashes: HashMap::new(),
            index: HashMap::new(),
        }
    }

    /// The loss of one of our own logs.
    pub fn of_own(mut log: Reader) -> Result<Self> {
        let mut scalars = Self { name: log.name().into(), ..Self::new(Format::Samerun) };
        while let Some(step) = log.next_step().transpose() {
            match step.map(|step| (step.number, step.loss)) {
                Ok((step, Some(loss))) => _ = scalars.add("loss", step, Reading::float64(loss.0))?,
                Ok(_) => {}
                Err(error) => scalars.failure = Some(error.into()),
            }
        }
        if log.header().world_size > 1 {
            scalars.leave_out(Unread::OtherRanks { log: log.name().into(), rank: log.header().rank });
        }
        Ok(scalars)
    }

    pub(super) fn add(&mut self, name: &str, step: u64, reading: Reading) -> Result<&mut Series> {
        let series = self.series_named(name, reading.precision)?;
        series.points.push(Point { step, value: reading.value, excess: reading.excess });
        Ok(series)
    }

    /// The number that stands for `text`, if that is a hash and no plain number.
    pub(super) fn note_hash(&mut self, name: &str, text: &str) -> Option<Reading> {
        let is_number = text.contains('.') || text.bytes().all(|byte| byte.is_ascii_digit() || byte == b'-');
        let is_hash = !is_number && names::is_hash(name) && !text.eq_ignore_ascii_case("nan");
        let hash = is_hash.then(|| Reading::of_hash(text))?;
        self.hashes.insert(hash.value.to_bits(), text.chars().take(128).collect());
        Some(hash)
    }

    pub(super) fn extend(
        &mut self,
        name: &str,
        precision: Precision,
        points: Vec<Point>,
    ) -> Result<&mut Series> {
        let series = self.series_named(name, precision)?;
        points.into_iter().for_each(|point| series.points.push(point));
        Ok(series)
    }

    /// The hash that a value stands for, if it does.
    pub fn hash(&self, point: Point) -> Option<&str> {
        self.hashes.get(&point.value.to_bits()).map(String::as_str)
    }

    fn series_named(&mut self, name: &str, precision: Precision) -> Result<&mut Series> {
        let index = match self.index.get(name) {
            Some(&index) => index,
            None => self.add_series(name, precision)?,
        };
        let series = &mut self.series[index];
        series.precision = series.precision.finer(precision);
        Ok(series)
    }

    fn add_series(&mut self, name: &str, precision: Precision) -> Result<usize> {
        ensure!(self.series.len() < MOST_SERIES, "it has more metrics than the limit of {MOST_SERIES}");
        ensure!(name.len() <= LONGEST_NAME, "a name is longer than the limit of {LONGEST_NAME} bytes");
        self.index.insert(name.into(), self.series.len());
        let kind = names::kind(name);
        self.series.push(Series {
            name: name.into(),
            kind,
            phase: None,
            precision,
            fixed_decimals: None,
            points: Points::default(),
            is_interleaved: false,
            is_sampled: false,
            damaged_on_line: None,
        });
        Ok(self.series.len() - 1)
    }

    pub(super) fn leave_out(&mut self, unread: Unread) {
        if !self.unread.contains(&unread) {
            self.unread.push(unread);
        }
    }

    /// Two names that differ only in stray bytes read alike, so such a name must not be compared.
    pub(super) fn mark_damaged_names(&mut self, text: &str) {
        let is_damaged = |text: &&str| text.contains(char::REPLACEMENT_CHARACTER);
        let damaged_lines: Vec<_> =
            (1..).zip(text.lines()).filter(|(_, line)| is_damaged(line)).take(1000).collect();
        let line_of = |name: &str| {
            let word = name.split(|letter: char| letter.is_ascii_punctuation()).find(is_damaged)?;
            let found = damaged_lines.iter().find(|(_, line)| line.contains(word));
            found.or(damaged_lines.first()).map(|&(number, _)| number)
        };
        for series in &mut self.series {
            series.damaged_on_line = line_of(&series.name).or_else(|| line_of(self.host.as_ref()?));
        }
    }

    pub(super) fn finish(mut self) -> Self {
        self.failure = self.failure.take().or_else(|| self.unfinished_restart());
        for series in &mut self.series {
            let repeated = series.by_step().filter(|points| points.len() > 1).count();
            series.is_interleaved |= 2 * repeated > series.by_step().count();
            series.points.sort_by_step();
        }
        self.series.retain(|series| !series.points.is_empty());
        Self { index: HashMap::new(), ..self }
    }

    /// The steps that the last restart has not reached again are those of a run that was given up.
    fn unfinished_restart(&self) -> Option<Failure> {
        let first_result = || self.series.iter().position(|series| series.kind == Kind::Result);
        let series = &self.series[self.loss().or_else(first_result)?];
        let (last, end) = (series.points.last()?.step, series.steps().max()?);
        let is_repeated = series.steps().filter(|&step| step == last).count() > 1;
        (is_repeated && last < end).then(|| ImportFailure::UnfinishedRestart { last, end }.into())
    }

    /// pandas and some writers of JSON leave a blank for NaN, which would pass for a loss that was not logged.
    pub(super) fn loss_that_stops(&self, last_empty_step: Option<u64>) -> Option<Failure> {
        let last = |series: &Series| series.points.last().map(|point| point.step);
        let loss = &self.series[self.loss()?];
        let (own, end) = (last(loss)?, self.series.iter().filter_map(last).chain(last_empty_step).max()?);
        let interval = Some(loss.interval()).filter(|&interval| interval > 0).unwrap_or(own.max(1));
        ((end - own) / 2 >= interval)
            .then(|| ImportFailure::LossStops { name: loss.name.clone(), last: own, end }.into())
    }

    /// What a file of several nodes calls this one.
    pub fn node_name(&self) -> &str {
        self.host.as_deref().unwrap_or("an unnamed node")
    }

    /// The index of the training loss, if one series clearly is it.
    pub fn loss(&self) -> Option<usize> {
        names::find_loss(self.series.iter().map(|series| series.name.as_str()))
    }
}

/// The runs of a file that holds several, by name and in order of appearance.
pub(super) struct Nodes {
    format: Format,
    nodes: Vec<Scalars>,
    index: HashMap<Option<String>, usize>,
}

impl Nodes {
    pub fn new(format: Format) -> Self {
        Self { format, nodes: Vec::new(), index: HashMap::new() }
    }

    pub fn get(&mut self, host: Option<&str>) -> &mut Scalars {
        let host = host.map(String::from);
        let index = *self.index.entry(host.clone()).or_insert(self.nodes.len());
        if index == self.nodes.len() {
            self.nodes.push(Scalars { host, ..Scalars::new(self.format) });
        }
        &mut self.nodes[index]
    }

    pub fn finish(self) -> Vec<Scalars> {
        self.nodes.into_iter().map(Scalars::finish).collect()
    }
}
