//! Gives the tensors of other code, or of ranks that are cut by hand, the names of the reference.

use std::collections::HashMap;
use std::mem::discriminant;

use super::flat::Flat;
use super::outputs::{Nearness, Outputs};
use super::ranks::without_rank;
use super::settings::Governors;
use super::weights::Weights;
use super::{names, outputs};
use crate::compare::CompareError;
use crate::compare::evidence::{Tensor, module_of};
use crate::log::{Header, Role, Slot, Step};
use crate::pattern::Rename;
use crate::verdict::{Paired, Side};

#[derive(Default)]
pub struct Port {
    weights: Weights,
    governors: Governors,
    /// They are paired in the first step, if the weights show other code.
    outputs: Option<Outputs>,
}

impl Port {
    /// Takes each side's initial tensors, and a step that shows the order of execution.
    pub fn new(
        initial: &[Flat; 2],
        steps: [&[Step]; 2],
        headers: &[Vec<Header>; 2],
        renames: &[Rename],
    ) -> Result<Self, CompareError> {
        let positions = steps.map(|ranks| {
            let slots = (0..)
                .zip(ranks)
                .flat_map(|(rank, step)| step.layout.slots.iter().map(move |slot| (rank, slot)));
            let outputs = slots
                .filter(|(_, slot)| slot.role == Role::Activation)
                .map(|(rank, slot)| (rank, slot.name.as_str()));
            outputs.zip(0..).collect::<Vec<_>>().into_iter().rev().collect::<HashMap<(u32, &str), usize>>()
        });
        let position = |side: usize, tensor: &Tensor| {
            let name = without_rank(&tensor.slot.name);
            let module = module_of(&name).split('[').next().unwrap_or_default();
            positions[side].get(&(tensor.rank, module)).copied().unwrap_or(usize::MAX)
        };
        let weights = Weights::new(initial.each_ref(), renames, position)?;
        Ok(Self { governors: Governors::new(headers, &weights), weights, outputs: None })
    }

    pub fn is_other_code(&self) -> bool {
        self.weights.is_port
    }

    /// The pairs that names alone would not have made.
    pub fn pairs(&self) -> impl Iterator<Item = &Paired> {
        self.weights.pairs.iter().filter(|pair| !pair.is_plain())
    }

    /// Takes the first step. `nearness` turns the relative distance of its gradients into how near two outputs must be.
    pub fn pair_outputs(
        &mut self,
        flats: &[Flat; 2],
        renames: &[Rename],
        nearness: impl Fn(f64) -> Nearness,
    ) {
        if !self.is_other_code() || self.outputs.is_some() {
            return;
        }
        let gradients = [0, 1].map(|side| {
            let received =
                flats[side].tensors.iter().filter(|tensor| tensor.slot.role == Role::ReceivedGradient);
            self.renamed(side, received.cloned().collect(), &mut |_, _| {})
        });
        let (mut change, mut norm) = (0.0, 0.0);
        for own in names::tensors(gradients, false) {
            if let [Some(old), Some(new)] = &own
                && let Some((distance, own)) =
                    outputs::distance(old, new).zip(old.norm).filter(|(distance, _)| distance.is_finite())
            {
                (change, norm) = (libm::hypot(change, distance * own), libm::hypot(norm, own));
            }
        }
        // Without gradients nothing speaks against a fault.
        let nearness = nearness(if norm > 0.0 { change / norm } else { f64::INFINITY });
        self.outputs = Some(Outputs::new(flats.each_ref(), &self.weights, renames, nearness));
    }

    /// `unpaired` is told of the inputs and outputs that the other code has nothing like.
    pub fn rename<'a>(
        &self,
        flats: &mut [Flat<'a>; 2],
        steps: [&'a [Step]; 2],
        unpaired: &mut dyn FnMut(Side, &Slot),
    ) {
        for ((side, flat), settings) in flats.iter_mut().enumerate().zip(self.governors.settings(steps)) {
            flat.tensors = self.renamed(side, std::mem::take(&mut flat.tensors), unpaired);
            flat.settings = settings;
        }
    }

    /// The parts of a fused weight get one name, and are added up.
    fn renamed<'a>(
        &self,
        side: usize,
        tensors: Vec<Tensor<'a>>,
        unpaired: &mut dyn FnMut(Side, &Slot),
    ) -> Vec<Tensor<'a>> {
        // A recorder that has cut a weight for the reference has not cut the gradient that autograd left.
        let is_cut = self.weights.pairs.iter().flat_map(|pair| &pair.run).any(|name| name.contains("]."));
        let (mut places, mut renamed) = (HashMap::new(), Vec::<Tensor>::new());
        for mut tensor in tensors.into_iter().filter(|tensor| !(is_cut && tensor.slot.role == Role::Gradient))
        {
            let Some((name, is_keyed)) = self.name(side, &tensor.slot) else {
                unpaired(Side::BOTH[side], &tensor.slot);
                continue;
            };
            let is_counter = tensor.shape.is_empty() && matches!(tensor.slot.role, Role::State { .. });
            tensor.is_keyed &= is_keyed || is_counter;
            if name != tensor.slot.name {
                tensor.logged_as = Some(std::mem::replace(&mut tensor.slot.to_mut().name, name.clone()));
            }
            let slot = &tensor.slot;
            let place = *places
                .entry((slot.phase, slot.microbatch, discriminant(&slot.role), name))
                .or_insert(renamed.len());
            let Some(sum) = renamed.get_mut(place) else {
                renamed.push(tensor);
                continue;
            };
            let [earlier, own] =
                [&*sum, &tensor].map(|part| part.logged_as.as_ref().unwrap_or(&part.slot.name));
            sum.logged_as = Some(format!(
                "{}+{own}",
                earlier.strip_suffix(&slot.name[slot.owner().len()..]).unwrap_or(earlier)
            ));
            if !is_counter {
                sum.add(&tensor);
            }
        }
        renamed
    }

    /// The name under which a tensor is compared, and whether by its indices. `None` if it is not.
    fn name(&self, side: usize, slot: &Slot) -> Option<(String, bool)> {
        match slot.role {
            Role::Input | Role::Activation | Role::ActivationGradient if self.is_other_code() => {
                Some((self.outputs.as_ref()?.name(side, &slot.role, &slot.name)?.into(), true))
            }
            Role::Input
            | Role::Generator
            | Role::Activation
            | Role::ActivationGradient
            | Role::Loss
            | Role::Custom => Some((slot.name.clone(), true)),
            _ => match self.weights.of(side, slot.owner()) {
                Some(pair) => Some((pair.name() + &slot.name[slot.owner().len()..], pair.has_indices)),
                // It must not meet a tensor of the reference that has found another partner.
                None if side == 1 && self.weights.of(0, slot.owner()).is_some() => {
                    Some((format!("{}'", slot.name), true))
                }
                None => Some((slot.name.clone(), true)),
            },
        }
    }
}
