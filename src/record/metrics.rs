//! A step's metrics, overall and for each group. `docs/metrics.md` defines them.

use std::collections::BTreeMap;

use anyhow::Result;

use crate::fingerprint::{Change, Observation, Outcome, Values};
use crate::log::{Number, Role, Slot};

const QUANTILES: usize = 8;

pub struct Metrics {
    has_history: bool,
    /// What the gradients still carry of a loss scale.
    pub gradient_scale: f64,
    groups: BTreeMap<String, Totals>,
    gradient_norms: Vec<f64>,
    largest_update_norm: f64,
    previous_loss: Option<f64>,
    previous_gradient_norm: f64,
}

#[derive(Clone, Copy, Default)]
struct Totals {
    gradient: Values,
    gradient_count: u64,
    gradient_sums: Change,
    parameter: Values,
    update: Change,
}

impl Metrics {
    pub fn new(has_history: bool) -> Self {
        Self {
            has_history,
            gradient_scale: 1.0,
            groups: BTreeMap::new(),
            gradient_norms: Vec::new(),
            largest_update_norm: 0.0,
            previous_loss: None,
            previous_gradient_norm: 0.0,
        }
    }

    /// Takes a parameter, or its gradient.
    pub fn add(&mut self, slot: &Slot, observation: &Observation) -> Result<()> {
        let Outcome { fingerprint, change } = observation.outcome()?;
        let mut totals = Totals::default();
        if slot.role == Role::Parameter {
            self.largest_update_norm = self.largest_update_norm.max(change.squares.sqrt());
            (totals.parameter, totals.update) = (fingerprint.values, *change);
        } else {
            self.gradient_norms.push(fingerprint.norm() / self.gradient_scale);
            (totals.gradient, totals.gradient_sums) = (fingerprint.values, *change);
            totals.gradient_count = slot.value_count(observation.shape());
        }
        self.groups.entry(slot.group.clone()).or_default().add(&totals);
        Ok(())
    }

    pub fn finish_step(&mut self, loss: Option<f64>, given: Vec<(String, f64)>) -> Vec<(String, Number)> {
        let groups = std::mem::take(&mut self.groups);
        let mut all = Totals::default();
        groups.values().for_each(|totals| all.add(totals));
        let has_history = self.has_history;
        let mut metrics =
            if has_history && all.gradient_count > 0 { self.overall(&all, loss) } else { Vec::new() };
        let named = groups.iter().map(|(group, totals)| (group.as_str(), totals)).chain([("all", &all)]);
        for (group, totals) in named.filter(|(_, totals)| totals.gradient_count > 0) {
            let own = totals.metrics(self.gradient_scale).into_iter().take(if has_history { 8 } else { 5 });
            metrics.extend(own.map(|(metric, value)| (format!("group:{group}:{metric}"), value)));
        }
        metrics.extend(given);
        self.gradient_norms.clear();
        (self.largest_update_norm, self.previous_loss, self.previous_gradient_norm) =
            (0.0, loss, all.gradient.norm());
        metrics.into_iter().map(|(name, value)| (name, Number::rounded(value))).collect()
    }

    fn overall(&mut self, all: &Totals, loss: Option<f64>) -> Vec<(String, f64)> {
        let [mean, var, max_abs, norm, nonfinite, update_norm, sign_flip, ratio] =
            all.metrics(self.gradient_scale).map(|(_, value)| value);
        let count = all.finite_gradients();
        let norms = all.gradient.norm() * self.previous_gradient_norm;
        self.gradient_norms.sort_by(f64::total_cmp);
        let quantile = |index: usize| {
            self.gradient_norms
                [(index * (self.gradient_norms.len() - 1) + QUANTILES / 2 - 1) / (QUANTILES - 1)]
        };
        let of_loss =
            loss.map(|loss| [("loss", loss), ("loss_delta", loss - self.previous_loss.unwrap_or(loss))]);
        let others = [
            ("grad_norm", norm),
            ("update_norm", update_norm),
            ("param_norm", all.parameter.norm()),
            ("grad_max_abs", max_abs),
            ("update_max_abs", all.update.max_abs),
            ("param_max_abs", all.parameter.max_abs()),
            ("nonfinite_grad", nonfinite),
            ("nonfinite_param", all.parameter.non_finite() as f64),
            ("sign_flip_rate", sign_flip),
            ("cos_grad_prev", if norms > 0.0 { all.gradient_sums.dot / norms } else { 0.0 }),
            ("update_param_ratio", ratio),
            ("grad_mean", mean),
            ("grad_var", var),
            ("grad_absmean", all.gradient_sums.magnitudes / count / self.gradient_scale),
            ("grad_rms", norm / count.sqrt()),
            ("grad_norm_tensor_max", quantile(QUANTILES - 1)),
            ("grad_norm_tensor_min", quantile(0)),
            ("update_norm_tensor_max", self.largest_update_norm),
        ];
        let mut metrics: Vec<_> = of_loss
            .into_iter()
            .flatten()
            .chain(others)
            .map(|(name, value)| (name.to_owned(), value))
            .collect();
        for (name, histogram) in
            [("hist_grad", all.gradient_sums.histogram), ("hist_update", all.update.histogram)]
        {
            metrics.extend((0..).zip(histogram).map(|(bin, count)| (format!("{name}:{bin}"), count as f64)));
        }
        metrics.extend((0..QUANTILES).map(|index| (format!("qnorm:{index}"), quantile(index))));
        metrics
    }
}

impl Totals {
    fn add(&mut self, other: &Self) {
        self.gradient.add(&other.gradient);
        self.gradient_count += other.gradient_count;
        self.gradient_sums.add(&other.gradient_sums);
        self.parameter.add(&other.parameter);
        self.update.add(&other.update);
    }

    fn finite_gradients(&self) -> f64 {
        (self.gradient_count - self.gradient.non_finite()) as f64
    }

    /// The last three need a history.
    fn metrics(&self, scale: f64) -> [(&'static str, f64); 8] {
        let (mean, norm) = (self.gradient.mean(self.gradient_count) / scale, self.gradient.norm() / scale);
        let update_norm = self.update.squares.sqrt();
        [
            ("mean", mean),
            ("var", (norm * norm / self.finite_gradients() - mean * mean).max(0.0)),
            ("max_abs", self.gradient.max_abs() / scale),
            ("grad_l2", norm),
            ("nonfinite", self.gradient.non_finite() as f64),
            ("update_l2", update_norm),
            ("sign_flip", self.gradient_sums.sign_flips as f64 / self.gradient_count as f64),
            ("upd_param_ratio", update_norm / self.parameter.norm()),
        ]
    }
}
