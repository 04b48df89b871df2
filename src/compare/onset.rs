//! What a first difference must look like to be rounding, beside being small.

use super::differences::Changed;
use super::element::Element;
use super::limits;
use super::noise::COARSE;
use crate::log::Phase;

const FLOAT32: f64 = f32::EPSILON as f64;

/// Whether only last places have changed, as a fused optimizer or a rare tie in 16 bits changes them.
pub fn is_in_last_places(changed: &Changed, epsilon: f64) -> bool {
    let is_update = matches!(changed.slot.phase, Phase::Optimizer | Phase::State | Phase::Final);
    if let Some(Element { values: Some((old, new)), .. }) = Element::of(changed) {
        let scale = old.abs().max(changed.measure().map_or(0.0, |measure| measure.typical_magnitude()));
        return (new - old).abs() <= 2.0 * epsilon * scale && (is_update || epsilon > COARSE);
    }
    let distance = changed.measure().map_or(f64::INFINITY, |measure| measure.distance.relative());
    if is_update {
        return distance <= (epsilon / 2.0).max(8.0 * epsilon.min(FLOAT32));
    }
    epsilon > COARSE
        && distance <= epsilon / 8.0
        && change_of_norm(changed) <= (32.0 * epsilon / count(changed)).max(4.0 * FLOAT32)
}

/// Whether its norm has moved as little as another kernel for the same operator would move it.
pub fn keeps_its_norm(changed: &Changed, epsilon: f64) -> bool {
    change_of_norm(changed) <= (epsilon * (0.125 + 1.0 / count(changed).sqrt())).max(64.0 * FLOAT32)
}

/// Whether one element has changed in a tensor of many, and by more than rounding changes any.
pub fn is_large_lone_element(changed: &Changed, epsilon: f64) -> bool {
    let values = Element::of(changed).filter(|element| element.is_telling).and_then(|element| element.values);
    values.is_some_and(|(old, new)| {
        let scale = old.abs().max(changed.measure().map_or(0.0, |measure| measure.typical_magnitude()));
        !new.is_finite() || (new - old).abs() > limits::at_onset(epsilon) * scale
    })
}

/// It is measured against at least what is typical in its role, since a tensor may be nothing but noise.
fn change_of_norm(changed: &Changed) -> f64 {
    let floor = limits::FLOOR * changed.typical_in_role() * count(changed).sqrt();
    changed.norms.map_or(0.0, |[old, new]| (new - old).abs() / old.max(floor).max(f64::MIN_POSITIVE))
}

fn count(changed: &Changed) -> f64 {
    changed.slot.value_count(changed.shape).max(1) as f64
}
