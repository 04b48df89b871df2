//! Says where a difference is and how large, in fields and in words.

use super::differences::{Changed, Difference, Measure};
use super::element::Element;
use super::{Location, Scope};
use crate::fingerprint::Values;
use crate::log::{Number, Phase, Slot};

/// `after_drift` says that the tensor differed anyway, so that its changed tag does not accuse it.
pub fn location(step: u64, rank: u32, difference: &Difference, after_drift: bool) -> Location {
    let at = |slot: &Slot, text: String| Location {
        microbatch: slot.microbatch,
        group: Some(slot.group.clone()),
        tensor: Some(slot.name.clone()),
        ..Location::new(step, rank, slot.phase, text)
    };
    match difference {
        Difference::Missing(slot) => at(slot, format!("{}: only the reference has it", slot.name)),
        Difference::Extra(slot) => at(slot, format!("{}: only the run has it", slot.name)),
        Difference::Form { slot, old, new } => at(slot, format!("{}: {old} became {new}", slot.name)),
        Difference::Setting { name, old, new } => {
            let text =
                format!("{name}: {} became {}", old.unwrap_or("(not set)"), new.unwrap_or("(not set)"));
            Location { tensor: Some((*name).into()), ..Location::new(step, rank, Phase::Optimizer, text) }
        }
        Difference::Bits(changed) => match culprit(changed, after_drift) {
            Some(slot) => sized(at(slot, slot.name.clone()), changed),
            None => {
                let unnamed = Location::new(
                    step,
                    rank,
                    changed.slot.phase,
                    format!("one of the {}", changed.slot.role.plural()),
                );
                sized(Location { microbatch: changed.slot.microbatch, ..unnamed }, changed)
            }
        },
    }
}

/// For two splits whose accumulated gradients happen to agree in every bit.
pub fn split_only(step: u64, rank: u32) -> Location {
    Location::new(
        step,
        rank,
        Phase::Data,
        "the batch is split differently, though the accumulated gradients agree".into(),
    )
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

/// Adds the element and the size to a location whose text so far is the tensor's name.
fn sized(mut location: Location, changed: &Changed) -> Location {
    let element = Element::of(changed);
    location.text += &element.as_ref().map_or(" differs".into(), |element| element_text(element, changed));
    let values = element.as_ref().and_then(|element| element.values);
    location.bit = element.as_ref().and_then(|element| element.bit);
    location.element = element.map(|element| element.index);
    (location.old, location.new) = values.map(|(old, new)| (Number(old), Number(new))).unzip();

    let Some(measure) = changed.measure() else { return location };
    let mut distance = measure.distance;
    if let Some((old, new)) = values {
        distance.absolute = (new - old).abs();
    }
    let relative = distance.relative();
    let resolution = if changed.slot.dtype.needs_f64() { 1e-14 } else { 2.0 * f64::from(f32::EPSILON) };
    location.relative_l2 =
        Some(relative).filter(|relative| relative.is_finite() && !measure.finiteness_differs());
    location.below_resolution =
        values.is_none() && location.relative_l2.is_some_and(|relative| relative < resolution);
    let is_own = changed.own.is_some() || measure.value_count == changed.slot.value_count(changed.shape);
    location.measured_over = Some(if is_own { Scope::Tensor } else { Scope::Role });

    let over = if is_own { String::new() } else { format!(" over all {}", changed.slot.role.plural()) };
    location.text += &match location.relative_l2 {
        _ if changed.slot.dtype.epsilon().is_none() => String::new(),
        _ if location.below_resolution => {
            format!("; relative L2{over} below the resolution of {:.1}", Number(resolution))
        }
        Some(relative) => format!("; relative L2{over} {:.2}", Number(relative)),
        None if values.is_some() => String::new(),
        None if measure.finiteness_differs() => {
            format!(
                "; non-finite values{over}: {} in the reference, {} in the run",
                non_finite(&measure.reference),
                non_finite(&measure.run)
            )
        }
        None => format!("; L2 distance{over} {:.2}, from a reference of zeros", Number(distance.absolute)),
    };
    location
}

fn element_text(element: &Element, changed: &Changed) -> String {
    let index = if changed.shape.is_empty() { String::new() } else { format!("{:?}", element.index) };
    let change = element.values.map_or("only this element changed".into(), |(old, new)| {
        let differ_at =
            |digits: &usize| format!("{:.digits$}", Number(old)) != format!("{:.digits$}", Number(new));
        let digits =
            if changed.slot.dtype.epsilon().is_some() { (4..10).find(differ_at).unwrap_or(4) } else { 10 };
        format!("{:.digits$} became {:.digits$}", Number(old), Number(new))
    });
    let bit = element.bit.map(|bit| format!(" (bit {bit} flipped)")).unwrap_or_default();
    format!("{index}: {change}{bit}")
}

fn non_finite(values: &Values) -> String {
    match (values.nan, values.infinite) {
        (0, 0) => "none".into(),
        (nan, 0) => format!("{nan} NaN"),
        (0, infinite) => format!("{infinite} infinite"),
        (nan, infinite) => format!("{nan} NaN and {infinite} infinite"),
    }
}
