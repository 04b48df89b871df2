//! Which ε each tensor is judged by: that of its own dtype, or of anything coarser that has fed it.

use std::collections::HashSet;

use super::{COARSE, FLOAT32, module_of};
use crate::compare::align::Alignment;
use crate::compare::differences::Difference;
use crate::compare::setup::Setup;
use crate::log::{Phase, Role, Slot, Step};

/// A float32 that was cast from 16 bits has none of these set, and so has a sum of such words.
const LOW_BITS: u64 = 0xfff;

#[derive(Default)]
pub struct Precision {
    /// The coarsest ε among the tensors that have differed so far.
    fed: f64,
}

impl Precision {
    pub fn fed(&self) -> f64 {
        self.fed
    }

    pub fn of_each(
        &mut self,
        setup: &Setup,
        alignment: &Alignment,
        reference: &Step,
        differences: &[Difference],
    ) -> Vec<f64> {
        let lowest =
            [setup.epsilon, alignment.epsilon].into_iter().flatten().reduce(f64::max).unwrap_or(FLOAT32);
        // Across splits and layouts the forward passes differ unseen.
        // In a widened run, something that no tensor shows has stayed narrow.
        if alignment.splits.is_some() || setup.is_across_layouts || setup.is_widened {
            self.fed = self.fed.max(lowest);
        }
        let wide = if self.fed < lowest && !setup.has_coarse_products {
            wide_layers(reference)
        } else {
            HashSet::new()
        };
        let is_computed_in_own_dtype = |slot: &Slot| match slot.role {
            _ if slot.phase == Phase::Init => true,
            Role::Parameter | Role::State { .. } => true,
            Role::ReceivedGradient => !setup.is_distributed,
            Role::Activation => wide.contains(slot.name.as_str()),
            Role::Gradient => wide.contains(module_of(slot.owner())),
            _ => false,
        };
        let epsilon_of = |difference: &Difference| {
            if let Some(slot) = difference.slot()
                && let Some(own) = slot.dtype.epsilon()
            {
                // An EMA copy in 16 bits feeds nothing.
                if matches!(slot.phase, Phase::State | Phase::Final) {
                    return own;
                }
                self.fed = self.fed.max(own).max(if is_computed_in_own_dtype(slot) { own } else { lowest });
            }
            if self.fed > 0.0 { self.fed } else { lowest }
        };
        differences.iter().map(epsilon_of).collect()
    }
}

/// The layers with a weight matrix whose output fills all the digits of a wide dtype, which autocast would not.
fn wide_layers(step: &Step) -> HashSet<&str> {
    let slots = || step.layout.slots.iter().zip(0..);
    let matrices =
        slots().filter(|(slot, index)| slot.role == Role::Parameter && step.shapes[*index].len() == 2);
    let layers: HashSet<_> = matrices.filter_map(|(slot, _)| slot.name.strip_suffix(".weight")).collect();
    let is_wide = |(slot, index): &(&Slot, usize)| {
        slot.role == Role::Activation
            && slot.dtype.epsilon().is_some_and(|epsilon| epsilon < COARSE)
            && layers.contains(slot.name.as_str())
            && step.own_fingerprint(*index).is_some_and(|own| own.bits.sum & LOW_BITS != 0)
    };
    slots().filter(is_wide).map(|(slot, _)| slot.name.as_str()).collect()
}
