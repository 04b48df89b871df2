//! Says where a difference is, and how large.

use super::differences::{Changed, Difference, Measure};
use super::element::Element;
use crate::log::{Number, Phase, Slot};
use crate::verdict::{Detail, Location, Scope, Side, Size, ValueChange};

/// `after_drift` says that the tensor differed anyway, so that its changed tag does not accuse it.
pub fn location(step: u64, rank: u32, difference: &Difference, after_drift: bool) -> Location {
    let at = |slot, detail| Location::of_slot(step, rank, slot, detail);
    match difference {
        Difference::Missing(slot) => at(slot, Detail::OnlyIn(Side::Reference)),
        Difference::Extra(slot) => at(slot, Detail::OnlyIn(Side::Run)),
        Difference::Form { slot, forms } => at(slot, Detail::Form(forms.clone())),
        Difference::Setting { name, old, new } => {
            let detail = Detail::Setting([old, new].map(|value| value.map(String::from)));
            Location { tensor: Some((*name).into()), ..Location::new(step, rank, Phase::Optimizer, detail) }
        }
        Difference::Bits(changed) => of_bits(step, rank, changed, culprit(changed, after_drift)),
    }
}

/// Whether the run holds a value far beyond any in the reference, or a new non-finite one.
pub fn has_outlier(measure: &Measure) -> bool {
    measure.run.max_abs() > 4.0 * measure.reference.max_abs()
        || measure.run.non_finite() > measure.reference.non_finite()
}

fn culprit<'a>(changed: &Changed<'a>, after_drift: bool) -> Option<&'a Slot> {
    if changed.is_named && (!after_drift || changed.own.is_some() || changed.is_alone) {
        return Some(changed.slot);
    }
    changed.peak.filter(|_| changed.role.as_ref().is_some_and(has_outlier))
}

fn of_bits(step: u64, rank: u32, changed: &Changed, culprit: Option<&Slot>) -> Location {
    let (slot, element) = (changed.slot, Element::of(changed));
    let values = element.as_ref().and_then(|element| element.values);
    let (size, relative_l2) = size(changed, values);
    let is_float = slot.dtype.epsilon().is_some();
    let detail = Detail::Values(ValueChange { role: slot.role.clone(), is_float, size });
    let place = match culprit {
        Some(culprit) => Location::of_slot(step, rank, culprit, detail),
        None => Location { microbatch: slot.microbatch, ..Location::new(step, rank, slot.phase, detail) },
    };
    let scope = if changed.is_measured_alone() { Scope::Tensor } else { Scope::Role };
    Location {
        bit: element.as_ref().and_then(|element| element.bit),
        element: element.map(|element| element.index),
        old: values.map(|(old, _)| Number(old)),
        new: values.map(|(_, new)| Number(new)),
        relative_l2,
        measured_over: changed.measure().map(|_| scope),
        ..place
    }
}

/// The size, and the relative distance if there is a finite one. `values` are those of a lone changed element.
fn size(changed: &Changed, values: Option<(f64, f64)>) -> (Size, Option<f64>) {
    let Some(measure) = changed.measure() else { return (Size::Unknown, None) };
    let mut distance = measure.distance;
    if let Some((old, new)) = values {
        distance.absolute = (new - old).abs();
    }
    let resolution = if changed.slot.dtype.needs_f64() { 1e-14 } else { 2.0 * f64::from(f32::EPSILON) };
    let relative =
        Some(distance.relative()).filter(|relative| relative.is_finite() && !measure.finiteness_differs());
    let size = match relative {
        Some(relative) if values.is_none() && relative < resolution => Size::BelowResolution(resolution),
        Some(relative) => Size::Relative(relative),
        None if values.is_some() => Size::Unknown,
        None if measure.finiteness_differs() => {
            Size::NonFinite([measure.reference, measure.run].map(|side| [side.nan, side.infinite]))
        }
        None => Size::FromZeros(distance.absolute),
    };
    (size, relative)
}
