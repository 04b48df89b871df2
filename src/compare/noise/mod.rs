//! Holds each difference to the noise that the comparison has shown so far. `docs/rounding.md` gives the rules.
//!
//! Each part looks at one kind of evidence, and raises the suspicion of the tensors that stand out.

mod distances;
mod gauge;
mod handover;
mod naming;
mod norms;
mod precision;
mod routes;
mod untrained;
mod weights;

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

pub use naming::{Culprit, culprit};

use super::Sensitivity;
use super::align::Alignment;
use super::differences::{Changed, Difference};
use super::setup::Setup;
use crate::log::{Phase, Role, Slot, Step};
use crate::verdict::Cause;
use distances::Distances;
use handover::Handover;
use norms::Norms;
use precision::Precision;
use routes::Routes;
use untrained::Untrained;
use weights::Weights;

const FLOAT32: f64 = f32::EPSILON as f64;
/// Above this ε, a dtype has 16 bits or fewer.
pub const COARSE: f64 = 1e-5;
/// Runs that have lost sight of each other leap about, so they get this much more room.
const ROOM_ONCE_BLIND: f64 = 3.0;

/// How one difference stands against the noise. Each figure is a share of its limit, so above 1 it is a fault.
#[derive(Clone, Debug, Default)]
pub struct Suspicion {
    /// The ε of the tensor's dtype and of what fed it.
    pub epsilon: f64,
    /// The evidence against its role as a whole.
    pub of_role: f64,
    /// The evidence against this tensor.
    pub own: f64,
    /// What `own` has the shape of.
    pub cause: Option<Cause>,
    /// The earlier step at which `own` began to build up.
    pub since: Option<u64>,
    /// Whether `own` is about the tensor's whole group.
    pub is_of_group: bool,
    /// How many times its usual noise a parameter has moved by. It proves no fault, but can name one.
    pub leap: f64,
    /// A flipped route explains it, whatever it is.
    pub is_excused: bool,
    /// A flipped route has shifted its role's rows, so that only norms can size it.
    pub is_rerouted: bool,
}

impl Suspicion {
    pub fn is_fault(&self) -> bool {
        self.own.max(self.of_role) > 1.0
    }

    /// Keeps the stronger evidence, and among faults the one that began first.
    fn raise(&mut self, share: f64, cause: Option<Cause>, since: Option<u64>) {
        let began = |since: Option<u64>| since.unwrap_or(u64::MAX);
        let is_better =
            if self.own > 1.0 { share > 1.0 && began(since) < began(self.since) } else { share > self.own };
        if is_better {
            (self.own, self.cause, self.since, self.is_of_group) = (share, cause, since, false);
        }
    }
}

/// One step of both runs, as every part sees it.
struct Scene<'a> {
    steps: [&'a Step; 2],
    setup: &'a Setup,
    alignment: &'a Alignment,
    /// The floating-point tensors whose bits differ, in the order of execution.
    changes: Vec<Change<'a>>,
}

impl Scene<'_> {
    fn is_forward_unseen(&self) -> bool {
        self.alignment.splits.is_some() || self.setup.is_across_layouts
    }
}

struct Change<'a> {
    /// Its place among the step's differences.
    index: usize,
    changed: &'a Changed<'a>,
    /// The index of its role in the reference.
    role: usize,
    count: f64,
    epsilon: f64,
    /// If it belongs to an expert, the fewest tokens that either side gave that expert.
    tokens: Option<f64>,
    twins: Option<TwinNoise>,
}

/// What a calibration says of one tensor in one step.
#[derive(Clone, Copy)]
struct TwinNoise {
    norm: f64,
    role: f64,
    distance: Option<f64>,
}

#[derive(Default)]
pub struct Noise {
    precision: Precision,
    routes: Routes,
    distances: Distances,
    norms: Norms,
    handover: Handover,
    weights: Weights,
    untrained: Untrained,
    pub sensitivity: Option<Sensitivity>,
    /// The first step in which drift could have hidden a doubled gradient.
    pub blind_from: Option<u64>,
    /// Whether the latest step was such a one.
    is_blind: bool,
    pub is_calibrated: bool,
}

impl Noise {
    /// Gives one suspicion for each difference, and learns from the step.
    pub fn weigh(
        &mut self,
        setup: &Setup,
        alignment: &Alignment,
        steps: [&Step; 2],
        differences: &[Difference],
    ) -> Vec<Suspicion> {
        let epsilons = self.precision.of_each(setup, alignment, steps[0], differences);
        let mut suspicions: Vec<_> =
            epsilons.into_iter().map(|epsilon| Suspicion { epsilon, ..Suspicion::default() }).collect();
        self.routes.see(setup, steps, differences, self.precision.fed());
        let mut scene = Scene { steps, setup, alignment, changes: Vec::new() };
        for (index, (difference, suspicion)) in differences.iter().zip(&mut suspicions).enumerate() {
            suspicion.is_excused = self.routes.excuses(difference);
            suspicion.is_rerouted = self.routes.may_have_flipped();
            if let Difference::Bits(changed) = difference
                && changed.slot.dtype.epsilon().is_some()
                && !matches!(changed.slot.phase, Phase::State | Phase::Data | Phase::Rng | Phase::Final)
                && !suspicion.is_excused
            {
                scene.changes.push(Change {
                    index,
                    changed,
                    role: steps[0].layout.role_of[changed.indices[0]],
                    count: changed.slot.value_count(changed.shape).max(1) as f64,
                    epsilon: suspicion.epsilon,
                    tokens: self.routes.tokens_of(changed.slot),
                    twins: twin_noise(setup, steps[0], changed.indices[0]),
                });
            }
        }
        self.is_calibrated |= scene.changes.iter().any(|change| change.twins.is_some());

        self.untrained.weigh(steps, differences, &self.distances, &mut suspicions);
        let roles = self.distances.weigh(&scene, &self.routes, &mut suspicions);
        let smallest_fault = self.norms.weigh(&scene, &roles, &self.routes, &mut suspicions);
        self.weights.weigh(&scene, &self.distances, &self.norms, &mut suspicions);
        if self.is_blind {
            for suspicion in &mut suspicions {
                suspicion.own /= ROOM_ONCE_BLIND;
                suspicion.of_role /= ROOM_ONCE_BLIND;
            }
        }
        self.handover.weigh(&scene, &mut suspicions);
        if let Some(share) = smallest_fault.filter(|_| !suspicions.iter().any(Suspicion::is_fault)) {
            self.add_sensitivity(steps[0].number, share);
        }
        suspicions
    }

    fn add_sensitivity(&mut self, step: u64, share: f64) {
        let room = if std::mem::replace(&mut self.is_blind, share >= 1.0) { ROOM_ONCE_BLIND } else { 1.0 };
        let share = (share * room).min(f32::MAX.into());
        let known =
            self.sensitivity.get_or_insert(Sensitivity { best: share, worst: share, worst_step: step });
        known.best = known.best.min(share);
        if share > known.worst {
            (known.worst, known.worst_step) = (share, step);
        }
        if share >= 1.0 {
            self.blind_from.get_or_insert(step);
        }
    }

    /// Must see every pair of steps once it is judged, even if they agree.
    pub fn remember(&mut self, steps: [&Step; 2], are_identical: bool) {
        self.distances.remember(steps[0]);
        self.untrained.remember(steps);
        self.weights.previous.remember(steps, are_identical);
    }

    /// Drops what was found, and keeps what was learned.
    pub fn forget_findings(&mut self) {
        (self.sensitivity, self.blind_from) = (None, None);
    }

    /// The largest relative distance of any role so far.
    pub fn drift(&self) -> f64 {
        self.distances.largest
    }

    /// The distance that the gradients were allowed in the latest step that differed.
    pub fn gradient_limit(&self) -> Option<f64> {
        self.distances.limit_of(&Role::Gradient)
    }

    /// Whether a flipped route explains why only one side has this tensor.
    pub fn excuses_absence(&self, slot: &Slot) -> bool {
        self.routes.is_starved(slot)
    }
}

/// Only the reference's twins count. Those of a run with a race would excuse it.
fn twin_noise(setup: &Setup, reference: &Step, slot: usize) -> Option<TwinNoise> {
    let calibration = reference.calibration.as_ref().filter(|_| setup.trusts_twins)?;
    Some(TwinNoise {
        norm: calibration.norms[slot].size(),
        role: calibration.roles[reference.layout.role_of[slot]].size(),
        distance: calibration.distances.get(slot).map(|noise| noise.size()),
    })
}

/// Stands for a tensor in the tables that outlast a step.
fn key(identity: impl std::hash::Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(identity)
}

/// The module that holds a parameter.
pub fn module_of(parameter: &str) -> &str {
    parameter.rsplit_once('.').map_or("", |(module, _)| module)
}
