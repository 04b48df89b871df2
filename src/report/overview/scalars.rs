//! Another tool's log: each metric in brief, or at one step.

use anyhow::{Result, ensure};
use serde::Serialize;

use super::{list_settings, table};
use crate::log::import::{Format, Kind, Point, Scalars, Series, UNDATED};
use crate::log::{Number, Phase, Settings};
use crate::report::wording;

#[derive(Serialize)]
pub struct ScalarsOverview {
    format: Option<Format>,
    step: Option<u64>,
    nodes: Vec<Node>,
    /// Why the log ends early, if it does.
    pub error: Option<String>,
}

#[derive(Serialize)]
struct Node {
    host: Option<String>,
    config: Settings,
    /// How console output has got its steps.
    steps: Option<String>,
    metrics: Vec<Metric>,
    notes: Vec<String>,
}

#[derive(Serialize)]
struct Metric {
    name: String,
    kind: Kind,
    phase: Option<Phase>,
    count: usize,
    first_step: Option<u64>,
    last_step: Option<u64>,
    first: Number,
    last: Number,
    first_non_finite_step: Option<u64>,
    /// The first and the last value, if they stand for texts.
    #[serde(skip_serializing_if = "Option::is_none")]
    hashes: Option<[String; 2]>,
}

impl Metric {
    fn new(log: &Scalars, series: &Series, only: Option<u64>) -> Option<Self> {
        let points = series.latest().filter(|point| only.is_none_or(|only| only == point.step));
        let (first, last) = points.clone().next().zip(points.clone().last())?;
        let step = |point: Point| Some(point.step).filter(|&step| step != UNDATED);
        Some(Self {
            name: series.name.clone(),
            kind: series.kind,
            phase: series.phase,
            count: points.clone().count(),
            first_step: step(first),
            last_step: step(last),
            first: Number(first.value),
            last: Number(last.value),
            first_non_finite_step: points.clone().find(|point| !point.value.is_finite()).and_then(step),
            hashes: log.hash(first).zip(log.hash(last)).map(|(first, last)| [first.into(), last.into()]),
        })
    }
}

impl ScalarsOverview {
    pub fn new(logs: &[Scalars], step: Option<u64>) -> Result<Self> {
        let node = |log: &Scalars| Node {
            host: log.host.clone(),
            config: log.config.clone(),
            steps: log.numbering.as_ref().map(wording::numbering),
            metrics: log.series.iter().filter_map(|series| Metric::new(log, series, step)).collect(),
            notes: log.unread.iter().map(wording::unread).collect(),
        };
        let nodes: Vec<_> = logs.iter().map(node).collect();
        ensure!(
            nodes.iter().any(|node| !node.metrics.is_empty()),
            "the log has no step {}; without --step, show says which steps it holds",
            step.unwrap_or_default()
        );
        let error = logs.iter().find_map(|log| log.failure.as_ref().map(ToString::to_string));
        Ok(Self { format: logs.first().map(|log| log.format), step, nodes, error })
    }

    /// As text.
    pub fn lines(&self) -> Vec<String> {
        let step = self.step.map(|step| format!(", at step {step}")).unwrap_or_default();
        let mut lines: Vec<_> =
            self.format.iter().map(|format| format!("{}{step}", title(*format))).collect();
        for node in &self.nodes {
            lines.extend(node.host.iter().map(|host| format!("Of {host}:")));
            let titles: &[&str] = if self.step.is_some() {
                &["metric", "value"]
            } else {
                &["metric", "steps", "first", "last"]
            };
            let mut rows = vec![titles.iter().map(|&title| title.into()).collect()];
            let origin = node
                .metrics
                .iter()
                .position(|metric| metric.kind == Kind::Result && !metric.first.0.is_finite());
            rows.extend(
                node.metrics
                    .iter()
                    .enumerate()
                    .map(|(index, metric)| self.cells(metric, origin == Some(index))),
            );
            lines.extend(table(&rows).into_iter().map(|row| format!("  {row}")));
            lines.extend(node.steps.iter().map(|steps| format!("  The steps are {steps}.")));
            list_settings(&node.config, "  ", &mut lines);
            lines.extend(node.notes.iter().map(|note| format!("  Not read: {note}")));
        }
        lines.extend(self.error.iter().map(|error| format!("INCOMPLETE: {error}")));
        lines
    }

    fn cells(&self, metric: &Metric, is_origin: bool) -> Vec<String> {
        let mut cells = vec![metric.name.clone()];
        if self.step.is_some() {
            cells.push(
                metric.hashes.as_ref().map_or_else(|| metric.first.to_string(), |[first, _]| first.clone()),
            );
            cells.extend(is_origin.then(|| "<-- the first that is not finite".into()));
            return cells;
        }
        let span = metric.first_step.zip(metric.last_step);
        cells.push(span.map_or("mean".into(), |(first, last)| format!("{first}-{last} ({})", metric.count)));
        cells.extend(
            metric.hashes.clone().unwrap_or([metric.first, metric.last].map(|value| format!("{value:.7}"))),
        );
        cells.extend(match metric.kind {
            Kind::Cost => Some("not compared".into()),
            _ => metric.first_non_finite_step.map(|step| format!("not finite at step {step}")),
        });
        cells
    }
}

fn title(format: Format) -> &'static str {
    match format {
        Format::Samerun => "A samerun log",
        Format::Superbench => "SuperBench results",
        Format::SuperbenchConsole => "SuperBench console output",
        Format::Megatron => "Megatron-LM golden values",
        Format::Torchtitan => "A torchtitan loss file",
        Format::HuggingFace => "A Hugging Face trainer state",
        Format::Tensorboard => "TensorBoard events",
        Format::Piranha => "Piranha debug output",
        Format::Console => "Console output",
        Format::Mlflow => "Metrics of MLflow",
        Format::Wandb => "A run of Weights & Biases",
        Format::Table => "A table of metrics",
    }
}
