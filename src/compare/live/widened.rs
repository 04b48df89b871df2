//! Explains a fault between two widened runs by all their ranks and microbatches.

use super::LiveComparison;
use crate::compare::widened;
use crate::log::{Phase, Role, Step};
use crate::verdict::{Cause, CauseKind, Detail, Finding};

/// Other masks change a tensor by more than this, even at a low rate and a few layers on.
const BY_OTHER_MASKS: f64 = 1e-4;

impl LiveComparison {
    /// Takes the step that has just been judged.
    pub(super) fn explain_widened(&mut self, steps: [&[Step]; 2]) {
        let Some(Finding { location, cause }) = &mut self.judge.divergence else { return };
        let [reference, run] = steps.map(|ranks| &ranks[0]);
        let is_dealt_otherwise = self.judge.setup.is_across_layouts || reference.is_split_unlike(run);
        let is_of_gradient = matches!(&location.detail, Detail::Values(change) if matches!(change.role, Role::Gradient | Role::ReceivedGradient));
        let is_large = location.relative_l2.is_none_or(|distance| distance > BY_OTHER_MASKS);
        let is_unexplained = cause.kind() == CauseKind::Unknown;
        if is_dealt_otherwise
            && is_of_gradient
            && is_unexplained
            && let Some(output) = widened::first_of_other_norm(steps)
        {
            (*location, *cause) = (output, Cause::OtherMathematics);
        }

        let draws = [reference, run].iter().all(|step| step.find_role(&Role::Generator).is_some());
        let is_first = self.judge.widened.as_ref().is_some_and(|judge| judge.agreement().steps_verified == 0);
        self.may_be_other_masks = draws
            && is_first
            && is_large
            && (is_unexplained || cause.kind() == CauseKind::Rng)
            && location.phase >= Some(Phase::Rng)
            && !self.reference.header().widening().fixed_dropout;
        if self.may_be_other_masks && is_unexplained && is_dealt_otherwise {
            *cause = Cause::OtherMasks;
        }
    }
}
