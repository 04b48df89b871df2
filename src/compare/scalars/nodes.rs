//! Compares files that hold the runs of several nodes.

use std::collections::HashMap;

use anyhow::{Context, Result};

use super::compare_scalars;
use crate::compare::{CompareError, Comparison, Options};
use crate::log::import::Scalars;
use crate::verdict::{Cause, Coverage, Item, Side, StepRange};

/// Holds each node of the run to the same node of the reference, or to what all its nodes agree on.
pub fn compare_nodes(reference: &[Scalars], run: &[Scalars], options: &Options) -> Result<Comparison> {
    if let ([reference], [run]) = (reference, run) {
        return compare_scalars(reference, run, options);
    }
    let mut unpaired = HashMap::<_, Vec<_>>::new();
    for node in reference.iter().rev() {
        unpaired.entry(&node.host).or_default().push(node);
    }
    let agrees =
        |node| compare_scalars(&reference[0], node, options).is_ok_and(|found| found.outcome.passed());
    let is_unanimous = reference[1..].iter().all(agrees);

    let (mut all, mut differing) = (Vec::new(), Vec::new());
    for node in run {
        let partner = unpaired.get_mut(&node.host).and_then(Vec::pop).or(is_unanimous.then(|| &reference[0]));
        let partner = partner.with_context(|| CompareError::NodeWithoutReference {
            log: reference[0].name.clone(),
            node: node.node_name().into(),
        })?;
        let mut comparison = compare_scalars(partner, node, options)?;
        comparison.outcome.name_node(node.node_name());
        if comparison.outcome.failed() {
            differing.push(node.node_name().to_owned());
        }
        all.push(comparison);
    }

    let mut comparison = Comparison::merge(all);
    let absent: Vec<_> = reference.iter().filter(|node| !unpaired[&node.host].is_empty()).collect();
    // With no name in common, the reference is another fleet's.
    if absent.len() < reference.len() || !is_unanimous {
        let mut coverage = Coverage::new(StepRange::default(), &[]);
        for node in absent {
            coverage.add_lone_name(Side::Reference, Item::Node, node.node_name());
        }
        comparison.outcome.add_gaps(coverage.of_entries().gaps);
    }
    if let Some(finding) = comparison.outcome.finding_mut() {
        finding.cause = Cause::OnNodes { cause: finding.cause.clone().into(), differing, count: run.len() };
    }
    Ok(comparison)
}
