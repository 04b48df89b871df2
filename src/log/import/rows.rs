//! Rows of named cells, from CSV, TSV or JSON.

use std::collections::{BTreeMap, HashMap, HashSet};

use anyhow::{Result, bail, ensure};

use super::blanks::Blanks;
use super::cell::{self, Reading};
use super::scalars::Nodes;
use super::{Format, ImportFailure, Kind, Scalars, Unread, names};
use crate::failure::Failure;

/// In a long table, one of these columns names the metric whose number is under `value`.
const METRIC_COLUMNS: [&str; 4] = ["tag", "metric", "key", "name"];
/// Rows that differ in one of these belong to different series.
const QUALIFIERS: [&str; 7] = ["rank", "globalrank", "localrank", "split", "mode", "phase", "stage"];
/// Rows that differ in one of these belong to different runs.
const NODE_COLUMNS: [&str; 6] = ["host", "hostname", "node", "run", "runid", "runname"];

#[derive(Clone, Copy, PartialEq)]
enum Column {
    Step,
    Epoch,
    Iteration,
    Qualifier,
    Node,
    MetricName,
    Value,
    Other,
    /// The bounds and counters that Weights & Biases adds to an export.
    Redundant,
}

pub struct Rows {
    step_column: String,
    /// What errors call a row.
    unit: &'static str,
    columns: HashMap<String, Column>,
    nodes: Nodes,
    /// The first row in which each column held text.
    texts: BTreeMap<String, (usize, String)>,
    /// The first row without a step in which each column held a result.
    undated: BTreeMap<String, usize>,
    previous: Option<(u64, f64)>,
    /// The step of the last row that had an `iter` beside it.
    last_iteration: Option<u64>,
    /// The last step of a row that holds nothing else.
    last_empty_step: Option<u64>,
    blanks: Blanks,
    has_nulls: bool,
}

impl Rows {
    pub fn new(format: Format, step_column: &str, unit: &'static str) -> Self {
        Self {
            step_column: names::normal(step_column),
            unit,
            columns: HashMap::new(),
            nodes: Nodes::new(format),
            texts: BTreeMap::new(),
            undated: BTreeMap::new(),
            previous: None,
            last_iteration: None,
            last_empty_step: None,
            blanks: Blanks::default(),
            has_nulls: false,
        }
    }

    pub fn add(&mut self, number: usize, cells: &[(&str, &str)]) -> Result<()> {
        self.has_nulls |= cells
            .iter()
            .any(|&(name, text)| !text.is_empty() && cell::is_blank(text) && names::is_loss(name));
        self.blanks.add(number, cells);
        let filled = cells.iter().filter(|(_, text)| !cell::is_blank(text));
        let cells: Vec<_> = filled.map(|&(name, text)| (self.column(name), name, text)).collect();
        let find = |wanted| cells.iter().find(|(column, ..)| *column == wanted).map(|&(_, _, text)| text);
        let mut step = find(Column::Step).map(|text| cell::require_step(text, number)).transpose()?;
        match find(Column::Iteration) {
            Some(_) => self.last_iteration = step,
            // MMEngine's rows of validation have no `iter`, and their `step` counts epochs.
            None => step = step.map(|step| step.max(self.last_iteration.unwrap_or(0))),
        }
        if let Some((step, epoch)) = step.zip(find(Column::Epoch).and_then(Reading::parse)) {
            self.check_order(number, step, epoch.value)?;
        }
        self.last_empty_step = self.last_empty_step.max(step.filter(|_| cells.len() == 1));
        let metric = find(Column::MetricName).filter(|_| find(Column::Value).is_some());
        let qualifiers = cells.iter().filter(|(column, ..)| *column == Column::Qualifier);
        let suffix: String =
            qualifiers.map(|(_, name, text)| format!("[{} {text}]", names::normal(name))).collect();
        for &(column, name, text) in &cells {
            let name = match column {
                Column::Step | Column::Qualifier | Column::Node | Column::Redundant => continue,
                Column::MetricName if metric.is_some() => continue,
                Column::Value => metric.unwrap_or(name),
                _ => name,
            };
            let (run, metric) = split_run(name);
            self.add_cell((number, step), run.or(find(Column::Node)), [metric, &suffix], text)?;
        }
        Ok(())
    }

    fn column(&mut self, name: &str) -> Column {
        if let Some(&known) = self.columns.get(name) {
            return known;
        }
        let normal = names::normal(name);
        let column = match normal.as_str() {
            _ if normal == self.step_column => Column::Step,
            _ if name.is_empty() || ["__MIN", "__MAX", " - _step"].iter().any(|end| name.ends_with(end)) => {
                Column::Redundant
            }
            "epoch" => Column::Epoch,
            "iter" => Column::Iteration,
            "value" => Column::Value,
            known if QUALIFIERS.contains(&known) => Column::Qualifier,
            known if NODE_COLUMNS.contains(&known) => Column::Node,
            known if METRIC_COLUMNS.contains(&known) => Column::MetricName,
            _ => Column::Other,
        };
        self.columns.insert(name.into(), column);
        column
    }

    /// A restart goes back in both; a counter that starts anew in each epoch would hide all but the last.
    fn check_order(&mut self, number: usize, step: u64, epoch: f64) -> Result<()> {
        let starts_anew = |(last_step, last_epoch)| step < last_step && epoch > last_epoch;
        ensure!(
            !self.previous.replace((step, epoch)).is_some_and(starts_anew),
            "at {} {number} the steps start again in a new epoch; add a global_step column that counts through",
            self.unit
        );
        Ok(())
    }

    fn add_cell(
        &mut self,
        (number, step): (usize, Option<u64>),
        run: Option<&str>,
        [metric, suffix]: [&str; 2],
        text: &str,
    ) -> Result<()> {
        let hash = names::is_hash(metric).then(|| self.nodes.get(run).note_hash(metric, text));
        let reading = hash.flatten().or_else(|| Reading::parse(text));
        match (reading, step) {
            (Some(reading), Some(step)) if suffix.is_empty() => {
                _ = self.nodes.get(run).add(metric, step, reading)?
            }
            (Some(reading), Some(step)) => {
                self.nodes.get(run).add(&format!("{metric}{suffix}"), step, reading)?.kind =
                    names::kind(metric)
            }
            (Some(_), None) if names::kind(metric) == Kind::Result => {
                self.undated.entry(metric.into()).or_insert(number);
            }
            (None, Some(_)) if !self.texts.contains_key(metric) && names::kind(metric) != Kind::Cost => {
                self.texts.insert(metric.into(), (number, text.chars().take(40).collect()));
            }
            _ => {}
        }
        Ok(())
    }

    pub fn finish(self) -> Result<Vec<Scalars>> {
        let unit = self.unit;
        let mut nodes = self.nodes.finish();
        let series = nodes.iter().flat_map(|node| &node.series);
        let metrics: HashSet<_> =
            series.flat_map(|series| series.name.split('[').take(1).chain([&*series.name])).collect();
        let is_metric = |name: &str| metrics.contains(name) || names::is_the_loss(name);
        if let Some((name, (number, text))) = self.texts.iter().find(|(name, _)| is_metric(name)) {
            bail!("{unit} {number} has {text} under {name}, where a number belongs; mend that {unit}");
        }
        if let Some((name, number)) = self.undated.iter().find(|(name, _)| is_metric(name)) {
            bail!("{unit} {number} has a value of {name} but no step; give it one, or remove the {unit}");
        }
        let unread = [
            (!self.texts.is_empty()).then(|| Unread::Text(self.texts.keys().cloned().collect())),
            (!self.undated.is_empty())
                .then(|| Unread::ValuesWithoutStep(self.undated.keys().cloned().collect())),
            self.has_nulls.then_some(Unread::NullLosses),
        ];
        let blank = self
            .blanks
            .first()
            .map(|(number, name)| Failure::from(ImportFailure::BlankLoss { name, unit, number }));
        let last_empty_step = self.last_empty_step.filter(|_| nodes.len() == 1);
        for node in &mut nodes {
            node.unread.extend(unread.iter().flatten().cloned());
            node.has_nulls = self.has_nulls;
            node.failure = node.failure.take().or(node.loss_that_stops(last_empty_step)).or(blank.clone());
        }
        // Plain columns beside those of named runs, such as the epoch, are no run of their own.
        if nodes.len() > 1 {
            nodes.retain(|node| {
                node.host.is_some() || node.series.iter().any(|series| series.kind == Kind::Result)
            });
        }
        Ok(nodes)
    }
}

/// Weights & Biases names the columns of a chart `RUN - METRIC`.
fn split_run(name: &str) -> (Option<&str>, &str) {
    name.rsplit_once(" - ").map_or((None, name), |(run, metric)| (Some(run), metric))
}
