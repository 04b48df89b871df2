//! `samerun models`

use anyhow::Result;
use serde_json::json;

use crate::report::Document;
use crate::report::overview::table;
use crate::train::{Config, memory_needed, preset_names};

pub fn run() -> Result<Document> {
    let mut rows = vec![["model", "parameters", "memory", "batch", "optimizer"].map(String::from).to_vec()];
    let mut models = Vec::new();
    for name in preset_names() {
        let config = Config::for_model(name)?;
        let (parameters, memory) = (config.parameter_count()?, memory_needed(&config)?);
        let batch = format!(
            "{}{}",
            config.batch_size,
            config.seq_len.map(|length| format!(" × {length}")).unwrap_or_default()
        );
        let optimizer = format!("{:?}", config.optimizer).to_lowercase();
        rows.push(vec![
            name.into(),
            scaled(parameters, ["k", "M", "B"]),
            scaled(memory, ["kB", "MB", "GB"]),
            batch,
            optimizer,
        ]);
        models.push(json!({
            "name": name,
            "family": config.model_config["model_type"],
            "parameters": parameters as u64,
            "memory_bytes": memory as u64,
            "batch_size": config.batch_size,
            "seq_len": config.seq_len,
            "optimizer": config.optimizer,
        }));
    }
    Ok(Document::listing(table(&rows), &json!({"models": models}), true))
}

fn scaled(number: f64, units: [&str; 3]) -> String {
    let power = (number.log10() as usize / 3).clamp(1, 3);
    format!("{:6.1} {}", number / 1e3f64.powi(power as i32), units[power - 1])
}
