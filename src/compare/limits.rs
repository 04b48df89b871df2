//! The limits that need no history: those at the onset, and the user's own.

use super::Tolerance;
use super::differences::Changed;

/// How many times the largest drift so far a value may differ by, if nothing else is known of it.
const JUMP: f64 = 30.0;
/// A tensor is measured against at least this share of what is typical in its role, so that one
/// that is mathematically zero does not decide by its relative error.
pub const FLOOR: f64 = 0.1;

/// The relative L2 distance up to which a first difference is rounding.
pub fn at_onset(epsilon: f64) -> f64 {
    match epsilon {
        // The sums in a sketch have more error than one float64 ε.
        ..1e-10 => 1e-10,
        ..1e-5 => 256.0 * epsilon,
        _ => (16.0 * epsilon).min(0.5),
    }
}

/// The relative L2 distance up to which a difference is rounding, after this much drift.
pub fn rounding_limit(epsilon: f64, drift: f64) -> f64 {
    at_onset(epsilon).max(JUMP * drift)
}

/// Whether a change is beyond the user's own limits.
pub fn exceeds_tolerance(changed: &Changed, tolerance: Tolerance) -> bool {
    changed.measure().is_some_and(|measure| {
        let typical = changed.typical_in_role();
        let norm = measure.distance.reference_norm.max(FLOOR * typical * (measure.value_count as f64).sqrt());
        measure.finiteness_differs()
            || !tolerance.allows(measure.distance.absolute, norm, measure.value_count)
    })
}
