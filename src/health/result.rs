//! What a check of one run found.

use crate::failure::Failure;
use crate::trace::Trace;
use crate::verdict::{Evidence, Finding, Gap, Observed, Outcome, Question, Warnings};

/// The result of checking one run, with no reference.
#[derive(Clone, Debug)]
pub struct Check {
    pub outcome: Outcome,
    /// How many processes the run had, if its log tells.
    pub ranks: Option<u32>,
    /// Step 0 is not counted.
    pub steps_checked: u64,
    /// Where to roll back to.
    pub last_healthy_step: Option<u64>,
    /// The metrics that were checked, in a log of another tool.
    pub metrics: Vec<String>,
    pub warnings: Warnings,
    /// What was computed twice, under `--guard`.
    pub guard: Option<super::Tally>,
    pub sampler: Option<super::SamplerTally>,
    /// The machine of the rank that has the fault.
    pub host: Option<String>,
    /// What the HTML page draws.
    pub trace: Option<Box<Trace>>,
}

impl Check {
    /// A check of which only the outcome is known.
    pub fn new(outcome: Outcome) -> Self {
        Self {
            outcome,
            ranks: None,
            steps_checked: 0,
            last_healthy_step: None,
            metrics: Vec::new(),
            warnings: Warnings::default(),
            guard: None,
            sampler: None,
            host: None,
            trace: None,
        }
    }

    /// The part that fared worst speaks for all, such as the ranks of a run. The others add their gaps.
    pub fn merge(parts: impl IntoIterator<Item = Self>) -> Self {
        let mut parts: Vec<_> = parts.into_iter().collect();
        parts.sort_by_key(|part| part.outcome.gravity());
        let merged = parts.into_iter().reduce(|mut merged, other| {
            merged.outcome.merge(other.outcome);
            merged.trace = merged.trace.or(other.trace);
            merged.warnings.merge(other.warnings);
            merged
        });
        merged.unwrap_or_else(|| Self::new(Outcome::of(Evidence::none(Question::IsHealthy))))
    }
}

/// The evidence of a check that has gone through `steps` training steps.
pub(super) fn evidence(steps: u64, fault: Option<Finding>, failure: Option<Failure>) -> Evidence {
    Evidence {
        question: Question::IsHealthy,
        examined: steps,
        observed: fault.map_or(Observed::Nothing, Observed::Fault),
        gaps: Vec::from_iter((steps == 0).then_some(Gap::NoStepToCheck)),
        failure,
    }
}
