//! Tensors that only one side has.

use super::align::{Alignment, Item};
use super::differences::is_essential;
use super::noise::Noise;
use crate::log::{Role, Step};
use crate::verdict::{self, Coverage, Side};

/// A lone tensor that the step cannot do without is no gap, but a difference.
pub fn add_lone_tensors(
    coverage: &mut Coverage,
    noise: &Noise,
    alignment: &Alignment,
    steps: [&Step; 2],
    allows_rounding: bool,
) {
    for &item in &alignment.items {
        let (side, step, index) = match item {
            Item::Missing(slot) => (Side::Reference, steps[0], slot),
            Item::Extra(slot) => (Side::Run, steps[1], slot),
            Item::Both(..) | Item::Setting(..) => continue,
        };
        let slot = &step.layout.slots[index];
        if !is_essential(slot) && !noise.excuses_absence(slot) {
            let is_map = allows_rounding && is_attention_map(step, index);
            coverage.add_lone_name(
                side,
                if is_map { verdict::Item::AttentionMap } else { verdict::Item::Tensor },
                &slot.name,
            );
        }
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
