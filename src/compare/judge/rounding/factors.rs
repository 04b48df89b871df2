//! Finds a gradient that was scaled between backward and the optimizer.
//!
//! Clipping and unscaling multiply all gradients by one factor. So within a run the ratios of their norms agree
//! to the last places, however far the two runs have drifted apart.

use std::collections::HashMap;

use super::limits::COARSE;
use crate::compare::evidence::PairedStep;
use crate::fingerprint::Dtype;
use crate::log::{Role, Step};

/// With fewer gradients, no factor is the common one.
const FEWEST_GRADIENTS: usize = 3;

#[derive(Default)]
pub struct Factors {
    /// Whether the reference has ever treated its gradients unalike, as a reduction over ranks does.
    is_uneven: bool,
}

/// How one gradient fared, against the common factor.
struct Treatment {
    /// The logarithm of its own factor over the common one.
    excess: f64,
    limit: f64,
    /// Its norm as backward left it.
    norm: f64,
}

impl Factors {
    /// The gradients that the run has given a factor of their own, with that factor.
    pub fn odd_ones<'a>(&mut self, step: &PairedStep<'a>) -> HashMap<&'a str, f64> {
        if self.is_uneven {
            return HashMap::new();
        }
        let is_odd = |own: &&Treatment| own.excess.abs() > own.limit;
        let [reference, run] = step.steps().map(treatments);
        self.is_uneven = reference.values().any(|own| is_odd(&own));
        if self.is_uneven || 2 * run.values().filter(is_odd).count() >= run.len() {
            return HashMap::new();
        }
        let factor = |(name, new): (&'a str, Treatment)| {
            // A limit for each tensor may clip what noise has lifted above the reference, and no more.
            let lifted = (new.norm / reference.get(name)?.norm).ln().max(0.0);
            let clipped = if new.excess < 0.0 && !step.is_forward_unseen { lifted } else { 0.0 };
            (new.excess.abs() > new.limit + clipped).then(|| (name, new.excess.exp()))
        };
        run.into_iter().filter_map(factor).collect()
    }
}

fn treatments(step: &Step) -> HashMap<&str, Treatment> {
    let with_norms = |role: Role| {
        let slots = step.find_last_role(&role).into_iter().flat_map(|role| &step.layout.roles[role]);
        slots.map(|&index| (&step.layout.slots[index], index, step.norm(index).map_or(0.0, f64::from)))
    };
    let computed: HashMap<_, _> =
        with_norms(Role::Gradient).map(|(slot, _, norm)| (slot.name.as_str(), norm)).collect();
    let mut treatments = HashMap::new();
    for (slot, index, received) in with_norms(Role::ReceivedGradient) {
        let (Some(&norm), Some(epsilon)) = (computed.get(slot.name.as_str()), slot.dtype.epsilon()) else {
            continue;
        };
        let count = step.value_count(index).max(1) as f64;
        // Values near the end of their dtype's range lose digits, which float16's do early.
        let smallest = if slot.dtype == Dtype::Float16 { 1e-4 } else { 1e-18 };
        if norm.is_finite() && received.is_finite() && norm > smallest * count.sqrt() {
            let limit = if epsilon > COARSE { epsilon * (0.6 + 1.0 / count.sqrt()) } else { 2e-5 };
            let excess = (received.max(f64::MIN_POSITIVE) / norm).ln();
            treatments.insert(slot.name.as_str(), Treatment { excess, limit, norm });
        }
    }
    let mut factors: Vec<_> = treatments.values().map(|own| own.excess).collect();
    factors.sort_by(f64::total_cmp);
    if factors.len() < FEWEST_GRADIENTS {
        return HashMap::new();
    }
    treatments.values_mut().for_each(|own| own.excess -= factors[factors.len() / 2]);
    treatments
}
