//! Does splitting the batch change training, and why?

use std::cmp::Reverse;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::lab::{Lab, Runner, Trial, is_whole, read_step, steps_to};
use super::split_causes::{Evidence, Explanation};
use super::{Bisection, Split};
use crate::compare::{CauseKind, Findings, Verdict, merge};
use crate::log::{Reader, ranks};

/// Once the gradients have drifted this far apart, a fit says little.
const MOST_DRIFT: f64 = 0.05;

struct Tried {
    size: u32,
    findings: Findings,
    explanation: Option<Explanation>,
}

/// Compares the workload at each further microbatch size with itself at the first.
pub fn bisect_microbatches(
    lab: &mut Lab,
    sizes: &[u32],
    workload: &dyn Fn(u32) -> Box<dyn Runner>,
) -> Result<(Findings, Bisection)> {
    let (&base, others) = sizes.split_first().context("no microbatch size was given")?;
    let mut others: Vec<u32> = others.iter().copied().filter(|&size| size != base).collect();
    others.sort_unstable_by_key(|&size| Reverse(size));
    others.dedup();
    ensure!(!others.is_empty(), "--microbatch-sizes needs two different sizes or more, such as 8,4,2,1");
    lab.options.allow_rounding = true;

    let mut bench = Bench { lab, base, workload };
    let mut tried = Vec::new();
    for horizon in bench.lab.horizons() {
        let reference = bench.run(base, horizon, None)?;
        tried.clear();
        for &size in &others {
            match bench.try_size(size, horizon, &reference) {
                // A finer split that cannot run does not undo what a coarser one has shown.
                Err(_) if tried.iter().any(|tried: &Tried| tried.findings.verdict == Verdict::Diverged) => {
                    break;
                }
                outcome => tried.push(outcome?),
            }
        }
        if tried.iter().any(|tried: &Tried| !tried.findings.passed || is_whole(&tried.findings, horizon)) {
            break;
        }
    }

    let step = |findings: &Findings| {
        findings.first.as_ref().filter(|_| findings.verdict == Verdict::Diverged).map(|first| first.step)
    };
    let splits = tried.iter().map(|tried| Split {
        microbatch_size: tried.size,
        verdict: tried.findings.verdict,
        step: step(&tried.findings),
    });
    let mut bisection = Bisection { splits: Some(splits.collect()), ..bench.lab.bisection() };
    let Some(coarsest) = tried.iter().position(|tried| tried.findings.verdict == Verdict::Diverged) else {
        let findings = merge(tried.into_iter().map(|tried| tried.findings).collect());
        ensure!(
            findings.verdict != Verdict::Identical,
            "no size split the batch otherwise than size {base}, so nothing was tested; give sizes below the batch size, \
             and check that the workload uses them"
        );
        return Ok((findings, bisection));
    };
    let Tried { size, findings, explanation } = tried.swap_remove(coarsest);
    bisection.coarsest_split = Some(size);
    if let Some(explanation) = explanation {
        (bisection.layer, bisection.weights) = (explanation.layer, explanation.weights);
    }
    Ok((findings, bisection))
}

struct Bench<'a, 'b> {
    lab: &'a mut Lab<'b>,
    base: u32,
    workload: &'a dyn Fn(u32) -> Box<dyn Runner>,
}

impl Bench<'_, '_> {
    fn run(&mut self, size: u32, steps: u64, against: Option<&Path>) -> Result<PathBuf> {
        self.lab.run(
            &*(self.workload)(size),
            Trial { against, ..Trial::new(&format!("microbatch size {size}"), steps) },
        )
    }

    fn try_size(&mut self, size: u32, horizon: u64, reference: &Path) -> Result<Tried> {
        let log = self.run(size, horizon, Some(reference))?;
        let mut findings = self.lab.compare(reference, &log, None)?;
        let diverged_at = findings
            .first
            .as_ref()
            .filter(|_| findings.verdict == Verdict::Diverged)
            .map(|first| (first.rank, first.step));
        let read = |log: &Path, (rank, step)| read_step(log, rank, step);

        let before = diverged_at.map_or(u64::MAX, |(_, step)| step);
        let ranks = 0..findings.ranks.filter(|_| self.lab.options.ignore.is_empty()).unwrap_or(0);
        let subtle = ranks.filter_map(|rank| subtle_fault([reference, &log], rank, before));
        let mut explanation =
            subtle.min_by_key(|found| found.location.as_ref().map(|location| location.step));
        if let Some(found) = &mut explanation {
            let identical_steps = findings.identical_steps;
            findings = Findings {
                verdict: Verdict::Diverged,
                passed: false,
                first: found.location.take(),
                identical_steps,
                drift: None,
                error: None,
                ..findings
            };
        } else if let Some((rank, step)) = diverged_at.filter(|_| could_be_the_split(&findings)) {
            let mut steps = [read(reference, (rank, Some(step)))?, read(&log, (rank, Some(step)))?];
            if steps[0].detail.is_none() {
                // The last step of a run is a check step.
                steps[0] = read(&self.run(self.base, steps_to(reference, step)?, None)?, (rank, Some(step)))?;
            }
            let drift = findings.drift.as_ref().map_or(0.0, |drift| drift.largest);
            explanation = Evidence::new(&steps[0], &steps[1], drift).map(|evidence| evidence.explain());
        }
        findings.cause = explanation.as_ref().map(|explanation| explanation.cause.clone()).or(findings.cause);
        Ok(Tried { size, findings, explanation })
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
        let Some(evidence) = Evidence::new(&whole, &split, if index == 0 { 0.0 } else { 1e-3 }) else {
            continue;
        };
        let found = evidence.subtle_fault(rank, index == 0);
        if found.is_some() || evidence.distance() > Some(MOST_DRIFT) {
            return found;
        }
    }
    None
}

/// Other weights or hyperparameters have been named already, and are no matter of the split.
fn could_be_the_split(findings: &Findings) -> bool {
    !findings.cause.as_ref().is_some_and(|cause| {
        matches!(cause.kind, CauseKind::Init | CauseKind::Hyperparameter | CauseKind::NonFinite)
    })
}
