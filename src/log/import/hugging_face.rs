//! The `trainer_state.json` of Hugging Face's `Trainer`.

use anyhow::Result;

use super::rows::Rows;
use super::{Format, Scalars, json};
use crate::log::Settings;

const SETTINGS: [&str; 3] = ["max_steps", "num_train_epochs", "train_batch_size"];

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
