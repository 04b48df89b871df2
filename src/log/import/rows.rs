//! Rows of named cells, from CSV, TSV or JSON.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Result, bail, ensure};

use super::cell::{self, Reading};
use super::scalars::Nodes;
use super::{Format, Kind, Scalars, names};

/// In a long table, one of these columns names the metric whose number is under `value`.
const METRIC_COLUMNS: [&str; 4] = ["tag", "metric", "key", "name"];
/// Rows that differ in one of these belong to different series.
const QUALIFIERS: [&str; 6] = ["rank", "globalrank", "split", "mode", "phase", "stage"];

#[derive(Clone, Copy, PartialEq)]
enum Column {
    Step,
    Epoch,
    Qualifier,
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
            has_nulls: false,
        }
    }

    pub fn add(&mut self, number: usize, cells: &[(&str, &str)]) -> Result<()> {
        self.has_nulls |= cells
            .iter()
            .any(|&(name, text)| !text.is_empty() && cell::is_blank(text) && names::is_loss(name));
        let filled = cells.iter().filter(|(_, text)| !cell::is_blank(text));
        let cells: Vec<_> = filled.map(|&(name, text)| (self.column(name), name, text)).collect();
        let find = |wanted| cells.iter().find(|(column, ..)| *column == wanted).map(|&(_, _, text)| text);
        let step = find(Column::Step).map(|text| cell::require_step(text, number)).transpose()?;
        if let Some((step, epoch)) = step.zip(find(Column::Epoch).and_then(Reading::parse)) {
            self.check_order(number, step, epoch.value)?;
        }
        let metric = find(Column::MetricName).filter(|_| find(Column::Value).is_some());
        let qualifiers = cells.iter().filter(|(column, ..)| *column == Column::Qualifier);
        let suffix: String =
            qualifiers.map(|(_, name, text)| format!("[{} {text}]", names::normal(name))).collect();
        for &(column, name, text) in &cells {
            let name = match column {
                Column::Step | Column::Qualifier | Column::Redundant => continue,
                Column::MetricName if metric.is_some() => continue,
                Column::Value => metric.unwrap_or(name),
                _ => name,
            };
            self.add_cell(number, step, name, &suffix, text)?;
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
            "value" => Column::Value,
            known if QUALIFIERS.contains(&known) => Column::Qualifier,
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
        number: usize,
        step: Option<u64>,
        name: &str,
        suffix: &str,
        text: &str,
    ) -> Result<()> {
        let (run, metric) = split_run(name);
        match (Reading::parse(text), step) {
            (Some(reading), Some(step)) if suffix.is_empty() => {
                _ = self.nodes.get(run).add(metric, step, reading)?
            }
            (Some(reading), Some(step)) => {
                self.nodes.get(run).add(&format!("{metric}{suffix}"), step, reading)?.kind =
                    names::kind(metric)
            }
            (Some(_), None) if names::kind(metric) == Kind::Result => {
                self.undated.entry(name.into()).or_insert(number);
            }
            (None, Some(_)) if !self.texts.contains_key(name) && names::kind(metric) != Kind::Cost => {
                self.texts.insert(name.into(), (number, text.chars().take(40).collect()));
            }
            _ => {}
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<Vec<Scalars>> {
        let unit = self.unit;
        let mut is_metric = |name: &str| {
            let (run, metric) = split_run(name);
            self.nodes.get(run).has(metric)
        };
        if let Some((name, (number, text))) = self.texts.iter().find(|(name, _)| is_metric(name)) {
            bail!(
                "{unit} {number} has {text} under {name}, where other {unit}s have numbers; mend that {unit}"
            );
        }
        if let Some((name, number)) = self.undated.iter().find(|(name, _)| is_metric(name)) {
            bail!("{unit} {number} has a value of {name} but no step; give it one, or remove the {unit}");
        }
        let listed = |names: Vec<&str>| (!names.is_empty()).then(|| crate::text::listing(names));
        let notes = [
            listed(self.texts.keys().map(String::as_str).collect()).map(|names| format!("text: {names}")),
            listed(self.undated.keys().map(String::as_str).collect())
                .map(|names| format!("values without a step: {names}")),
            self.has_nulls.then(|| "losses written as null or NA, which may stand for NaN".into()),
        ];
        let mut nodes = self.nodes.finish();
        nodes.retain(|node| !node.series.is_empty());
        nodes.iter_mut().for_each(|node| node.notes.extend(notes.iter().flatten().cloned()));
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
