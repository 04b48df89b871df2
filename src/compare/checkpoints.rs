//! Compares two checkpoints, entry by entry. With no history, no difference counts as rounding.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};

use super::{CompareError, Options, evidence, pair};
use crate::checkpoint::{Checkpoint, Literal};
use crate::log::Phase;
use crate::secret::names_a_secret;
use crate::verdict::{Cause, Coverage, Detail, Finding, Gap, Item, Location, Observed, Outcome, Side};

/// The result of comparing two checkpoints.
pub struct CheckpointComparison {
    pub outcome: Outcome,
    /// How many tensors, arrays and numbers either of them holds.
    pub tensors: usize,
    /// The same for strings, bytes and all other values.
    pub other_values: usize,
    /// The names of the entries that differ.
    pub differing: Vec<String>,
}

/// Names every entry that differs, and sizes the first.
pub fn compare_checkpoints(
    reference: &Checkpoint,
    run: &Checkpoint,
    options: &Options,
) -> Result<CheckpointComparison> {
    ensure!(!options.allow_rounding && options.steps.is_everything(), CompareError::HistoryOfCheckpoints);
    ensure!(options.tolerance.is_none() && options.metrics.is_empty(), CompareError::ToleranceOfCheckpoints);
    let mut coverage = Coverage::new(options.steps, &options.ignore);
    let (tensors, mut found) = compare_tensors(reference, run, &mut coverage)?;
    let other_values = compare_literals([reference, run], &mut coverage, &mut found);

    let differing: BTreeSet<_> = found.iter().filter_map(|location| location.tensor.clone()).collect();
    let mut evidence = coverage.of_entries();
    evidence.gaps.extend(reference.unread().union(run.unread()).cloned().map(Gap::UnreadInCheckpoint));
    if let Some(location) = found.into_iter().next() {
        let is_one_bit = differing.len() == 1 && location.bit.is_some();
        let cause = if is_one_bit { Cause::OneBitOfCheckpoint } else { Cause::OtherCheckpoint };
        evidence.observed = Observed::Fault(Finding { location, cause });
    }
    let differing = differing.into_iter().collect();
    Ok(CheckpointComparison { outcome: Outcome::of(evidence), tensors, other_values, differing })
}

/// Returns how many tensors there are, and where they differ.
fn compare_tensors(
    reference: &Checkpoint,
    run: &Checkpoint,
    coverage: &mut Coverage,
) -> Result<(usize, Vec<Location>)> {
    let [reference, run] = [reference.as_step()?, run.as_step()?];
    let paired = pair::by_names([&reference, &run], coverage);
    for _ in paired.items.iter().filter(|item| !matches!(item, evidence::Item::Lone(..))) {
        coverage.add_entry();
    }
    Ok((paired.items.len(), paired.differences().map(|item| paired.locate(item, true)).collect()))
}

/// Adds to `found` where the values that are no tensors differ, and returns how many there are.
fn compare_literals(sides: [&Checkpoint; 2], coverage: &mut Coverage, found: &mut Vec<Location>) -> usize {
    let mut literals = BTreeMap::<&str, [Option<&Literal>; 2]>::new();
    for (side, checkpoint) in Side::BOTH.into_iter().zip(sides) {
        let other_can_have_metadata = sides[side.other() as usize].is_safetensors();
        for (name, literal) in checkpoint.literals() {
            if coverage.ignores(name) {
                continue;
            }
            if checkpoint.is_safetensors() && !other_can_have_metadata {
                coverage.add_lone_name(side, Item::MetadataOfOtherFormat, name);
            } else {
                literals.entry(name).or_default()[side as usize] = Some(literal);
            }
        }
    }
    for (name, values) in literals.iter().filter(|(_, [old, new])| old != new) {
        let detail = match names_a_secret(name) {
            true => Detail::Secret,
            false => Detail::Setting(values.map(|value| value.map(Literal::to_string))),
        };
        found.push(Location { tensor: Some((*name).into()), ..Location::new(0, 0, Phase::Init, detail) });
    }
    literals.len()
}
