//! Follows a checked run for the HTML page. It has no say in the verdict.

use crate::log::{Role, Step};
use crate::trace::{Chart, Content, Label, Layer, Subject, Trace};
use crate::verdict::{Detail, Finding, Side, SpikeSubject};

pub struct Tracer {
    charts: [Chart; 5],
    heat: Chart,
    layers: Vec<Layer>,
    previous_peaks: Vec<f64>,
}

impl Tracer {
    pub fn new() -> Self {
        Self {
            charts: [
                Subject::Loss,
                Subject::LargestGradient,
                Subject::UpdateSize,
                Subject::LargestParameter,
                Subject::NonFiniteValues,
            ]
            .map(Chart::new),
            heat: Chart::new(Subject::GradientLeaps),
            layers: Vec::new(),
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
            if let Some(value) = value {
                chart.push(Label::Side(Side::Run), step.number, value);
            }
        }
        for (index, (group, value)) in step.group_metrics("max_abs").enumerate() {
            self.previous_peaks.resize(self.previous_peaks.len().max(index + 1), value);
            let peak = &mut self.previous_peaks[index];
            let is_finite = step.metric(&format!("group:{group}:nonfinite")).is_none_or(|count| count == 0.0);
            // Ordinary noise stays below twice the peak.
            let leap = if value > 2.0 * *peak && *peak > 0.0 { value / *peak - 1.0 } else { 0.0 };
            self.heat.push(
                Label::Name(group.into()),
                step.number,
                if is_finite { leap } else { f64::INFINITY },
            );
            *peak = value.max(0.98 * *peak);
        }
        if is_onset {
            self.layers = layers(step);
        }
    }

    /// The chart that raised the alarm comes first.
    pub fn finish(self, fault: Option<&Finding>) -> Trace {
        let alarm = fault.map(|fault| match &fault.location.detail {
            Detail::NonFiniteValues { .. } => Subject::NonFiniteValues,
            Detail::LossShift(_) => Subject::Loss,
            Detail::UpdateJump(_) => Subject::UpdateSize,
            Detail::Spike(spike) if spike.subject == SpikeSubject::Parameters => Subject::LargestParameter,
            _ => Subject::LargestGradient,
        });
        let mut charts = self.charts.to_vec();
        for chart in &mut charts {
            chart.raised_the_alarm = alarm.as_ref() == Some(&chart.subject);
        }
        charts.retain(|chart| chart.subject != Subject::NonFiniteValues || chart.raised_the_alarm);
        charts.sort_by_key(|chart| !chart.raised_the_alarm);
        Trace { charts, heat: Some(self.heat), layers: self.layers }
    }
}

/// Only a check step has the statistics of single tensors.
fn layers(step: &Step) -> Vec<Layer> {
    let tensors = step.layout.slots.iter().zip(step.detail.iter().flatten()).enumerate();
    let rows = tensors.map(|(index, (slot, fingerprint))| {
        let values = &fingerprint.values;
        let finite = (values.min <= values.max)
            .then(|| [values.min, values.mean(step.value_count(index)), values.max]);
        Layer {
            phase: Some(slot.phase),
            microbatch: slot.microbatch,
            name: slot.name.clone(),
            content: Content::Statistics { finite, non_finite: values.non_finite() },
            stands_out: values.non_finite() > 0,
        }
    });
    rows.collect()
}
