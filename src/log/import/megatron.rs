//! Megatron-LM's golden values: each metric has `values` by step, or in old files a list and its interval.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use serde_json::Value;

use super::cell::{self, Reading};
use super::{Format, Scalars, Series, Unread, names};
use crate::log::Settings;

/// Its tests save `round(value, 5)`.
const DECIMALS: i32 = 5;

pub fn recognises(metrics: &Settings) -> bool {
    metrics.values().any(|metric| metric.get("values").is_some() && metric.get("start_step").is_some())
}

pub fn read(metrics: &Settings) -> Result<Vec<Scalars>> {
    let mut scalars = Scalars::new(Format::Megatron);
    for (name, metric) in metrics {
        let number = |field: &str| metric.get(field).and_then(Value::as_str).and_then(cell::step);
        let listed_step =
            |index: u64| number("start_step")?.checked_add(index.checked_mul(number("step_interval")?)?);
        let values: Vec<_> = match metric.get("values") {
            Some(Value::Object(values)) => {
                values.iter().map(|(step, value)| (cell::step(step), value)).collect()
            }
            Some(Value::Array(values)) => (0..).map(listed_step).zip(values).collect(),
            _ => Vec::new(),
        };
        for (position, (step, value)) in (1..).zip(values) {
            let point =
                step.filter(|&step| step < super::UNDATED).zip(value.as_str().and_then(Reading::parse));
            let (step, reading) = point
                .with_context(|| format!("value {position} of {name} is no step with a number; mend it"))?;
            scalars.add(name, step, reading)?;
        }
    }
    // A file with more places anywhere was not rounded.
    if scalars.series.iter().all(|series| series.precision.decimals <= DECIMALS) {
        scalars.series.iter_mut().for_each(|series| series.fixed_decimals = Some(DECIMALS));
    }
    drop_steps_not_run(&mut scalars);
    drop_padding(&mut scalars);
    Ok(vec![scalars.finish()])
}

/// A resumed leg has "nan" in every metric up to its first step. A run that went NaN does not come back.
fn drop_steps_not_run(scalars: &mut Scalars) {
    let numbers =
        scalars.series.iter().flat_map(|series| series.points.iter()).filter(|point| !point.value.is_nan());
    let Some(first) = numbers.map(|point| point.step).min() else { return };
    let count = |scalars: &Scalars| scalars.series.iter().map(|series| series.points.len()).sum::<usize>();
    let before = count(scalars);
    scalars.series.iter_mut().for_each(|series| series.points.retain(|point| point.step >= first));
    if count(scalars) < before {
        scalars.leave_out(Unread::StepsNotRun { before: first });
    }
}

/// In a run that went NaN, the counts and the timings are still numbers. If they too are "nan", the step was not logged.
fn drop_padding(scalars: &mut Scalars) {
    let steps = |series: &Series, is_nan: bool| -> Vec<u64> {
        series.points.iter().filter(|point| point.value.is_nan() == is_nan).map(|point| point.step).collect()
    };
    let logged: BTreeSet<_> = scalars.series.iter().flat_map(|series| steps(series, false)).collect();
    let counts = scalars.series.iter().filter(|series| !names::is_score(&series.name));
    let padded: BTreeSet<_> =
        counts.flat_map(|series| steps(series, true)).filter(|step| !logged.contains(step)).collect();
    if let Some(&first) = padded.first().filter(|_| !logged.is_empty()) {
        scalars
            .series
            .iter_mut()
            .for_each(|series| series.points.retain(|point| !padded.contains(&point.step)));
        scalars.leave_out(Unread::PaddedSteps { first });
    }
}
