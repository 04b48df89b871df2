//! Finds one factor between all gradients of two steps. Norms are exact, so the factor is too.

use std::collections::HashMap;

use super::Judged;
use crate::compare::differences::Measure;
use crate::compare::limits::rounding_limit;
use crate::log::{Role, Step};
use crate::verdict::{Cause, Detail, Finding, Lost, Scope, Size};

/// A factor explains the gradients if it leaves no more than this share of what it does, and of them.
const SHARE_OF_CHANGE: f64 = 0.2;
const SHARE_OF_GRADIENTS: f64 = 0.05;
/// A gradient below this share of all may be nothing but noise.
const FLOOR: f64 = 1e-3;

pub fn explain(Finding { location, cause }: &mut Finding, judged: &Judged, drift: f64) -> Option<()> {
    let Detail::Values(change) = &mut location.detail else { return None };
    let limit = rounding_limit(judged.epsilon.unwrap_or(f32::EPSILON.into()), drift).min(SHARE_OF_GRADIENTS);
    let role = match change.role {
        Role::Loss | Role::ActivationGradient | Role::Gradient => Role::Gradient,
        Role::ReceivedGradient => Role::ReceivedGradient,
        _ => return None,
    };
    let (factor, residual) = fit(judged.steps, &role)?;
    let gap = (factor - 1.0).abs();
    if residual > limit || residual >= SHARE_OF_CHANGE * gap / factor.max(1.0) {
        return None;
    }
    // A change before the loss, such as a temperature, can scale the gradients much as a factor would.
    if let (Role::Loss, Some((old, new))) = (&change.role, location.old.zip(location.new))
        && (new.0 / old.0 - factor).abs() >= SHARE_OF_CHANGE * gap
    {
        return None;
    }
    let in_backward = fit(judged.steps, &Role::Gradient).map(|(factor, _)| factor);
    let is_after_backward = role == Role::ReceivedGradient
        && in_backward.is_some_and(|own| (own - 1.0).abs() < SHARE_OF_CHANGE * gap);
    let scales = judged.steps.map(Step::loss_scale);
    let is_of_scaler = (scales[1] / scales[0] - factor).abs() < SHARE_OF_CHANGE * gap;
    let restored = judged.steps[1].context.restored.as_ref().filter(|restored| restored.number > 0);
    *cause = match (is_of_scaler && role == Role::Gradient, restored) {
        (true, Some(restored)) => Cause::Restore { from: restored.number, lost: Lost::LossScale(scales) },
        (true, None) => Cause::OtherLossScale(scales),
        (false, _) => Cause::GradientScale { factor, is_after_backward },
    };
    if change.role == role && location.tensor.is_some() {
        change.size = Size::Relative(gap);
        (location.relative_l2, location.measured_over) = (Some(gap), Some(Scope::Tensor));
    }
    Some(())
}

/// The factor between the two sides' tensors of this role, and the largest relative difference that it leaves.
fn fit(steps: [&Step; 2], role: &Role) -> Option<(f64, f64)> {
    let roles = [steps[0].find_last_role(role)?, steps[1].find_last_role(role)?];
    let [old, new] = [0, 1].map(|side| {
        let step = steps[side];
        let named = |&slot: &usize| Some((&step.layout.slots[slot].name, f64::from(step.norm(slot)?)));
        step.layout.roles[roles[side]].iter().map(named).collect::<Option<HashMap<_, _>>>()
    });
    let (old, new) = old.zip(new).filter(|(old, new)| old.len() == new.len())?;
    let [reference, run] = [0, 1].map(|side| &steps[side].roles[roles[side]].fingerprint);
    let factor = Some(run.norm() / reference.norm()).filter(|factor| factor.is_finite())?;
    if factor == 0.0 {
        return Some((0.0, 0.0));
    }
    let mut residual = Measure::new(reference, run, 0).turn();
    for (name, norm) in old {
        residual = residual.max((new.get(name)? / factor - norm).abs() / norm.max(FLOOR * reference.norm()));
    }
    Some((factor, residual))
}
