//! The `trainer_state.json` of Hugging Face's `Trainer`.

use anyhow::Result;

use super::rows::Rows;
use super::{Format, ImportFailure, Scalars, Series, json, names};
use crate::log::Settings;

const SETTINGS: [&str; 3] = ["max_steps", "num_train_epochs", "train_batch_size"];
const FAR_FROM_ZERO: f64 = 0.01;

pub fn recognises(state: &Settings) -> bool {
    state.get("log_history").is_some_and(|history| history.is_array())
}

pub fn read(state: Settings) -> Result<Vec<Scalars>> {
    let history = state["log_history"].as_array().map_or(&[][..], Vec::as_slice);
    let mut nodes = json::read_rows(json::entries(history), Rows::new(Format::HuggingFace, "step", "entry"))?;
    let setting = |name: &str| Some((name.into(), json::setting(state.get(name)?.as_str()?)));
    nodes.iter_mut().for_each(|node| node.config = SETTINGS.into_iter().filter_map(setting).collect());
    Ok(nodes)
}

/// The `Trainer` logs a loss that is NaN as 0, in its state, on the console and to every tracker.
pub fn unmask_nan(log: &mut Scalars) {
    let find = |name: String| log.series.iter().position(|series| series.name == name);
    let loss = ["", "train/"].into_iter().find_map(|prefix| {
        let is_of_trainer =
            log.format == Format::HuggingFace || find(format!("{prefix}learning_rate")).is_some();
        find(format!("{prefix}loss")).filter(|_| is_of_trainer)
    });
    let Some(loss) = loss else { return };
    let is_zero = |series: &Series| series.points.iter().all(|point| point.value == 0.0);
    // A policy's loss can be 0 throughout, and then its gradient tells how the run is doing.
    let has_gradient =
        log.series.iter().any(|series| names::is_gradient_norm(&series.name) && !is_zero(series));
    let loss = &mut log.series[loss];
    if is_zero(loss) && !has_gradient {
        log.failure.get_or_insert_with(|| ImportFailure::OnlyZeros(loss.name.clone()).into());
    }
    unmask_last_zeros(loss);
}

/// A real loss nears 0 first, or has both signs.
fn unmask_last_zeros(loss: &mut Series) {
    let first_zero = loss.points.iter().rposition(|point| point.value != 0.0).map_or(0, |last| last + 1);
    let (before, zeros) = loss.points.split_at_mut(first_zero);
    if !before.is_empty() && before.iter().all(|point| point.value > FAR_FROM_ZERO) {
        zeros.iter_mut().for_each(|point| point.value = f64::NAN);
    }
}
