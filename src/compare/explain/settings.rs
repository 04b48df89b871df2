//! Finds a setting that differs in the module where two runs part, or in one that holds it.

use serde_json::Value;

use crate::log::{Code, Phase};
use crate::verdict::{Cause, CauseKind, Finding, SettingDifference};

pub fn explain(Finding { location, cause }: &mut Finding, [reference, run]: [&Code; 2]) -> Option<()> {
    let is_of_buffer = location.phase == Some(Phase::Buffers)
        || (location.phase == Some(Phase::Init) && *cause == Cause::OtherStart);
    let is_open = cause.kind() == CauseKind::Unknown && location.phase <= Some(Phase::Backward);
    let name = location.tensor.as_deref().filter(|_| is_open || is_of_buffer)?;
    // A port's modules have other names, and only the nearest is known to be the same one.
    let renamed = location.in_run.as_deref().and_then(|name| run.modules_around(name).next());
    let mut differences = Vec::new();
    for (depth, (path, old)) in reference.modules_around(name).enumerate() {
        let Some(new) = renamed.filter(|_| depth == 0).map(|(_, kind)| kind).or(run.module(path)) else {
            continue;
        };
        for (key, old) in &old.settings {
            // The switches of a holder choose a kernel or a cache more often than the mathematics.
            let is_telling = |new: &&Value| *new != old && (depth == 0 || !old.is_boolean());
            let difference = |new: &Value| SettingDifference::new("module", key, [old.clone(), new.clone()]);
            differences.extend(new.settings.get(key).filter(is_telling).map(|new| (path, difference(new))));
        }
    }
    let (module, difference) = differences.into_iter().min_by_key(|(_, own)| !own.reference.is_f64())?;
    *cause = Cause::OtherSetting { module: module.into(), difference: difference.into() };
    Some(())
}
