//! Tensors that only one side has.

use std::collections::HashMap;

use super::align::{Alignment, Item};
use super::differences::is_essential;
use super::noise::Noise;
use super::widened::is_inner;
use crate::log::{Header, Phase, Role, Slot, Step};
use crate::verdict::{self, Coverage, Side};

pub struct LoneTensors {
    allows_rounding: bool,
    is_widened: bool,
    /// Whether `torch.compile` hides parts of the run's forward pass, and whether of the reference's.
    is_other_compiled: [bool; 2],
    /// The first tag of each untrained tensor that only the reference has.
    untrained: HashMap<String, u32>,
}

impl LoneTensors {
    pub fn new(allows_rounding: bool, [reference, run]: [&Header; 2]) -> Self {
        Self {
            allows_rounding,
            is_widened: run.widening().is_float64(),
            is_other_compiled: [run.compiled, reference.compiled],
            untrained: HashMap::new(),
        }
    }

    /// Lists those of a new alignment. One that the step cannot do without is no gap, but a difference.
    pub fn add(&self, coverage: &mut Coverage, noise: &Noise, alignment: &Alignment, steps: [&Step; 2]) {
        for (side, index) in alignment.items.iter().filter_map(lone).chain(alignment.unseen.iter().copied()) {
            let step = steps[side as usize];
            let slot = &step.layout.slots[index];
            let is_hidden = self.is_hidden(side, slot);
            let item = match self.allows_rounding {
                _ if self.is_widened && is_inner(step, slot) => verdict::Item::InnerOutput,
                _ if self.is_master(slot) => verdict::Item::OfOtherCode,
                _ if (is_essential(slot) && !is_hidden) || noise.excuses_absence(slot) => continue,
                _ if slot.role.is_untrained() => verdict::Item::Untrained,
                true if is_hidden => verdict::Item::Compiled,
                true if is_attention_map(step, index) => verdict::Item::AttentionMap,
                _ => verdict::Item::Tensor,
            };
            coverage.add_lone_name(side, item, &slot.name);
        }
    }

    /// A model that stands still could only have mattered through the loss. One that moves is a result in itself.
    pub fn follow(&mut self, coverage: &mut Coverage, alignment: &Alignment, reference: &Step) {
        for item in alignment.items.iter().filter(|_| !alignment.is_one_to_one) {
            if let Item::Missing(index) = *item
                && let Slot { name, role, .. } = &reference.layout.slots[index]
                && role.is_untrained()
                && *self.untrained.entry(name.clone()).or_insert(reference.tags[index])
                    != reference.tags[index]
            {
                coverage.add_lone_name(Side::Reference, verdict::Item::Tensor, name);
            }
        }
    }

    /// A model that is only called inside a compiled function is found after it has changed its buffers.
    pub fn set_unseen_apart(&self, alignment: &mut Alignment, steps: [&Step; 2]) {
        let is_unseen = |&(side, index): &(Side, usize)| {
            let slot = &steps[side as usize].layout.slots[index];
            is_essential(slot) && (self.is_hidden(side, slot) || self.is_master(slot))
        };
        let unseen = alignment.items.extract_if(.., |item| lone(item).filter(is_unseen).is_some());
        alignment.unseen = unseen.filter_map(|item| lone(&item)).collect();
    }

    /// Once widened, a master weight equals its parameter, which is compared.
    fn is_master(&self, slot: &Slot) -> bool {
        self.is_widened && matches!(&slot.role, Role::State { state } if state == "master")
    }

    fn is_hidden(&self, side: Side, slot: &Slot) -> bool {
        self.is_other_compiled[side as usize]
            && match slot.role {
                Role::Input | Role::Generator | Role::Activation | Role::ActivationGradient => true,
                Role::Buffer => slot.phase == Phase::Init,
                _ => false,
            }
    }
}

fn lone(item: &Item) -> Option<(Side, usize)> {
    match *item {
        Item::Missing(slot) => Some((Side::Reference, slot)),
        Item::Extra(slot) => Some((Side::Run, slot)),
        Item::Both(..) | Item::Setting(..) => None,
    }
}

/// Plain attention returns its weights beside its result, and a fused kernel never has them.
fn is_attention_map(step: &Step, index: usize) -> bool {
    let slot = &step.layout.slots[index];
    let name = slot.name.strip_suffix(".grad").unwrap_or(&slot.name).to_lowercase();
    matches!(slot.role, Role::Activation | Role::ActivationGradient)
        && step.shapes[index].len() == 4
        && name.ends_with("[1]")
        && (name.contains("attn") || name.contains("attention"))
}
