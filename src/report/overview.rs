//! What `show` prints: a whole log in brief, or one step tensor by tensor.

use anyhow::{Result, bail};
use serde::Serialize;
use serde_json::Value;

use crate::fingerprint::Dtype;
use crate::health::Origins;
use crate::log::{Header, Microbatch, Number, Phase, Reader, Role, Settings, Shape, Step};

const MOST_CHECK_STEPS: usize = 12;

/// A whole log in brief.
#[derive(Serialize)]
pub struct LogOverview {
    header: Header,
    first_step: Option<u64>,
    last_step: Option<u64>,
    first_loss: Option<Number>,
    last_loss: Option<Number>,
    first_non_finite_step: Option<u64>,
    /// The first few.
    check_steps: Vec<u64>,
    check_step_count: u64,
    tensors_per_step: usize,
    notes: Vec<String>,
    /// Why the log ends early, if it does.
    pub error: Option<String>,
}

impl LogOverview {
    /// Reads as far as the log is good.
    pub fn read(mut reader: Reader) -> Self {
        let mut overview = Self {
            header: reader.header().clone(),
            first_step: None,
            last_step: None,
            first_loss: None,
            last_loss: None,
            first_non_finite_step: None,
            check_steps: Vec::new(),
            check_step_count: 0,
            tensors_per_step: 0,
            notes: Vec::new(),
            error: None,
        };
        while let Some(step) = reader.next_step().transpose() {
            match step {
                Ok(step) => overview.add(&step),
                Err(error) => overview.error = Some(format!("{error:#}")),
            }
        }
        Self { notes: reader.notes().into(), ..overview }
    }

    fn add(&mut self, step: &Step) {
        self.first_step.get_or_insert(step.number);
        self.last_step = Some(step.number);
        self.first_loss = self.first_loss.or(step.loss);
        self.last_loss = step.loss.or(self.last_loss);
        self.first_non_finite_step =
            self.first_non_finite_step.or(step.has_non_finite().then_some(step.number));
        self.tensors_per_step = step.tags.len();
        if step.detail.is_some() {
            self.check_step_count += 1;
            self.check_steps.extend((self.check_steps.len() < MOST_CHECK_STEPS).then_some(step.number));
        }
    }

    /// As text.
    pub fn lines(&self) -> Vec<String> {
        let header = &self.header;
        let host = header.host.as_ref().map(|host| format!(" on {host}")).unwrap_or_default();
        let mut lines =
            vec![format!("A log of samerun {}, written by {}{host}", header.source, header.producer)];
        lines.push(match self.first_step.zip(self.last_step) {
            Some((first, last)) => {
                format!("  Steps {first}-{last}, {} tensors in the last", self.tensors_per_step)
            }
            None => "  No steps".into(),
        });
        lines.extend(
            self.first_loss.zip(self.last_loss).map(|(first, last)| format!("  Loss {first:.6} → {last:.6}")),
        );
        let listed: Vec<_> = self.check_steps.iter().map(u64::to_string).collect();
        let unlisted = self.check_step_count - listed.len() as u64;
        lines.push(format!(
            "  Check steps: {}{}",
            listed.join(", "),
            if unlisted > 0 { format!(" and {unlisted} more") } else { String::new() }
        ));
        lines
            .extend(self.first_non_finite_step.map(|step| format!("  First NaN or infinity at step {step}")));
        lines.extend(header.injected.iter().map(|fault| format!("  Injected on purpose: {fault}")));
        lines.extend(self.notes.iter().map(|note| format!("  Not recorded: {note}")));
        for (title, settings) in [("Configuration", &header.config), ("Environment", &header.environment)] {
            lines.push(format!("{title}:"));
            list_settings(settings, "  ", &mut lines);
        }
        lines.extend(self.error.iter().map(|error| format!("INCOMPLETE: {error}")));
        lines
    }
}

fn list_settings(settings: &Settings, indent: &str, lines: &mut Vec<String>) {
    for (name, value) in settings {
        match value {
            Value::Null => {}
            Value::Array(items) if items.is_empty() => {}
            Value::Object(inner) => {
                lines.push(format!("{indent}{name}:"));
                list_settings(inner, &format!("{indent}  "), lines);
            }
            Value::String(text) => lines.push(format!("{indent}{name}: {text}")),
            other => lines.push(format!("{indent}{name}: {other}")),
        }
    }
}

/// One step, tensor by tensor.
#[derive(Serialize)]
pub struct StepOverview {
    step: u64,
    is_check_step: bool,
    loss: Option<Number>,
    microbatches: Vec<Microbatch>,
    hyperparameters: Settings,
    metrics: Settings,
    tensors: Vec<TensorRow>,
}

#[derive(Serialize)]
struct TensorRow {
    name: String,
    phase: Phase,
    role: Role,
    microbatch: Option<u32>,
    group: String,
    dtype: Dtype,
    shape: Shape,
    tag: String,
    /// Whether the step's non-finite values begin here.
    is_origin: bool,
    /// Known on check steps.
    statistics: Option<Statistics>,
}

#[derive(Serialize)]
struct Statistics {
    digest: String,
    min: Number,
    mean: Number,
    max: Number,
    l2: Number,
    nan: u64,
    infinite: u64,
}

impl StepOverview {
    /// Reads as far as step `number`.
    pub fn read(mut reader: Reader, number: u64) -> Result<Self> {
        let mut span: Option<[u64; 2]> = None;
        let mut origins = Origins::default();
        while let Some(step) = reader.next_step()? {
            let origin = origins.origin(&step);
            if step.number == number {
                return Ok(Self::new(&step, origin));
            }
            span.get_or_insert([step.number; 2])[1] = step.number;
        }
        let span = span.map_or("no steps".into(), |[first, last]| format!("steps {first} to {last}"));
        bail!("{} has no step {number}: it holds {span}", reader.name())
    }

    fn new(step: &Step, origin: Option<usize>) -> Self {
        let layout = &step.layout;
        let row = |(index, slot): (usize, &crate::log::Slot)| TensorRow {
            name: slot.name.clone(),
            phase: slot.phase,
            role: slot.role.clone(),
            microbatch: slot.microbatch,
            group: slot.group.clone(),
            dtype: slot.dtype,
            shape: step.shapes[index].clone(),
            tag: format!("{:06x}", step.tags[index]),
            is_origin: origin == Some(index),
            statistics: step.detail.as_ref().map(|detail| {
                let values = &detail[index].values;
                Statistics {
                    digest: format!("{:016x}", detail[index].digest()),
                    min: Number(values.min),
                    mean: Number(values.mean(step.value_count(index))),
                    max: Number(values.max),
                    l2: Number(values.norm()),
                    nan: values.nan,
                    infinite: values.infinite,
                }
            }),
        };
        Self {
            step: step.number,
            is_check_step: step.detail.is_some(),
            loss: step.loss,
            microbatches: step.microbatches.clone(),
            hyperparameters: layout
                .settings
                .iter()
                .cloned()
                .zip(step.settings.iter().map(|value| value.as_str().into()))
                .collect(),
            metrics: layout
                .metrics
                .iter()
                .cloned()
                .zip(step.metrics.iter().map(|value| serde_json::json!(value)))
                .collect(),
            tensors: layout.slots.iter().enumerate().map(row).collect(),
        }
    }

    /// As text.
    pub fn lines(&self) -> Vec<String> {
        let loss = self.loss.map(|loss| format!(", loss {loss:.7}")).unwrap_or_default();
        let mut lines = vec![format!("Step {}{loss}", self.step)];
        list_settings(&self.hyperparameters, "  ", &mut lines);

        let titles = ["phase", "tensor", "dtype and shape", "tag", "min", "mean", "max", "L2", ""];
        let mut rows = vec![
            titles[..if self.is_check_step { 9 } else { 4 }].iter().map(|&title| title.into()).collect(),
        ];
        rows.extend(self.tensors.iter().map(TensorRow::cells));
        lines.push(String::new());
        lines.extend(table(&rows));
        if !self.metrics.is_empty() {
            lines.push(String::new());
            lines.extend(table(&self.metric_rows()));
        }
        if !self.is_check_step {
            lines.push(String::new());
            lines.push(format!("This is no check step, so its tensors have only tags. For their statistics, run with --check-step {}.", self.step));
        }
        lines
    }

    /// One row per group, one column per metric.
    fn metric_rows(&self) -> Vec<Vec<String>> {
        let mut rows = vec![vec!["group".to_owned()]];
        for (name, value) in &self.metrics {
            let Some((group, metric)) = name.strip_prefix("group:").and_then(|rest| rest.rsplit_once(':'))
            else {
                continue;
            };
            if rows.len() == 1 || rows[rows.len() - 1][0] != group {
                rows.push(vec![group.into()]);
            }
            if rows.len() == 2 {
                rows[0].push(metric.into());
            }
            let cell = value.as_f64().map_or_else(
                || value.as_str().unwrap_or_default().into(),
                |value| format!("{:.4}", Number(value)),
            );
            rows.last_mut().into_iter().for_each(|row| row.push(cell.clone()));
        }
        rows
    }
}

impl TensorRow {
    fn cells(&self) -> Vec<String> {
        let microbatch =
            self.microbatch.filter(|&microbatch| microbatch > 0).map(|microbatch| format!(" {microbatch}"));
        let phase = format!("{}{}", self.phase, microbatch.unwrap_or_default());
        let mut cells =
            vec![phase, self.name.clone(), format!("{}{:?}", self.dtype, self.shape), self.tag.clone()];
        if let Some(Statistics { min, mean, max, l2, nan, infinite, .. }) = &self.statistics {
            let has_finite = min.0 <= max.0;
            cells.extend(
                [min, mean, max, l2].map(|value| if has_finite { format!("{value:.4}") } else { "-".into() }),
            );
            cells.extend((*nan > 0 || *infinite > 0).then(|| format!("{nan} NaN, {infinite} infinite")));
        }
        cells.extend(self.is_origin.then(|| "<-- non-finite values begin here".into()));
        cells
    }
}

/// Left-aligned columns.
pub fn table(rows: &[Vec<String>]) -> Vec<String> {
    let mut widths = vec![0; rows.iter().map(Vec::len).max().unwrap_or(0)];
    for row in rows {
        for (width, cell) in widths.iter_mut().zip(row) {
            *width = cell.chars().count().clamp(*width, 200);
        }
    }
    let line =
        |row: &Vec<String>| row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
    rows.iter().map(line).collect()
}
