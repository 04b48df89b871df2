//! One step, tensor by tensor.

use anyhow::{Result, bail};
use serde::Serialize;

use super::{list_settings, table};
use crate::fingerprint::Dtype;
use crate::health::Origins;
use crate::log::{Microbatch, Number, Phase, Reader, Role, Settings, Shape, Step};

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

    pub fn in_phase(mut self, phase: Option<Phase>) -> Self {
        self.tensors.retain(|row| phase.is_none_or(|phase| row.phase == phase));
        self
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
