//! What only a comparison across layouts can say of a fault.

use crate::compare::evidence::PairedStep;
use crate::compare::pair::{rank_in, samples};
use crate::log::{Role, Step};
use crate::verdict::{Cause, Detail, Finding, Location};

/// How near to the number of ranks a factor must be.
const NEAR: f64 = 0.02;

/// `had_other_samples` says that an earlier step seemed to have other samples, and passed all the same.
pub fn explain(finding: &mut Finding, step: &PairedStep, had_other_samples: bool) {
    let sameness = samples::compare(step.logged);
    if matches!(finding.cause, Cause::Replicas { .. })
        || matches!(
            finding.location.detail,
            Detail::OtherSamples(_) | Detail::OtherTokens { .. } | Detail::Rows(_)
        )
    {
        return;
    }
    // Another count may be that of a batch in another dimension, and other floats may be rounding. So these only explain.
    if let Some(of_samples) = sameness.finding(step.number).filter(|_| !had_other_samples) {
        return *finding = of_samples;
    }
    let location = &mut finding.location;
    if let Some(name) = location.in_run.as_ref().or(location.tensor.as_ref()) {
        let holder = || rank_of(location, name, step.logged[1]).filter(|_| location.element.is_some());
        let rank = rank_in(name).map(|rank| rank as u32).or_else(holder);
        (location.rank, location.is_rank_known) =
            (rank.unwrap_or(0), rank.is_some() || step.logged[1].len() == 1);
    }
    if let Some(cause) = factor_of_ranks(finding, step) {
        finding.cause = cause;
    }
}

/// The rank whose shard holds the element that has changed.
fn rank_of(location: &Location, name: &str, steps: &[Step]) -> Option<u32> {
    let holds = |step: &Step| {
        let mut slots = step.layout.slots.iter().enumerate();
        let Some((index, _)) =
            slots.find(|(_, slot)| slot.name == name && Some(slot.phase) == location.phase)
        else {
            return false;
        };
        let shard = step.layout.parts.get(&index).zip(location.element.as_ref());
        shard.is_none_or(|(part, element)| part.holds(&step.shapes[index], element))
    };
    steps.iter().position(holds).map(|rank| rank as u32)
}

/// A gradient that is summed where it should be averaged, or the other way round.
fn factor_of_ranks(Finding { location, cause }: &Finding, step: &PairedStep) -> Option<Cause> {
    let mut received = step.pairs().filter(|pair| pair.slot().role == Role::ReceivedGradient);
    let [old, new] = match &location.tensor {
        Some(name) => received.find(|pair| pair.slot().name == *name)?.norms()?,
        None => received.next()?.role.measure.as_ref()?.norms(),
    };
    let (factor, times) = (new / old, (new / old).max(old / new));
    let ranks = times.round();
    let size = step
        .logged
        .iter()
        .rev()
        .map(|ranks| ranks.len())
        .find(|size| ranks >= 2.0 && size % ranks as usize == 0)?;
    ((times / ranks - 1.0).abs() <= NEAR).then_some(Cause::FactorOfRanks {
        factor,
        is_world_size: size == ranks as usize,
        is_of_all: matches!(cause, Cause::GradientScale { .. }),
    })
}
