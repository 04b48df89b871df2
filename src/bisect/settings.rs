//! Which of the settings in which two `train` logs differ cause their divergence?

use anyhow::Result;
use serde_json::Value;

use super::reruns::{Reruns, Runner, Trial};
use super::{Bisection, DeadEnd, Search};
use crate::compare::{Comparison, is_inert_config};
use crate::log::Settings;
use crate::verdict::{Location, Verdict};

/// Up to this many settings, all pairs are tried. Beyond that, the set is only shrunk one by one.
const MOST_FOR_PAIRS: usize = 8;

/// One thing that a user can change, as the places in the config that it sets.
struct Change {
    name: String,
    values: Vec<(String, Value)>,
}

/// `comparison` is that of the two logs, whose settings are `configs`.
pub fn bisect_settings(
    reruns: &mut Reruns,
    comparison: Comparison,
    configs: [&Settings; 2],
    workload: &dyn Fn(Settings) -> Result<Box<dyn Runner>>,
) -> Result<Bisection> {
    let outcome = &comparison.outcome;
    let search = match outcome.location().zip(outcome.verdict()).filter(|_| outcome.failed()) {
        Some(found) => Search::Settings(smallest_set(reruns, found, configs, workload)?),
        None => Search::NotNeeded,
    };
    Ok(reruns.conclude(comparison, search))
}

/// The fewest settings that give this verdict at this place. The inner error says why none do.
fn smallest_set(
    reruns: &mut Reruns,
    (first, verdict): (&Location, Verdict),
    configs: [&Settings; 2],
    workload: &dyn Fn(Settings) -> Result<Box<dyn Runner>>,
) -> Result<Result<Vec<String>, DeadEnd>> {
    let changes = changes(configs);
    if changes.is_empty() {
        return Ok(Err(DeadEnd::NoSettingDiffers));
    }
    reruns.options.stop_at_rounding = verdict == Verdict::Rounding;
    let steps = first.step.max(1);
    let baseline =
        reruns.run(&*workload(configs[0].clone())?, Trial::new("the reference's settings", steps))?;
    let reproduces = |reruns: &mut Reruns, chosen: &[&Change]| {
        let mut config = Value::Object(configs[0].clone());
        for (pointer, value) in chosen.iter().flat_map(|change| &change.values) {
            if let Some(place) = config.pointer_mut(pointer) {
                place.clone_from(value);
            }
        }
        let label = format!("with {}", names(chosen).join(", "));
        let log = reruns.run(
            &*workload(serde_json::from_value(config)?)?,
            Trial::new(&label, steps).against(&baseline),
        )?;
        let found = reruns.compare(&baseline, &log, None)?;
        let is_same_place = found
            .outcome
            .location()
            .is_some_and(|found| (found.step, found.phase) == (first.step, first.phase));
        Ok::<_, anyhow::Error>(found.outcome.is(verdict) && is_same_place)
    };

    let mut needed: Vec<&Change> = changes.iter().collect();
    if !reproduces(reruns, &needed)? {
        return Ok(Err(DeadEnd::SettingsDoNotCauseIt));
    }
    // A mixture that cannot run, such as heads that do not divide a width, causes nothing.
    let mut causes = |chosen: &[&Change]| reproduces(reruns, chosen).unwrap_or(false);
    let singles = changes.iter().map(|change| vec![change]);
    let pairs = changes
        .iter()
        .enumerate()
        .flat_map(|(index, a)| changes[index + 1..].iter().map(move |b| vec![a, b]));
    let mut small = singles
        .chain(pairs.filter(|_| changes.len() <= MOST_FOR_PAIRS))
        .filter(|chosen| chosen.len() < changes.len());
    if let Some(chosen) = small.find(|chosen| causes(chosen)) {
        needed = chosen;
    } else {
        for change in changes.iter().filter(|_| changes.len() > 3) {
            let rest: Vec<_> = needed.iter().copied().filter(|other| other.name != change.name).collect();
            if rest.len() > 1 && causes(&rest) {
                needed = rest;
            }
        }
    }
    Ok(Ok(names(&needed)))
}

fn names(changes: &[&Change]) -> Vec<String> {
    changes.iter().map(|change| change.name.clone()).collect()
}

fn changes([reference, run]: [&Settings; 2]) -> Vec<Change> {
    let differing = |reference: &Settings, run: &Settings| -> Vec<String> {
        run.iter()
            .filter(|(name, value)| reference.get(*name) != Some(value))
            .map(|(name, _)| name.clone())
            .collect()
    };
    let whole = |name: &str, keys: &[&str]| Change {
        name: name.into(),
        values: keys.iter().filter_map(|key| Some((format!("/{key}"), run.get(*key)?.clone()))).collect(),
    };
    let is_other_model = reference.get("model") != run.get("model");
    let mut changes = Vec::new();
    for name in differing(reference, run) {
        match (name.as_str(), reference.get(&name), &run[&name]) {
            ("model", ..) => changes.push(whole("model", &["model", "pretrained", "model_config"])),
            ("model_config", Some(Value::Object(old)), Value::Object(new)) if !is_other_model => {
                let option = |key: String| Change {
                    name: format!("model_config.{key}"),
                    values: vec![(format!("/model_config/{key}"), new[&key].clone())],
                };
                changes.extend(differing(old, new).into_iter().map(option));
            }
            // These follow from other settings.
            ("model_config" | "pretrained" | "data_sha256", ..) => {}
            (name, ..) if name != "device" && is_inert_config(name) => {}
            (name, ..) => changes.push(whole(name, &[name])),
        }
    }
    changes
}
