//! Rules on paired steps. Each judge weighs differences in its own way, and the [`Court`] keeps what follows from that.

mod court;
mod exact;
mod rounding;
mod rulings;
mod tolerance;
mod widened;

use super::Comparison;
use super::evidence::PairedStep;
use super::setup::Setup;
use crate::verdict::{Cause, Gap};
pub use court::Court;
pub use rounding::{first_limit, rounding_limit};
pub use widened::LIMIT as WIDENED_LIMIT;

/// What a judge makes of one difference.
#[derive(Clone)]
enum Ruling {
    Passed,
    /// It is beyond its limit, and rounding could have taken it there.
    Unverified(Blame),
    /// The logs do not tell its size.
    Unsized,
    /// It is too large, so an earlier tensor that has not passed may be where it began.
    TooLarge(Blame, Cause),
    /// It is a fault whatever came before it.
    Fault(Cause),
}

impl Ruling {
    fn convicts(&self) -> bool {
        matches!(self, Self::TooLarge(..) | Self::Fault(_))
    }

    fn passes(&self) -> bool {
        matches!(self, Self::Passed)
    }
}

/// Whom the evidence is against.
#[derive(Clone, Copy, PartialEq)]
enum Blame {
    Tensor,
    Role,
}

/// What the steps before this one have shown.
#[derive(Default)]
struct Past {
    /// Training steps in which every bit agreed, before the first that differed.
    identical_steps: u64,
    has_differed: bool,
    /// Once a step is unverified, no later size means anything.
    is_unverified: bool,
}

trait Judge: Send {
    /// Gives one ruling for each of the step's differences.
    fn weigh(&mut self, step: &PairedStep, setup: &Setup, past: &Past) -> Vec<Ruling>;

    /// Is told of a step that has passed, whether or not it had differences.
    fn count_verified(&mut self, _step: &PairedStep) {}

    /// Adds what it has measured to the result.
    fn report(&self, _comparison: &mut Comparison, _gaps: &mut Vec<Gap>) {}

    /// The relative distance that the gradients were allowed in the latest step.
    fn gradient_limit(&self) -> Option<f64> {
        None
    }
}
