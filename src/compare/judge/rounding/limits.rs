//! How far a tensor may be from its reference and pass. Only the reference's dtype and calibration set that.

use crate::compare::evidence::Pair;
use crate::log::Role;

/// Above this ε, a dtype has 16 bits or fewer.
pub const COARSE: f64 = 1e-5;
/// No gradient passes that is further off than this, and no other tensor that is further off than that.
const CAP_OF_GRADIENTS: f64 = 0.12;
const CAP: f64 = 0.3;
/// Adam takes a full step in the direction of however small a gradient, so weights part by more than their gradients.
const BY_OPTIMIZER: f64 = 16.0;
/// Another kernel rounds otherwise than twins do, by up to this many times as much.
const TIMES_THE_TWINS: f64 = 6.0;

/// Relative sizes. Noise is nearly orthogonal to a tensor, so it moves the norm by less than the distance.
#[derive(Clone, Copy)]
pub struct Limits {
    pub norm: f64,
    pub distance: f64,
    /// For the distance of all tensors of its role together.
    pub role: f64,
}

/// How much of an optimizer's work a tensor holds.
#[derive(Clone, Copy, PartialEq)]
pub enum Moved {
    Not,
    ByOptimizer,
    /// The reference has a gradient that is nothing but rounding, so a bias and what it feeds wander in any two runs.
    Freely,
}

/// The relative L2 distance up to which a first difference is rounding.
pub fn first_limit(epsilon: f64) -> f64 {
    match epsilon {
        // The sums in a sketch have more error than one float64 ε.
        ..1e-10 => 1e-10,
        ..COARSE => 256.0 * epsilon,
        _ => (8.0 * epsilon).min(CAP_OF_GRADIENTS),
    }
}

/// The relative L2 distance beyond which an explanation may take a difference for real, after this much drift.
pub fn rounding_limit(epsilon: f64, drift: f64) -> f64 {
    (if epsilon > COARSE { 2.0 } else { 1.0 } * first_limit(epsilon)).max(30.0 * drift)
}

impl Limits {
    /// Each of the `updates` adds its rounding. `twins_of_role` is the twins' largest distance in this role so far.
    pub fn of(pair: &Pair, epsilon: f64, updates: u64, twins_of_role: f64, moved: Moved) -> Self {
        let by_dtype = first_limit(epsilon) * updates.max(1) as f64;
        let limit = |twins: Option<f64>, may_wander: bool| {
            let own = twins.map_or(by_dtype, |noise| {
                (TIMES_THE_TWINS * noise.max(twins_of_role)).max(by_dtype.min(CAP_OF_GRADIENTS) / 4.0)
            });
            match moved {
                Moved::Not => own.min(CAP_OF_GRADIENTS),
                Moved::Freely if may_wander => CAP,
                _ => (BY_OPTIMIZER * own).min(CAP),
            }
        };
        let twins = pair.sides[0].twins;
        let may_wander = pair.is_vector() || pair.slot().role == Role::Activation;
        Self {
            norm: limit(twins.map(|twins| 2.0 * twins.norm), may_wander) / 2.0,
            distance: limit(twins.map(|twins| twins.distance), may_wander),
            role: limit(twins.map(|twins| twins.role), true),
        }
    }
}
