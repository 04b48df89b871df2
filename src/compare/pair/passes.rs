//! Undoes what two sides may do otherwise in their passes without training otherwise: splitting and scaling.

use std::collections::HashMap;

use super::flat::Flat;
use crate::log::{Phase, Role, Slot};

const LOSS_SCALE: &str = "loss_scale";

/// Keeps what does not depend on how the batch is cut. The last microbatch's gradients hold the sum.
pub fn across_splits(flats: &mut [Flat; 2], microbatches: [u32; 2]) {
    let mut added = HashMap::<String, [usize; 2]>::new();
    for (side, flat) in flats.iter().enumerate() {
        for tensor in flat.tensors.iter().filter(|tensor| tensor.slot.role == Role::Custom) {
            added.entry(tensor.slot.name.clone()).or_default()[side] += 1;
        }
    }
    for (flat, microbatches) in flats.iter_mut().zip(microbatches) {
        flat.tensors.retain(|tensor| match tensor.slot.role {
            Role::Generator => tensor.slot.microbatch.unwrap_or(0) == 0,
            Role::Gradient => tensor.slot.microbatch == microbatches.checked_sub(1),
            // What a script adds once a step is of the whole batch.
            Role::Custom => added[&tensor.slot.name].iter().all(|&count| count <= 1),
            _ => tensor.slot.microbatch.is_none(),
        });
    }
}

pub fn has_loss_scale(flat: &Flat) -> bool {
    flat.settings.iter().any(|(name, _)| name.ends_with(LOSS_SCALE))
}

pub fn forget_loss_scale(flat: &mut Flat) {
    flat.settings.retain(|(name, _)| !name.ends_with(LOSS_SCALE));
}

/// A loss scaler multiplies all that backward computes, and divides by the same before the optimizer.
pub fn unscale(flat: &mut Flat, scale: f64) {
    forget_loss_scale(flat);
    let is_scaled = |slot: &Slot| {
        scale != 1.0 && matches!(slot.phase, Phase::Loss | Phase::Backward) && slot.role != Role::Custom
    };
    for tensor in flat.tensors.iter_mut().filter(|tensor| is_scaled(&tensor.slot)) {
        (tensor.norm, tensor.is_unscaled) = (tensor.norm.map(|norm| norm / scale), true);
        tensor.own.iter_mut().for_each(|own| own.to_mut().values.divide(scale));
    }
    let sums = flat.roles.iter_mut().filter(|role| is_scaled(role.peak)).filter_map(|role| role.sum.as_mut());
    sums.for_each(|(sum, _)| sum.to_mut().values.divide(scale));
}
