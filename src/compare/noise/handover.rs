//! Looks at what happens to the gradients between backward and the optimizer.
//!
//! Clipping and unscaling multiply all gradients by one factor. So within a run the ratios of their norms agree
//! to the last places, however far the two runs have drifted apart.

use std::collections::HashMap;

use super::{COARSE, Scene, Suspicion};
use crate::log::{Role, Step};
use crate::verdict::Cause;

/// With fewer gradients, no factor is the common one.
const FEWEST_GRADIENTS: usize = 3;

#[derive(Default)]
pub struct Handover {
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

impl Treatment {
    fn is_even(&self) -> bool {
        self.excess.abs() <= self.limit
    }
}

impl Handover {
    pub fn weigh(&mut self, scene: &Scene, suspicions: &mut [Suspicion]) {
        if self.is_uneven || scene.setup.is_distributed {
            return;
        }
        let [reference, run] = scene.steps.map(treatments);
        self.is_uneven = !reference.values().all(Treatment::is_even);
        let uneven = run.values().filter(|own| !own.is_even()).count();
        if self.is_uneven || 2 * uneven >= run.len() {
            return;
        }
        for change in scene.changes.iter().filter(|change| change.changed.slot.role == Role::ReceivedGradient)
        {
            let name = change.changed.slot.name.as_str();
            let Some((old, new)) = reference.get(name).zip(run.get(name)) else { continue };
            // A limit for each tensor may clip what noise has lifted above the reference, and no more.
            let clipped = if new.excess < 0.0 && !scene.is_forward_unseen() {
                (new.norm / old.norm).ln().max(0.0)
            } else {
                0.0
            };
            let share = new.excess.abs() / (new.limit + clipped);
            if share > 1.0 {
                suspicions[change.index].raise(
                    share,
                    Some(Cause::ScaledAfterBackward(new.excess.exp())),
                    None,
                );
            }
        }
    }
}

fn treatments(step: &Step) -> HashMap<&str, Treatment> {
    let with_norms = |role: Role| {
        let slots = step.layout.slots.iter().zip(0..).filter(move |(slot, _)| slot.role == role);
        slots.map(|(slot, index)| (slot, index, step.norm(index).map_or(0.0, f64::from)))
    };
    // The last microbatch's comes last, and holds the sum.
    let computed: HashMap<_, _> =
        with_norms(Role::Gradient).map(|(slot, _, norm)| (slot.name.as_str(), norm)).collect();
    let mut treatments = HashMap::new();
    for (slot, index, received) in with_norms(Role::ReceivedGradient) {
        let (Some(&norm), Some(epsilon)) = (computed.get(slot.name.as_str()), slot.dtype.epsilon()) else {
            continue;
        };
        let count = step.value_count(index).max(1) as f64;
        // Values near the end of their dtype's range lose digits, which float16's do early.
        let smallest = if slot.dtype == crate::fingerprint::Dtype::Float16 { 1e-4 } else { 1e-18 };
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
