//! Remembers the weights after each recent step, to tell which step a new process resumes from.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use crate::fingerprint::Fingerprint;
use crate::log::{Role, Step};

/// A resume goes back to its last checkpoint, which is rarely further back than this.
const REMEMBERED_STEPS: usize = 1 << 16;
/// Optimizers that take turns each have their own list of names.
const RECENT_LISTS: usize = 8;

/// The parameters that a step holds: all at step 0, and later those that were updated.
#[derive(Clone)]
struct Weights {
    step: u64,
    names: Arc<[String]>,
    digest: u64,
}

#[derive(Default)]
pub struct History {
    initial: Option<Weights>,
    /// Each with the digest of its whole step.
    recent: VecDeque<(Weights, u64)>,
    /// The digests of the steps that a restart has undone, and that have not been taken again.
    undone: HashMap<u64, u64>,
}

impl History {
    /// Returns whether the step repeats one that was undone, with other bits.
    pub fn add(&mut self, step: &Step) -> bool {
        if let Some(weights) = self.weights_of(step) {
            if step.number == 0 {
                self.initial = Some(weights);
            } else {
                if self.recent.len() == REMEMBERED_STEPS {
                    self.recent.pop_front();
                }
                self.recent.push_back((weights, step.digest()));
            }
        }
        self.undone.remove(&step.number).is_some_and(|first_take| first_take != step.digest())
    }

    pub fn go_back_to(&mut self, last: u64) {
        let kept = self.recent.partition_point(|(weights, _)| weights.step <= last);
        self.undone.extend(self.recent.drain(kept..).map(|(weights, digest)| (weights.step, digest)));
    }

    /// The step whose weights the `initial` state of a process has. Its optimizer has counted `count` steps.
    ///
    /// Where the weights stood still, as under a learning rate of 0, the count decides, and else the latest does.
    pub fn find(&self, initial: &Step, count: Option<u64>) -> Option<u64> {
        let mut probe = Probe::new(initial);
        let all = self.initial.iter().chain(self.recent.iter().map(|(weights, _)| weights));
        let matching: Vec<_> = all.filter(|weights| probe.has(weights)).collect();
        let latest = matching.last()?;
        let is_counted = |weights: &&&Weights| {
            Some(weights.step) == count && (weights.step == 0 || weights.digest == latest.digest)
        };
        Some(matching.iter().find(is_counted).unwrap_or(latest).step)
    }

    fn weights_of(&self, step: &Step) -> Option<Weights> {
        let role = step.find_role(&Role::Parameter).filter(|_| step.sums.is_none())?;
        let names = step.layout.roles[role].iter().map(|&slot| &step.layout.slots[slot].name);
        let mut lists = self.recent.iter().rev().take(RECENT_LISTS).map(|(weights, _)| &weights.names);
        let shared = lists.find(|known| known.iter().eq(names.clone())).cloned();
        Some(Weights {
            step: step.number,
            names: shared.unwrap_or_else(|| names.cloned().collect()),
            digest: step.roles[role].fingerprint.digest(),
        })
    }
}

/// Adds up the initial weights of a process as each step would have.
struct Probe<'a> {
    parameters: HashMap<&'a str, &'a Fingerprint>,
    /// By the address of a list of names.
    digests: HashMap<*const String, Option<u64>>,
}

impl<'a> Probe<'a> {
    fn new(initial: &'a Step) -> Self {
        let tensors = initial.layout.slots.iter().zip(initial.detail.iter().flatten());
        let parameters = tensors.filter(|(slot, _)| slot.role == Role::Parameter);
        Self {
            parameters: parameters.map(|(slot, own)| (slot.name.as_str(), own)).collect(),
            digests: HashMap::new(),
        }
    }

    fn has(&mut self, weights: &Weights) -> bool {
        let add_up = || {
            let mut total = Fingerprint::default();
            for name in weights.names.iter() {
                total.absorb(name, self.parameters.get(name.as_str())?);
            }
            Some(total.digest())
        };
        *self.digests.entry(weights.names.as_ptr()).or_insert_with(add_up) == Some(weights.digest)
    }
}
