//! A step's metrics, for each group and for all parameters. `docs/log-format.md` defines them.

use std::collections::BTreeMap;

use super::TensorView;
use super::history::History;
use crate::fingerprint::{Fingerprint, Values};
use crate::log::Number;

pub struct Metrics {
    /// Of gradients and of parameters.
    histories: Option<[History; 2]>,
    groups: BTreeMap<String, Totals>,
    /// What the gradients still carry of a loss scale.
    pub gradient_scale: f64,
}

#[derive(Clone, Copy, Default)]
struct Totals {
    gradient: Values,
    gradient_count: u64,
    sign_flips: u64,
    parameter_squares: f64,
    update_squares: f64,
}

impl Metrics {
    pub fn new(keep_history: bool) -> Self {
        Self { histories: keep_history.then(Default::default), groups: BTreeMap::new(), gradient_scale: 1.0 }
    }

    pub fn add_gradient(&mut self, name: &str, group: &str, tensor: TensorView, fingerprint: &Fingerprint) {
        let change = self.histories.as_mut().and_then(|[gradients, _]| gradients.replace(name, tensor));
        self.groups.entry(group.into()).or_default().add(&Totals {
            gradient: fingerprint.values,
            gradient_count: (tensor.bytes.len() / tensor.dtype.real().size()) as u64,
            sign_flips: change.unwrap_or_default().sign_flips,
            ..Totals::default()
        });
    }

    /// Without a group, the parameter is only remembered, as the start of the first update.
    pub fn add_parameter(
        &mut self,
        name: &str,
        group: Option<&str>,
        tensor: TensorView,
        fingerprint: &Fingerprint,
    ) {
        let change = self.histories.as_mut().and_then(|[_, parameters]| parameters.replace(name, tensor));
        if let Some(group) = group {
            self.groups.entry(group.into()).or_default().add(&Totals {
                parameter_squares: fingerprint.norm().powi(2),
                update_squares: change.unwrap_or_default().squared_distance,
                ..Totals::default()
            });
        }
    }

    pub fn finish_step(&mut self) -> Vec<(String, Number)> {
        let groups = std::mem::take(&mut self.groups);
        let mut all = Totals::default();
        groups.values().for_each(|totals| all.add(totals));
        let named = groups.iter().map(|(group, totals)| (group.as_str(), totals)).chain([("all", &all)]);
        let mut metrics = Vec::new();
        for (group, totals) in named.filter(|(_, totals)| totals.gradient_count > 0) {
            for (metric, value) in totals.metrics(self.histories.is_some(), self.gradient_scale) {
                metrics.push((format!("group:{group}:{metric}"), Number::rounded(value)));
            }
        }
        metrics
    }
}

impl Totals {
    fn add(&mut self, other: &Self) {
        self.gradient.add(&other.gradient);
        self.gradient_count += other.gradient_count;
        self.sign_flips += other.sign_flips;
        self.parameter_squares += other.parameter_squares;
        self.update_squares += other.update_squares;
    }

    fn metrics(&self, has_history: bool, scale: f64) -> Vec<(&'static str, f64)> {
        let gradient = &self.gradient;
        let mean = gradient.mean(self.gradient_count);
        let mean_square = gradient.norm().powi(2) / (self.gradient_count - gradient.non_finite()) as f64;
        let mut metrics = vec![
            ("mean", mean / scale),
            ("var", (mean_square - mean * mean).max(0.0) / (scale * scale)),
            ("max_abs", gradient.max_abs() / scale),
            ("grad_l2", gradient.norm() / scale),
            ("nonfinite", gradient.non_finite() as f64),
        ];
        if has_history {
            metrics.extend([
                ("update_l2", self.update_squares.sqrt()),
                ("sign_flip", self.sign_flips as f64 / self.gradient_count as f64),
                ("upd_param_ratio", (self.update_squares / self.parameter_squares).sqrt()),
            ]);
        }
        metrics
    }
}
