//! Does splitting the batch change training, and why?

use std::cmp::Reverse;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use super::reruns::{Reruns, Runner, Traced, Trial, is_whole, read_step, steps_to};
use super::split_causes::{Explanation, SplitStep};
use super::{Bisection, Search, Split, rows};
use crate::compare::Comparison;
use crate::log::{Reader, ranks};
use crate::verdict::{CauseKind, Finding, Gap, Location, Observed, Verdict};

/// Once the gradients have drifted this far apart, a fit says little.
const MOST_DRIFT: f64 = 0.05;

struct Tried {
    size: u32,
    comparison: Comparison,
    explanation: Option<Explanation>,
}

#[derive(Debug, thiserror::Error)]
#[error("--microbatch-sizes needs two different sizes or more, such as 8,4,2,1")]
struct TooFewSizes;

/// Compares the workload at each further microbatch size with itself at the first.
pub fn bisect_microbatches(
    reruns: &mut Reruns,
    sizes: &[u32],
    workload: &dyn Fn(u32) -> Box<dyn Runner>,
) -> Result<Bisection> {
    let Some((&base, others)) = sizes.split_first() else { bail!(TooFewSizes) };
    let mut others: Vec<u32> = others.iter().copied().filter(|&size| size != base).collect();
    others.sort_unstable_by_key(|&size| Reverse(size));
    others.dedup();
    if others.is_empty() {
        bail!(TooFewSizes);
    }
    reruns.options.allow_rounding = true;

    let mut tester = SizeTester { reruns, base, workload };
    let mut tried = Vec::new();
    for horizon in tester.reruns.horizons() {
        let reference = tester.run(base, horizon, None)?;
        tried.clear();
        for &size in &others {
            match tester.try_size(size, horizon, &reference) {
                // A finer split that cannot run does not undo what a coarser one has shown.
                Err(_) if tried.iter().any(|tried: &Tried| divergence(&tried.comparison).is_some()) => {
                    break;
                }
                outcome => tried.push(outcome?),
            }
        }
        if tried
            .iter()
            .any(|tried: &Tried| !tried.comparison.outcome.passed() || is_whole(&tried.comparison, horizon))
        {
            break;
        }
    }

    let split = |Tried { size, comparison, .. }: &Tried| Split {
        microbatch_size: *size,
        verdict: comparison.outcome.verdict(),
        step: divergence(comparison).map(|first| first.step),
        was_split: comparison.is_across_splits(),
    };
    let splits: Vec<_> = tried.iter().map(split).collect();
    let Some(coarsest) = splits.iter().position(|split| split.step.is_some()) else {
        let mut comparison = Comparison::merge(tried.into_iter().map(|tried| tried.comparison));
        // Bits also differ in a script that is not deterministic, so only a split that was seen counts.
        if !comparison.is_across_splits() {
            comparison.outcome.add_gaps([Gap::NoSplit { base }]);
        }
        let finer = splits.iter().skip_while(|split| !split.was_split || split.microbatch_size > base);
        let ignored = finer.filter(|split| !split.was_split);
        comparison.outcome.add_gaps(ignored.map(|split| Gap::SizeIgnored { size: split.microbatch_size }));
        let search = Search::Microbatches { splits, coarsest: None, layer: None, weights: None };
        return Ok(tester.reruns.conclude(comparison, search));
    };
    let Tried { size, comparison, explanation } = tried.swap_remove(coarsest);
    let (layer, weights) = explanation.map_or((None, None), |found| (found.layer, found.weights));
    Ok(tester
        .reruns
        .conclude(comparison, Search::Microbatches { splits, coarsest: Some(size), layer, weights }))
}

fn divergence(comparison: &Comparison) -> Option<&Location> {
    comparison.outcome.location().filter(|_| comparison.outcome.is(Verdict::Diverged))
}

struct SizeTester<'a, 'b> {
    reruns: &'a mut Reruns<'b>,
    base: u32,
    workload: &'a dyn Fn(u32) -> Box<dyn Runner>,
}

impl SizeTester<'_, '_> {
    fn run(&mut self, size: u32, steps: u64, against: Option<&Path>) -> Result<PathBuf> {
        self.reruns.run(
            &*(self.workload)(size),
            Trial { against, ..Trial::new(&format!("microbatch size {size}"), steps) },
        )
    }

    fn compare_rows(
        &mut self,
        size: u32,
        rank: u32,
        step: u64,
        earlier_log: &Path,
    ) -> Result<rows::Distances> {
        let mut trace = |size: u32| {
            let label = format!("the rows at microbatch size {size}");
            self.reruns.run(&*(self.workload)(size), Trial::tracing(&label, Traced::Rows, step, earlier_log)?)
        };
        let logs = [trace(self.base)?, trace(size)?];
        Ok(rows::distances([&logs[0], &logs[1]], rank).unwrap_or_default())
    }

    fn try_size(&mut self, size: u32, horizon: u64, reference: &Path) -> Result<Tried> {
        let log = self.run(size, horizon, Some(reference))?;
        let mut comparison = self.reruns.compare(reference, &log, None)?;
        let diverged_at = divergence(&comparison).map(|first| (first.rank, first.step));
        let read = |log: &Path, (rank, step)| read_step(log, rank, step);

        let before = diverged_at.map_or(u64::MAX, |(_, step)| step);
        let ranks = 0..comparison.ranks.filter(|_| self.reruns.options.ignore.is_empty()).unwrap_or(0);
        let subtle = ranks.filter_map(|rank| subtle_fault([reference, &log], rank, before));
        let mut explanation =
            subtle.min_by_key(|found| found.location.as_ref().map(|location| location.step));
        if let Some(found) = &mut explanation
            && let Some(location) = found.location.take()
        {
            let fault = Finding { location, cause: found.cause.clone() };
            comparison.outcome.revise(|evidence| evidence.observed = Observed::Fault(fault));
            comparison.drift = None;
        } else if let Some((rank, step)) = diverged_at.filter(|_| could_be_the_split(&comparison)) {
            let mut steps = [read(reference, (rank, Some(step)))?, read(&log, (rank, Some(step)))?];
            if steps[0].detail.is_none() {
                // The last step of a run is a check step.
                steps[0] = read(&self.run(self.base, steps_to(reference, step)?, None)?, (rank, Some(step)))?;
            }
            let drift = comparison.drift.as_ref().map_or(0.0, |drift| drift.largest);
            if let Some(mut split) = SplitStep::new(&steps[0], &steps[1], drift) {
                if split.is_padded_unlike() {
                    split.rows = self.compare_rows(size, rank, step, reference)?;
                }
                explanation = Some(split.explain());
            }
        }
        if let Some((finding, explanation)) = comparison.outcome.finding_mut().zip(explanation.as_ref()) {
            finding.cause = explanation.cause.clone();
        }
        Ok(Tried { size, comparison, explanation })
    }
}

/// Some bugs are smaller than rounding may be, but have a shape that rounding has not.
fn subtle_fault(logs: [&Path; 2], rank: u32, before: u64) -> Option<Explanation> {
    // The comparison has reported whatever keeps these logs from being read.
    let [whole, split] = logs.map(|log| {
        let mut reader = Reader::open(&ranks::path(log, rank)).ok();
        std::iter::from_fn(move || reader.as_mut()?.next_step().ok()?).filter(|step| step.number > 0)
    });
    for (index, (whole, split)) in whole.zip(split).take_while(|(whole, _)| whole.number < before).enumerate()
    {
        let Some(step) = SplitStep::new(&whole, &split, if index == 0 { 0.0 } else { 1e-3 }) else {
            continue;
        };
        let found = step.subtle_fault(rank, index == 0);
        if found.is_some() || step.distance() > Some(MOST_DRIFT) {
            return found;
        }
    }
    None
}

/// Other weights or hyperparameters have been named already, and are no matter of the split.
fn could_be_the_split(comparison: &Comparison) -> bool {
    !comparison.outcome.finding().is_some_and(|finding| {
        matches!(
            finding.cause.kind(),
            CauseKind::Init | CauseKind::Restore | CauseKind::Hyperparameter | CauseKind::NonFinite
        )
    })
}
