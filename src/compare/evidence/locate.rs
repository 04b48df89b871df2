//! Says where a difference is, and how large.

use super::{Element, Item, Measure, Pair, PairedStep};
use crate::log::{Number, Phase, Slot};
use crate::verdict::{Detail, Location, Scope, Size, ValueChange};

impl PairedStep<'_> {
    /// `is_accused` says that the evidence is against this very tensor, and not only against its role.
    pub fn locate(&self, item: &Item, is_accused: bool) -> Location {
        let location = self.place_of(item, is_accused);
        let is_of_one_rank = self.logged[1].len() == 1 || matches!(item, Item::Fault(_));
        Location { is_rank_known: location.is_rank_known && is_of_one_rank, ..location }
    }

    fn place_of(&self, item: &Item, is_accused: bool) -> Location {
        let (step, rank) = (self.number, self.rank);
        match item {
            Item::Pair(pair) => of_pair(step, rank, pair, is_accused),
            Item::Lone(side, tensor) => Location::of_slot(step, rank, &tensor.slot, Detail::OnlyIn(*side)),
            Item::Form(sides) => {
                let forms = sides.each_ref().map(|side| (side.slot.dtype, side.shape.to_vec()));
                Location {
                    in_run: sides[1].logged_as.clone(),
                    ..Location::of_slot(step, rank, &sides[0].slot, Detail::Form(forms))
                }
            }
            Item::Setting { name, values } => Location {
                tensor: Some(name.clone()),
                ..Location::new(step, rank, Phase::Optimizer, Detail::Setting(values.clone()))
            },
            Item::Sum(kind, phase, norms) => Location::new(step, rank, *phase, Detail::Sum(*kind, *norms)),
            Item::Fault(finding) => finding.location.clone(),
        }
    }
}

fn culprit<'a>(pair: &'a Pair, is_accused: bool) -> Option<&'a Slot> {
    if pair.is_named && (is_accused || pair.own_measure().is_some() || pair.role.changed_tensors == 1) {
        return Some(pair.slot());
    }
    pair.role.peak.as_ref().filter(|_| pair.role.measure.as_ref().is_some_and(Measure::has_outlier))
}

fn of_pair(step: u64, rank: u32, pair: &Pair, is_accused: bool) -> Location {
    let (slot, element) = (pair.slot(), Element::of(pair));
    let values = element.as_ref().and_then(|element| element.values);
    let (size, relative_l2) = size(pair, values);
    let detail = Detail::Values(ValueChange { role: slot.role.clone(), is_float: pair.is_float(), size });
    let place = match culprit(pair, is_accused) {
        Some(culprit) => Location {
            in_run: pair.sides[1]
                .logged_as
                .clone()
                .filter(|own| culprit.name == slot.name && *own != slot.name),
            ..Location::of_slot(step, rank, culprit, detail)
        },
        None => Location { microbatch: slot.microbatch, ..Location::new(step, rank, slot.phase, detail) },
    };
    let measured_over = match (pair.own_measure(), &pair.role.measure) {
        (None, Some(_)) => Some(Scope::Role),
        (own, _) => (own.is_some() || relative_l2.is_some()).then_some(Scope::Tensor),
    };
    Location {
        bit: element.as_ref().and_then(|element| element.bit),
        element: element.map(|element| element.index),
        old: values.map(|(old, _)| Number(old)),
        new: values.map(|(_, new)| Number(new)),
        relative_l2,
        measured_over,
        ..place
    }
}

/// The size, and the relative distance if there is a finite one. `values` are those of a lone changed element.
fn size(pair: &Pair, values: Option<(f64, f64)>) -> (Size, Option<f64>) {
    let Some(measure) = pair.measure() else {
        let in_norm =
            pair.norms().map(|[old, new]| (new - old).abs() / old).filter(|change| change.is_finite());
        return (in_norm.map_or(Size::Unknown, Size::OfNorm), in_norm);
    };
    let mut distance = measure.distance;
    if let Some((old, new)) = values {
        distance.absolute = (new - old).abs();
    }
    let resolution = if pair.slot().dtype.needs_f64() { 1e-14 } else { 2.0 * f64::from(f32::EPSILON) };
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
