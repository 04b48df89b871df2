//! Finds one factor between all gradients of two steps. Norms are exact, so the factor is too.

use crate::compare::evidence::{Measure, PairedStep};
use crate::compare::judge::rounding_limit;
use crate::log::{Role, Step};
use crate::verdict::{Cause, Detail, Finding, Lost, Scope, Size};

/// A factor explains the gradients if it leaves no more than this share of what it does, and of them.
const SHARE_OF_CHANGE: f64 = 0.2;
const SHARE_OF_GRADIENTS: f64 = 0.05;
/// A gradient below this share of all may be nothing but noise.
const FLOOR: f64 = 1e-3;

pub fn explain(
    Finding { location, cause }: &mut Finding,
    step: &PairedStep,
    epsilon: Option<f64>,
    drift: f64,
) -> Option<()> {
    let Detail::Values(change) = &mut location.detail else { return None };
    let limit = rounding_limit(epsilon.unwrap_or(f32::EPSILON.into()), drift).min(SHARE_OF_GRADIENTS);
    let role = match change.role {
        Role::Loss | Role::ActivationGradient | Role::Gradient => Role::Gradient,
        Role::ReceivedGradient => Role::ReceivedGradient,
        _ => return None,
    };
    let (factor, residual) = fit(step, &role)?;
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
    let in_backward = fit(step, &Role::Gradient).map(|(factor, _)| factor);
    let is_after_backward = role == Role::ReceivedGradient
        && in_backward.is_some_and(|own| (own - 1.0).abs() < SHARE_OF_CHANGE * gap);
    let scales = step.steps().map(Step::loss_scale);
    let is_of_scaler = (scales[1] / scales[0] - factor).abs() < SHARE_OF_CHANGE * gap;
    let restored = step.steps()[1].context.restored.as_ref().filter(|restored| restored.number > 0);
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
fn fit(step: &PairedStep, role: &Role) -> Option<(f64, f64)> {
    let last = step.pairs().filter(|pair| pair.slot().role == *role).last()?;
    let pairs = || {
        step.pairs()
            .filter(|pair| (&pair.slot().role, pair.slot().microbatch) == (role, last.slot().microbatch))
    };
    let norms = pairs().map(|pair| pair.norms()).collect::<Option<Vec<_>>>()?;
    let [reference, run] = [0, 1].map(|side| norms.iter().map(|norms| norms[side]).fold(0.0, libm::hypot));
    let factor = Some(run / reference).filter(|factor| factor.is_finite())?;
    if factor == 0.0 {
        return Some((0.0, 0.0));
    }
    let residuals = norms.iter().map(|[old, new]| (new / factor - old).abs() / old.max(FLOOR * reference));
    Some((factor, residuals.fold(last.role.measure.as_ref().map_or(0.0, Measure::turn), f64::max)))
}
