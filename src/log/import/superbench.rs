//! SuperBench: summaries, baselines and full results, which hold only means, and console output, which has steps.

use std::collections::{HashMap, HashSet};
use std::sync::LazyLock;

use anyhow::{Context, Result};
use regex::Regex;
use serde_json::Value;

use super::cell::{self, Reading};
use super::json::{Record, setting};
use super::scalars::Nodes;
use super::{Format, Kind, Scalars, Series, UNDATED, lines, regex};
use crate::log::Settings;

static VALUE: LazyLock<Regex> = LazyLock::new(|| regex(r"(?i)\b(Loss|ActMean) at step ([0-9]+):[ \t]*(\S*)"));
static PROCESS: LazyLock<Regex> = LazyLock::new(|| regex(r" ([^ \[\]]+):([0-9]+)\]\["));
static MODEL: LazyLock<Regex> = LazyLock::new(|| regex(r"Model placement - model: ([^,]+),"));

pub fn recognises(record: &Settings) -> bool {
    let is_summary = |key: &String| key.contains("/return_code") || key.contains("/deterministic_");
    record.keys().any(is_summary) || full_result(record).is_some()
}

fn full_result(record: &Settings) -> Option<(&str, &Settings)> {
    record.get("return_code")?;
    record.get("name")?.as_str().zip(record.get("result")?.as_object())
}

pub fn read(records: impl Iterator<Item = Record>) -> Result<Vec<Scalars>> {
    let mut nodes = Vec::<Scalars>::new();
    for record in records {
        let (number, record) = record?;
        let is_full = full_result(&record).is_some();
        // A line of a summary is a node; full results are the benchmarks of one.
        let mut node = nodes.pop_if(|_| is_full).unwrap_or_else(|| Scalars::new(Format::Superbench));
        node.host = record.get("node").and_then(Value::as_str).map(String::from);
        for (name, value) in metrics(&record) {
            let texts = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
            for text in texts.iter().filter_map(Value::as_str).filter(|text| !cell::is_blank(text)) {
                add(&mut node, &name, text)
                    .with_context(|| format!("in the record that ends at line {number}"))?;
            }
        }
        nodes.push(node);
    }
    Ok(nodes.into_iter().map(Scalars::finish).collect())
}

/// Under the name `MODEL/METRIC`, which all three files can give, unless two benchmarks share that.
fn metrics(record: &Settings) -> Vec<(String, &Value)> {
    let keys: Vec<(String, &Value)> = match full_result(record) {
        Some((model, result)) => {
            result.iter().map(|(metric, value)| (format!("{model:.256}/{metric}"), value)).collect()
        }
        None => record
            .iter()
            .filter(|(key, _)| key.contains('/'))
            .map(|(key, value)| (key.clone(), value))
            .collect(),
    };
    let short = |key: &str| {
        let start = key.rmatch_indices('/').nth(1).map_or(0, |(slash, _)| slash + 1);
        key[start..].trim_end_matches("_rank0").to_owned()
    };
    let mut uses = HashMap::<String, usize>::new();
    keys.iter().for_each(|(key, _)| *uses.entry(short(key)).or_default() += 1);
    keys.into_iter()
        .map(|(key, value)| (if uses[&short(&key)] == 1 { short(&key) } else { key }, value))
        .collect()
}

fn add(node: &mut Scalars, name: &str, text: &str) -> Result<()> {
    let metric = name.rsplit('/').next().unwrap_or(name);
    let starts = |starts: &[&str]| starts.iter().any(|start| metric.starts_with(start));
    let kind = match () {
        _ if starts(&[
            "return_code",
            "deterministic_step",
            "deterministic_check_count",
            "deterministic_config_",
        ]) =>
        {
            Kind::Bookkeeping
        }
        _ if starts(&["deterministic_"]) => Kind::Result,
        // All that SuperBench measures besides is performance.
        _ => Kind::Cost,
    };
    let Some(reading) = Reading::parse(text) else {
        anyhow::ensure!(kind == Kind::Cost, "{name} is {text:.40}, which is no number; mend it");
        return Ok(());
    };
    if starts(&["deterministic_config_"]) {
        node.config.insert(name.into(), setting(text));
    }
    if starts(&["return_code"]) && reading.value != 0.0 {
        node.failure.get_or_insert_with(|| {
            super::ImportFailure::BenchmarkFailed { metric: name.into(), value: text.into() }.into()
        });
    }
    node.add(name, UNDATED, reading)?.kind = kind;
    Ok(())
}

/// Other scripts print `Loss at step` too, but not behind SuperBench's prefix or beside its other lines.
pub fn is_console(text: &str) -> bool {
    VALUE.is_match(text) && (PROCESS.is_match(text) || MODEL.is_match(text) || text.contains("ActMean"))
}

pub fn read_console(text: &str) -> Result<Option<Vec<Scalars>>> {
    if !is_console(text) {
        return Ok(None);
    }
    let models: HashSet<_> = MODEL.captures_iter(text).map(|found| found.extract::<1>().1[0]).collect();
    let (mut nodes, mut model_of) = (Nodes::new(Format::SuperbenchConsole), HashMap::new());
    let (mut seen, mut last, mut interleaves) = (HashSet::new(), HashMap::new(), false);
    for (number, line) in lines(text) {
        let process = PROCESS.captures(line).map(|found| found.extract::<2>().1);
        let host = process.map(|[host, _]| host);
        if let Some((_, [model])) = MODEL.captures(line).map(|found| found.extract()) {
            model_of.insert(process, model);
        }
        let Some((_, [metric, step, value])) = VALUE.captures(line).map(|found| found.extract()) else {
            continue;
        };
        let metric = if metric.eq_ignore_ascii_case("loss") { "Loss" } else { "ActMean" };
        let model = model_of.get(&process).filter(|_| models.len() > 1);
        let name = model.map_or(metric.into(), |model| format!("{model}/{metric}"));
        nodes.get(host).add(&name, cell::require_step(step, number)?, Reading::require(value, number)?)?;
        interleaves |= !seen.insert(process) & (last.insert(host, process) != Some(process));
    }
    let mut nodes = nodes.finish();
    // The ranks of one node print in any order.
    nodes
        .iter_mut()
        .flat_map(|node| &mut node.series)
        .filter(|_| interleaves)
        .for_each(Series::sort_within_steps);
    Ok(Some(nodes))
}
