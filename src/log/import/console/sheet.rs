//! Keeps the numbers of console output: a row for each line, and a column for each name in each shape of line.

use std::collections::HashMap;
use std::rc::Rc;

use anyhow::{Result, ensure};

use super::record::{Cell, Content, Record, Shape};
use super::vocabulary::Role;
use crate::log::import::scalars::MOST_SERIES;
use crate::log::import::{Kind, Point, Precision};

/// Timings are most of a long log's numbers, and are not compared.
const MOST_COSTS: usize = 100_000;

#[derive(Default)]
pub struct Sheet {
    pub rows: Vec<Row>,
    pub shapes: Vec<Lines>,
    pub columns: Vec<Column>,
    /// The text of each hash, by the bits of the number that stands for it.
    pub hashes: HashMap<u64, String>,
    pub has_nulls: bool,
    pub has_dropped_costs: bool,
    /// The lines that tell of a crash.
    pub crashes: Vec<usize>,
    keeps_all_costs: bool,
    shape_index: HashMap<Shape, usize>,
    column_index: HashMap<(usize, Rc<str>, u32), usize>,
    epoch: Option<u32>,
}

#[derive(Clone, Copy)]
pub struct Row {
    pub line: usize,
    pub shape: u32,
    pub rank: Option<u32>,
    /// The latest that this line or an earlier one has named.
    pub epoch: Option<u32>,
    /// Its count has reached the total, as in `100/100`.
    pub is_complete: bool,
}

/// All lines of one shape.
pub struct Lines {
    pub shape: Shape,
    pub rows: Vec<usize>,
    pub columns: Vec<usize>,
    /// The first of them that has a fraction with no name.
    pub unnamed_on_line: Option<usize>,
    /// Whether any of them has a fraction with no name where a result is likely.
    pub may_hide_result: bool,
    pub mentions_evaluation: bool,
    /// All of them have a quote or an equals sign.
    pub may_be_source: bool,
    /// From which of them on each number holds that has no name and may be the epoch.
    outer_counts: Vec<(usize, (u32, bool))>,
}

impl Lines {
    pub fn is_evaluation(&self) -> bool {
        self.mentions_evaluation && self.shape.content == Content::Scores && !self.may_be_source
    }

    /// A number without a name is an epoch if it has a total, or counts up by one, which a process's does not.
    fn counts_epochs(&self) -> bool {
        let counts = self.outer_counts.windows(2).map(|pair| [pair[0].1.0, pair[1].1.0]);
        self.outer_counts.iter().all(|&(_, (_, has_total))| has_total)
            || counts.map(|[old, new]| new.saturating_sub(old)).max() == Some(1)
    }
}

pub struct Column {
    pub name: String,
    pub role: Role,
    pub is_score: bool,
    /// Whether any line has it beside a score.
    pub is_beside_score: bool,
    /// Whether a mark such as `:` ties any of its values to the name.
    pub is_explicit: bool,
    pub is_whole: bool,
    /// All its lines read as sentences.
    pub is_in_sentence: bool,
    pub precision: Precision,
    /// Each `step` is the index of a row.
    pub points: Vec<Point>,
    /// From which point on each total holds, as the 100 of `12/100`.
    totals: Vec<(usize, Option<u64>)>,
}

impl Column {
    pub fn total(&self, point: usize) -> Option<u64> {
        self.totals[..self.totals.partition_point(|&(first, _)| first <= point)].last()?.1
    }

    pub fn varies(&self) -> bool {
        self.points.iter().any(|point| point.value != self.points[0].value)
    }

    pub fn is_result(&self) -> bool {
        self.role == Role::Metric(Kind::Result)
    }
}

impl Sheet {
    pub fn new(keeps_all_costs: bool) -> Self {
        Self { keeps_all_costs, ..Self::default() }
    }

    pub fn columns_of<'a>(&'a self, lines: &'a Lines) -> impl Iterator<Item = &'a Column> + Clone {
        lines.columns.iter().map(|&column| &self.columns[column])
    }

    pub fn add(&mut self, line: usize, record: Record, may_be_source: bool) -> Result<()> {
        self.epoch = record.epoch.filter(|_| record.shape.evaluation.is_none()).or(self.epoch);
        self.has_nulls |= record.has_null_loss;
        // Unrelated text can hold any number of names, and must not crowd out the results.
        let is_crowded = 2 * self.columns.len() >= MOST_SERIES;
        if is_crowded && !record.has_score() && !self.shape_index.contains_key(&record.shape) {
            return Ok(());
        }
        let shape = self.shape_of(&record.shape);
        let row = self.rows.len();
        let count = record.cells.iter().rfind(|cell| cell.total.is_some());
        let is_complete = count.is_some_and(|count| count.total == Some(count.reading.value as u64));
        self.rows.push(Row { line, shape: shape as u32, rank: record.rank, epoch: self.epoch, is_complete });
        let lines = &mut self.shapes[shape];
        let is_new = |count: &(u32, bool)| lines.outer_counts.last().is_none_or(|(_, last)| last != count);
        if let Some(count) = record.outer_count.filter(is_new).filter(|_| record.shape.evaluation.is_none()) {
            lines.outer_counts.push((lines.rows.len(), count));
        }
        lines.rows.push(row);
        lines.unnamed_on_line = lines.unnamed_on_line.or(record.has_unnamed_real.then_some(line));
        lines.may_hide_result |= record.may_hide_result();
        lines.mentions_evaluation |= record.mentions_evaluation;
        lines.may_be_source &= may_be_source;
        for cell in &record.cells {
            let column = self.column_of(shape, row, cell)?;
            self.hashes.extend(cell.hash.map(|text| (cell.reading.value.to_bits(), text.to_owned())));
            let column = &mut self.columns[column];
            if column.role == Role::Metric(Kind::Cost)
                && column.points.len() >= MOST_COSTS
                && !self.keeps_all_costs
            {
                self.has_dropped_costs = true;
                continue;
            }
            column.is_beside_score |= record.has_score();
            column.is_explicit |= cell.separator != ' ';
            column.is_in_sentence &= record.is_sentence();
            column.is_whole &= cell.is_whole;
            column.precision = column.precision.finer(cell.reading.precision);
            // A unit is left out where there is no number yet, as in `eta: nan`.
            if cell.role == Role::Metric(Kind::Cost) && matches!(column.role, Role::Metric(_)) {
                column.role = cell.role;
            }
            if column.totals.last().and_then(|&(_, total)| total) != cell.total {
                column.totals.push((column.points.len(), cell.total));
            }
            column.points.push(Point {
                step: row as u64,
                value: cell.reading.value,
                excess: cell.reading.excess,
            });
        }
        Ok(())
    }

    /// An epoch without a name holds only for lines of its own shape, since any line may have two numbers.
    pub fn settle_unnamed_epochs(&mut self) {
        for lines in self.shapes.iter().filter(|lines| lines.counts_epochs()) {
            let ends = lines.outer_counts.iter().skip(1).map(|&(start, _)| start).chain([lines.rows.len()]);
            for (&(start, (epoch, _)), end) in lines.outer_counts.iter().zip(ends) {
                lines.rows[start..end].iter().for_each(|&row| self.rows[row].epoch = Some(epoch));
            }
        }
    }

    fn shape_of(&mut self, shape: &Shape) -> usize {
        if let Some(&known) = self.shape_index.get(shape) {
            return known;
        }
        self.shape_index.insert(shape.clone(), self.shapes.len());
        self.shapes.push(Lines {
            shape: shape.clone(),
            rows: Vec::new(),
            columns: Vec::new(),
            unnamed_on_line: None,
            may_hide_result: false,
            mentions_evaluation: false,
            may_be_source: true,
            outer_counts: Vec::new(),
        });
        self.shapes.len() - 1
    }

    /// A name that comes again in one line gets a column for each time.
    fn column_of(&mut self, shape: usize, row: usize, cell: &Cell) -> Result<usize> {
        let mut key = (shape, cell.name.clone(), 0);
        while let Some(&known) = self.column_index.get(&key) {
            if self.columns[known].points.last().is_none_or(|last| last.step != row as u64) {
                return Ok(known);
            }
            key.2 += 1;
        }
        ensure!(self.columns.len() < MOST_SERIES, "it has more metrics than the limit of {MOST_SERIES}");
        self.shapes[shape].columns.push(self.columns.len());
        self.columns.push(Column {
            name: if key.2 == 0 { cell.name.to_string() } else { format!("{}[{}]", cell.name, key.2) },
            role: cell.role,
            is_score: cell.is_score,
            is_beside_score: false,
            is_explicit: false,
            is_whole: true,
            is_in_sentence: true,
            precision: cell.reading.precision,
            points: Vec::new(),
            totals: Vec::new(),
        });
        self.column_index.insert(key, self.columns.len() - 1);
        Ok(self.columns.len() - 1)
    }
}
