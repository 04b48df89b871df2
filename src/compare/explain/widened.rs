//! Explains a fault between two widened runs by all their ranks and microbatches.

use super::totals;
use crate::compare::evidence::PairedStep;
use crate::log::{Phase, Role};
use crate::verdict::{Cause, CauseKind, Detail, Finding};

/// Other masks change a tensor by more than this, even at a low rate and a few layers on.
const BY_OTHER_MASKS: f64 = 1e-4;

/// Returns whether other masks of dropout could be all that differs, which needs a first step that `has_masks`.
pub fn explain(Finding { location, cause }: &mut Finding, step: &PairedStep, has_masks: bool) -> bool {
    let is_of_gradient = matches!(&location.detail, Detail::Values(change) if matches!(change.role, Role::Gradient | Role::ReceivedGradient));
    let is_large = location.relative_l2.is_none_or(|distance| distance > BY_OTHER_MASKS);
    let is_unexplained = cause.kind() == CauseKind::Unknown;
    if step.is_forward_unseen
        && is_of_gradient
        && is_unexplained
        && let Some(output) = totals::first_of_other_norm(step.logged)
    {
        (*location, *cause) = (output, Cause::OtherMathematics);
    }
    let draws = step.steps().iter().all(|step| step.find_role(&Role::Generator).is_some());
    let may_be_masks = has_masks
        && draws
        && is_large
        && (is_unexplained || cause.kind() == CauseKind::Rng)
        && location.phase >= Some(Phase::Rng);
    if may_be_masks && is_unexplained && step.is_forward_unseen {
        *cause = Cause::OtherMasks;
    }
    may_be_masks
}
