//! Tells whether two steps saw the same samples, in whatever order over their ranks and microbatches.

use std::collections::HashSet;

use crate::log::{Phase, Samples, Step};
use crate::verdict::{Cause, Detail, Finding, Location};

#[derive(Clone, Debug, PartialEq)]
pub enum Sameness {
    Same,
    /// The sides have as many samples of this input, and other ones.
    Other(String),
    /// These are each side's samples of the input.
    OtherCount(String, [u64; 2]),
    Unknown,
}

impl Sameness {
    /// Digests cannot tell other samples from floats that differ in their last place.
    pub fn may_be_rounding(&self, step: &Step) -> bool {
        let Self::Other(input) = self else { return false };
        step.layout.slots.iter().any(|slot| slot.name == *input && slot.dtype.epsilon().is_some())
    }

    pub fn finding(&self, step: u64) -> Option<Finding> {
        let (input, counts) = match self {
            Self::Other(input) => (input, None),
            Self::OtherCount(input, counts) => (input, Some(*counts)),
            Self::Same | Self::Unknown => return None,
        };
        let location = Location::new(step, 0, Phase::Data, Detail::OtherSamples(counts));
        Some(Finding {
            location: Location { tensor: Some(input.clone()), is_rank_known: false, ..location },
            cause: Cause::OtherData,
        })
    }
}

pub fn compare(steps: [&[Step]; 2]) -> Sameness {
    // Tokens tell it better, since they do not mind where the padding is.
    if steps.iter().all(|ranks| ranks[0].tokens.is_some()) {
        return Sameness::Unknown;
    }
    let [old, new] = steps.map(totals);
    let mut sameness = Sameness::Unknown;
    for (index, own) in old.iter().enumerate() {
        // A port may give its data another name.
        let other = new.iter().find(|other| other.input == own.input).or(new.first().filter(|_| index == 0));
        match other.filter(|other| other.shape.get(1..) == own.shape.get(1..)) {
            Some(other) if other.shape != own.shape => {
                return Sameness::OtherCount(own.input.clone(), [own, other].map(|side| side.shape[0]));
            }
            Some(other) if other.sum != own.sum => return Sameness::Other(own.input.clone()),
            Some(_) if index == 0 => sameness = Sameness::Same,
            _ => {}
        }
    }
    sameness
}

/// Ranks that share a model's tensors see the same batch, which counts once.
fn totals(steps: &[Step]) -> Vec<Samples> {
    let (mut totals, mut batches, mut uneven) = (Vec::<Samples>::new(), HashSet::new(), HashSet::new());
    for step in steps {
        let batch: Vec<_> = step.microbatches.iter().flat_map(|microbatch| &microbatch.inputs).collect();
        if !batches.insert(batch.clone()) {
            continue;
        }
        for part in batch.into_iter().filter(|part| !part.shape.is_empty()) {
            match totals.iter_mut().find(|total| total.input == part.input) {
                // Each batch may be padded to its own longest sample.
                Some(total) if total.shape[1..] != part.shape[1..] => _ = uneven.insert(&part.input),
                Some(total) => {
                    total.shape[0] = total.shape[0].saturating_add(part.shape[0]);
                    total.sum = total.sum.wrapping_add(part.sum) & Samples::MASK;
                }
                None => totals.push(part.clone()),
            }
        }
    }
    totals.retain(|total| !uneven.contains(&total.input));
    totals
}
