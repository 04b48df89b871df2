//! Finds causes that take more than the tensor which differs: other steps, other ranks, or all gradients together.
//!
//! It says why a run differs, and never whether it does.

mod generators;
mod gradient_scale;
mod layouts;
pub mod plain;
mod resume;
pub mod settings;
mod start;
mod totals;
mod widened;

use super::evidence::PairedStep;
use super::judge::Court;
use super::pair::samples;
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
    had_other_samples: bool,
    /// Whether other masks of dropout could be all that differs between two widened runs.
    pub may_be_other_masks: bool,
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

    /// Takes a step on which the `court`, which had found no fault before, has just ruled. Returns why it fails the run.
    pub fn explain(&mut self, court: &Court, step: &PairedStep, warnings: &mut Warnings) -> Option<Finding> {
        let steps @ [_, run] = step.steps();
        let restored = run.context.restored.as_deref().filter(|_| run.number > 0);
        if let Some(restored) = restored {
            let counts = steps.map(|step| step.context.schedule.clone());
            if counts[0] != counts[1] && counts.iter().all(|side| !side.is_empty()) {
                warnings.add(run.number, Concern::OtherSchedule(counts.clone()));
                self.lost_schedule =
                    Some(Cause::Restore { from: restored.number, lost: Lost::Schedule(counts) });
            }
            let fails = court.fault().is_some() || (step.differs() && court.is_strict());
            let seen = court.fault().map(|finding| &finding.location);
            if fails && let Some(finding) = self.latest.first_difference(restored, step.rank, seen) {
                return Some(finding);
            }
        }
        let is_across_layouts = court.setup.is_across_layouts && step.number > 0;
        let Some(mut finding) = court.fault().cloned() else {
            self.had_other_samples |=
                is_across_layouts && samples::compare(step.logged).finding(step.number).is_some();
            return None;
        };
        let is_setting = matches!(finding.location.detail, Detail::Setting(_))
            && finding.location.phase == Some(Phase::Optimizer);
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
        } else if let Some(cause) = self.generators.cause(&finding, steps).filter(|_| !is_across_layouts) {
            finding.cause = cause;
        } else if finding.cause.kind() == CauseKind::Unknown
            && finding.location.step == run.number
            && !matches!(finding.cause, Cause::OtherRows(_))
        {
            gradient_scale::explain(&mut finding, step, court.setup.epsilon, court.drift());
        }
        if court.setup.is_across_layouts {
            layouts::explain(&mut finding, step, self.had_other_samples);
        }
        if court.is_widened() {
            let has_masks = court.steps_verified() == 0 && !court.setup.has_fixed_dropout;
            self.may_be_other_masks = widened::explain(&mut finding, step, has_masks);
        }
        Some(finding)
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
