//! `check` of one checkpoint.

use anyhow::Result;

use crate::checkpoint::Checkpoint;
use crate::verdict::{Cause, Detail, Evidence, Finding, Gap, Location, Observed, Outcome, Question};

/// The result of checking a checkpoint.
pub struct CheckpointCheck {
    pub outcome: Outcome,
    /// How many tensors, arrays and numbers it holds.
    pub tensors: usize,
    /// The names of those that hold a NaN or an infinity.
    pub non_finite: Vec<String>,
}

pub fn check_checkpoint(checkpoint: &Checkpoint) -> Result<CheckpointCheck> {
    let step = checkpoint.as_step()?;
    let (mut evidence, mut non_finite) = (Evidence::none(Question::IsHealthy), Vec::new());
    for (slot, fingerprint) in step.layout.slots.iter().zip(step.detail.iter().flatten()) {
        let (nan, infinite) = (fingerprint.values.nan, fingerprint.values.infinite);
        // Masks, and bookkeeping such as a best loss so far, may not be finite by design.
        let is_mask = nan == 0 && slot.name.ends_with("mask");
        if nan + infinite > 0 && (is_mask || checkpoint.is_plain_number(&slot.name)) {
            evidence.gaps.push(Gap::NonFiniteByDesign(slot.name.clone()));
            continue;
        }
        evidence.examined += u64::from(!checkpoint.is_plain_number(&slot.name));
        if nan + infinite > 0 {
            if non_finite.is_empty() {
                let detail = Detail::NonFiniteValues { nan, infinite, is_first_in_step: false };
                let location = Location::of_slot(0, 0, slot, detail);
                evidence.observed = Observed::Fault(Finding { location, cause: Cause::NonFiniteCheckpoint });
            }
            non_finite.push(slot.name.clone());
        }
    }
    evidence.gaps.extend(checkpoint.unread().iter().cloned().map(Gap::UnreadInCheckpoint));
    Ok(CheckpointCheck { outcome: Outcome::of(evidence), tensors: step.tags.len(), non_finite })
}
