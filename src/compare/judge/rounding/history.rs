//! What the earlier steps of a comparison have shown. It may convict a tensor, and never raises a limit.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};

use super::sizes::Size;
use crate::compare::evidence::Pair;
use crate::log::Role;

#[derive(Default)]
pub struct History {
    /// How many steps have differed.
    pub steps: u64,
    hasher: RandomState,
    /// Each tensor's largest relative change of its norm.
    norms: HashMap<u64, f64>,
    /// Each role's largest relative distance.
    roles: Vec<(Role, f64)>,
}

impl History {
    pub fn of_role(&self, role: &Role) -> f64 {
        self.roles.iter().find(|(known, _)| known == role).map_or(0.0, |(_, largest)| *largest)
    }

    /// The distance that its role has had, or that the weights have had and may pass on to it.
    pub fn usual_distance(&self, pair: &Pair) -> f64 {
        self.of_role(&pair.slot().role).max(self.of_role(&Role::Parameter))
    }

    pub fn usual_change_of_norm(&self, pair: &Pair) -> f64 {
        self.norms.get(&self.key(pair)).copied().unwrap_or(0.0).max(self.usual_distance(pair) / 2.0)
    }

    /// Takes the floats that differ in a step.
    pub fn add<'a>(&mut self, sizes: impl Iterator<Item = &'a Size<'a>>) {
        self.steps += 1;
        for Size { pair, norm, role, .. } in sizes {
            let largest = self.norms.entry(self.key(pair)).or_default();
            *largest = largest.max(norm.unwrap_or(0.0));
            let Some(distance) = role.filter(|_| !pair.role.includes_ignored) else { continue };
            match self.roles.iter_mut().find(|(known, _)| *known == pair.slot().role) {
                Some((_, largest)) => *largest = largest.max(distance),
                None => self.roles.push((pair.slot().role.clone(), distance)),
            }
        }
    }

    fn key(&self, pair: &Pair) -> u64 {
        self.hasher.hash_one((pair.slot().phase, &pair.slot().role, &pair.slot().name))
    }
}
