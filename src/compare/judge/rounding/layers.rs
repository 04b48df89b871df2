//! What a layer's weights tell of its other tensors, such as a size for a bias whose own is too small.

use std::collections::HashMap;

use super::limits::first_limit;
use crate::compare::evidence::{Pair, PairedStep, module_of};
use crate::log::{Role, Slot};

/// A float32 that was cast from 16 bits has none of these set, and so has a sum of such words.
const LOW_BITS: u64 = 0xfff;

/// For each role of each layer: how many values its largest tensor has in the reference, and their typical magnitude.
///
/// A bias may start at zero, and its gradient may cancel. What it does is to be measured against its layer's weight.
pub struct Layers<'a>(HashMap<(&'a Role, &'a str), (u64, f64)>);

impl<'a> Layers<'a> {
    pub fn of(step: &'a PairedStep) -> Self {
        let mut layers = HashMap::<_, (u64, f64)>::new();
        for (pair, key) in step.pairs().filter_map(|pair| Some((pair, Self::key(pair.slot())?))) {
            let (own, largest) = (
                (pair.value_count(), pair.sides[0].typical_magnitude().unwrap_or(0.0)),
                layers.entry(key).or_default(),
            );
            if own.0 > largest.0 || (own.0 == largest.0 && own.1 > largest.1) {
                *largest = own;
            }
        }
        Self(layers)
    }

    fn key(slot: &Slot) -> Option<(&Role, &str)> {
        let is_of_weight = !matches!(
            slot.role,
            Role::Input
                | Role::Generator
                | Role::Activation
                | Role::ActivationGradient
                | Role::Loss
                | Role::Buffer
                | Role::Custom
        );
        is_of_weight.then(|| (&slot.role, module_of(slot.owner())))
    }

    /// The norm that the pair would have with its layer's typical values, if it is a vector.
    pub fn size_of(&self, pair: &Pair) -> f64 {
        let layer = Self::key(pair.slot()).filter(|_| pair.is_vector()).and_then(|key| self.0.get(&key));
        layer.map_or(0.0, |(_, typical)| typical * (pair.value_count() as f64).sqrt())
    }

    /// Whether it is the output of a layer with weights, and fills the digits that autocast would have left empty.
    pub fn has_all_digits(&self, pair: &Pair) -> bool {
        self.0.contains_key(&(&Role::Parameter, pair.slot().name.as_str()))
            && pair.sides[0].own.as_ref().is_some_and(|own| own.bits.sum & LOW_BITS != 0)
    }

    /// Whether the reference has nothing but rounding in this gradient.
    pub fn is_idle_gradient(&self, pair: &Pair, epsilon: f64) -> bool {
        let is_idle = |norm: f64| norm > 0.0 && norm < first_limit(epsilon) * self.size_of(pair);
        pair.slot().role == Role::ReceivedGradient && pair.sides[0].norm.is_some_and(is_idle)
    }
}
