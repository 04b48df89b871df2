//! Follows a checked run for the HTML page. It has no say in the verdict.

use crate::compare::{CauseKind, Findings};
use crate::log::{Number, Phase, Role, Step};
use crate::trace::{Chart, Layer, Layers, Trace};

const LOSS: &str = "Loss";
const GRADIENT: &str = "Largest gradient";
const UPDATE: &str = "Size of the update";
const PARAMETER: &str = "Largest parameter";
const NON_FINITE: &str = "NaN and infinite values";

pub struct Tracer {
    charts: [Chart; 5],
    heat: Chart,
    layers: Layers,
    previous_peaks: Vec<f64>,
}

impl Tracer {
    pub fn new() -> Self {
        Self {
            charts: [LOSS, GRADIENT, UPDATE, PARAMETER, NON_FINITE]
                .map(|title| Chart::new(title, title == GRADIENT)),
            heat: Chart::new("Leaps: how far each group's largest gradient is above its recent peak", true),
            layers: Layers::default(),
            previous_peaks: Vec::new(),
        }
    }

    pub fn step(&mut self, step: &Step, is_onset: bool) {
        let peak = |role| Some(step.roles[step.find_role(&role)?].fingerprint.values.max_abs());
        let non_finite = step.roles.iter().map(|role| role.fingerprint.values.non_finite() as f64).sum();
        let values = [
            step.loss.map(|loss| loss.0),
            peak(Role::Gradient),
            step.metric("update_norm"),
            peak(Role::Parameter),
            Some(non_finite),
        ];
        for (chart, value) in self.charts.iter_mut().zip(values) {
            value.into_iter().for_each(|value| chart.push("run", step.number, value));
        }
        for (index, (group, value)) in step.group_metrics("max_abs").enumerate() {
            self.previous_peaks.resize(self.previous_peaks.len().max(index + 1), value);
            let peak = &mut self.previous_peaks[index];
            let is_finite = step.metric(&format!("group:{group}:nonfinite")).is_none_or(|count| count == 0.0);
            // Ordinary noise stays below twice the peak.
            let leap = if value > 2.0 * *peak && *peak > 0.0 { value / *peak - 1.0 } else { 0.0 };
            self.heat.push(group, step.number, if is_finite { leap } else { f64::INFINITY });
            *peak = value.max(0.98 * *peak);
        }
        if is_onset {
            self.layers = layers(step);
        }
    }

    /// The chart that raised the alarm comes first.
    pub fn finish(self, findings: &Findings) -> Trace {
        let alarm =
            findings.first.as_ref().zip(findings.cause.as_ref()).map(|(first, cause)| match first.phase {
                _ if cause.kind == CauseKind::NonFinite => NON_FINITE,
                Some(Phase::Loss) => LOSS,
                Some(Phase::Optimizer) if first.group.as_deref() == Some("all") => UPDATE,
                Some(Phase::Optimizer)
                    if first.tensor.as_ref().is_some_and(|name| !name.ends_with(".grad")) =>
                {
                    PARAMETER
                }
                _ => GRADIENT,
            });
        let mut charts = self.charts.to_vec();
        charts.iter_mut().for_each(|chart| chart.raised_the_alarm = alarm == Some(&chart.title));
        charts.retain(|chart| chart.title != NON_FINITE || chart.raised_the_alarm);
        charts.sort_by_key(|chart| !chart.raised_the_alarm);
        Trace { charts, heat: self.heat, layers: self.layers }
    }
}

/// Empty unless it is a check step.
fn layers(step: &Step) -> Layers {
    let tensors = step.layout.slots.iter().zip(step.detail.iter().flatten()).enumerate();
    let rows = tensors.map(|(index, (slot, fingerprint))| {
        let values = &fingerprint.values;
        let statistics = [values.min, values.mean(step.value_count(index)), values.max];
        let shown =
            |value| if values.min <= values.max { format!("{:.4}", Number(value)) } else { "-".into() };
        Layer {
            phase: Some(slot.phase),
            microbatch: slot.microbatch,
            name: slot.name.clone(),
            cells: statistics.map(shown).into_iter().chain([values.non_finite().to_string()]).collect(),
            stands_out: values.non_finite() > 0,
        }
    });
    Layers { columns: vec!["Min", "Mean", "Max", "Not finite"], rows: rows.collect() }
}
