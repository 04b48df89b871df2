//! Sorts the tensors that only one side has into differences and gaps.

use std::collections::HashMap;

use crate::compare::evidence::{Tensor, is_inner_output};
use crate::log::{Phase, Role, Slot, Step};
use crate::verdict::{Item, Side};

#[derive(Default)]
pub struct Lone {
    /// Whether the user has allowed other kernels, which may have other inner outputs.
    pub allows_other_kernels: bool,
    /// Whether the sides are other code or another layout, or are widened.
    pub may_keep_other_state: bool,
    /// Whether `torch.compile` hides parts of each side's forward pass.
    pub is_compiled: [bool; 2],
    /// The first tag of each that may be a constant.
    pub first_tags: HashMap<String, Option<u32>>,
}

impl Lone {
    /// What it is listed as. `None` if the step is another step without it, which is a difference.
    pub fn sort(&mut self, side: Side, Tensor { slot, tag, .. }: &Tensor, step: &Step) -> Option<Item> {
        let mut stands_still = || self.first_tags.entry(slot.name.clone()).or_insert(*tag) == tag;
        let is_hidden = self.is_compiled[side.other() as usize] && is_hidden_by_compiler(slot);
        Some(match &slot.role {
            _ if is_hidden => {
                if self.allows_other_kernels {
                    Item::Compiled
                } else {
                    Item::Tensor
                }
            }
            _ if self.allows_other_kernels && is_inner_output(step, slot) => Item::InnerOutput,
            // A model that stands still could only have mattered through the loss. One that moves is a result in itself.
            Role::Frozen | Role::Companion { .. } if side == Side::Run || stands_still() => Item::Untrained,
            Role::Buffer if self.may_keep_other_state && (slot.phase == Phase::Init || stands_still()) => {
                Item::OfOtherCode
            }
            // A master weight shows in its parameter.
            Role::State { state } if self.may_keep_other_state && state == "master" => Item::OfOtherCode,
            Role::Parameter | Role::Buffer | Role::Gradient | Role::ReceivedGradient | Role::State { .. } => {
                return None;
            }
            _ => Item::Tensor,
        })
    }
}

/// A model that is only called inside a compiled function is found after it has changed its buffers.
fn is_hidden_by_compiler(slot: &Slot) -> bool {
    match slot.role {
        Role::Input | Role::Generator | Role::Activation | Role::ActivationGradient => true,
        Role::Buffer => slot.phase == Phase::Init,
        _ => false,
    }
}
