//! The `trainer_state.json` of Hugging Face's `Trainer`.

use anyhow::Result;

use super::rows::Rows;
use super::{Format, ImportFailure, Point, Scalars, Series, json, names};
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
    // A policy's loss can really be 0, and then its gradient is neither 0 nor NaN.
    let mut norms = log.series.iter().filter(|series| names::is_gradient_norm(&series.name)).peekable();
    let is_zero = |series: &Series| series.points.iter().all(|point| point.value == 0.0);
    let ends_with_gradient =
        norms.peek().and_then(|norm| norm.points.last()).is_some_and(|last| last.value.is_normal());
    let has_gradient = norms.any(|norm| !is_zero(norm));
    let loss = &mut log.series[loss];
    if is_zero(loss) && !has_gradient {
        log.failure.get_or_insert_with(|| ImportFailure::OnlyZeros(loss.name.clone()).into());
    }
    if !ends_with_gradient {
        unmask_last_zeros(loss);
    }
}

/// A real loss nears 0 first, or has both signs.
fn unmask_last_zeros(loss: &mut Series) {
    let last_number = loss.points.iter().filter(|point| point.value != 0.0).last();
    if let Some(last) = last_number.filter(|last| last.value > FAR_FROM_ZERO)
        && loss.points.iter().all(|point| point.value >= 0.0)
    {
        let unmasked = |point: Point| match point.step > last.step {
            true => Point { value: f64::NAN, ..point },
            false => point,
        };
        loss.points = loss.points.iter().map(unmasked).collect();
    }
}
