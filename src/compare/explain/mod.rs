//! Finds causes that take more than the tensor which differs: other steps, or all gradients together.
//!
//! It says why a run differs, and never whether it does.

mod generators;
mod gradient_scale;
mod resume;
mod start;

use super::judge::Judge;
use crate::log::import::names;
use crate::log::{Phase, Step};
use crate::verdict::{Cause, CauseKind, Concern, Detail, Finding, Lost, Warnings};
use generators::Generators;
use resume::Latest;
use start::Start;

#[derive(Default)]
pub struct Explainer {
    latest: Latest,
    generators: Generators,
    /// It is there if the run's step 0 has other weights than the reference's.
    start: Option<Start>,
    /// The cause of a later difference in the learning rate, if a resume has lost the schedule.
    lost_schedule: Option<Cause>,
}

/// What a comparison has made of one step.
pub struct Judged<'a> {
    pub steps: [&'a Step; 2],
    pub differs: bool,
    /// Whether even rounding fails the run.
    pub is_strict: bool,
    /// The ε of the coarsest type that the step computed in.
    pub epsilon: Option<f64>,
}

impl Explainer {
    /// Takes each step of the reference, after it has been compared or skipped.
    pub fn see_reference(&mut self, step: Step) {
        self.latest.add(step);
        if let Some(start) = &mut self.start {
            start.hold_to(&self.latest);
        }
    }

    /// Takes each step that both sides have, before it is judged.
    pub fn see_both(&mut self, steps: [&Step; 2]) {
        self.generators.push(steps);
        if steps[1].number == 0 {
            self.start = Start::of(steps);
        }
    }

    /// Takes a step that `judge`, which had found no divergence before, has just judged.
    pub fn explain(&mut self, judge: &mut Judge, judged: &Judged, warnings: &mut Warnings) {
        let [reference, run] = judged.steps;
        let restored = run.context.restored.as_deref().filter(|_| run.number > 0);
        if let Some(restored) = restored {
            let counts = judged.steps.map(|step| step.context.schedule.clone());
            if counts[0] != counts[1] && counts.iter().all(|side| !side.is_empty()) {
                warnings.add(run.number, Concern::OtherSchedule(counts.clone()));
                self.lost_schedule =
                    Some(Cause::Restore { from: restored.number, lost: Lost::Schedule(counts) });
            }
            let fails = judge.divergence.is_some() || (judged.differs && judged.is_strict);
            let seen = judge.divergence.as_ref().map(|finding| &finding.location);
            if fails && let Some(finding) = self.latest.first_difference(restored, judge.setup.rank, seen) {
                return judge.divergence = Some(finding);
            }
        }
        let drift = judge.noise.drift();
        let Some(finding) = &mut judge.divergence else { return };
        let is_setting = matches!(finding.location.detail, Detail::Setting(_));
        let lost = match finding.location.phase {
            Some(Phase::State) => Some(Lost::Weights),
            Some(Phase::Data) => Some(Lost::DataPosition),
            Some(Phase::Rng) => Some(Lost::Generator),
            _ => is_setting.then_some(Lost::Hyperparameter),
        };
        let is_rate = is_setting && finding.location.tensor.as_deref().is_some_and(names::is_learning_rate);
        if let Some(cause) = self.lost_schedule.take_if(|_| is_rate) {
            finding.cause = cause;
        } else if let Some((restored, lost)) = restored.zip(lost) {
            finding.cause = Cause::Restore { from: restored.number, lost };
        } else if let Some(cause) = self.generators.cause(finding, [reference, run]) {
            finding.cause = cause;
        } else if finding.cause.kind() == CauseKind::Unknown && finding.location.step == run.number {
            gradient_scale::explain(finding, judged, drift);
        }
    }

    /// Whether more steps of the reference could show where the run's first weights come from.
    pub fn wants_reference(&self) -> bool {
        self.start.as_ref().is_some_and(Start::is_open)
    }

    /// Explains a run that began with other weights, for which `first` is the plain finding.
    pub fn explain_start(&self, first: &Finding) -> Option<Finding> {
        self.start.as_ref()?.explain(first)
    }
}
