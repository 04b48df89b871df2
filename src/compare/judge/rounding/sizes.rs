//! Measures each pair, and finds its limits. Only the reference sets those.

use std::collections::HashMap;

use super::layers::Layers;
use super::limits::{Limits, Moved, first_limit};
use crate::compare::Sensitivity;
use crate::compare::evidence::{Measure, Pair, PairedStep};
use crate::compare::setup::Setup;
use crate::log::{Phase, Role, Slot};
use crate::verdict::Names;

/// In a smaller tensor, noise may look like a factor.
pub const MANY_VALUES: u64 = 16;
/// A sketch gives under half of the true distance once in a thousand times, so a pass states twice its limit.
pub const SKETCH_MARGIN: f64 = 2.0;
/// Fewer values than this may all cancel by chance, as a loss of both signs does.
const SEVERAL_VALUES: u64 = 4;
/// A sum keeps no more than this share of its terms as rounding, even in 16 bits.
const LEFT_OF_TERMS: f64 = 2e-3;

/// A pair's relative sizes, with their limits.
#[derive(Clone, Copy)]
pub struct Size<'a> {
    pub pair: &'a Pair<'a>,
    /// That of the dtype by which it is judged.
    pub epsilon: f64,
    pub limits: Limits,
    pub moved: Moved,
    pub norm: Option<f64>,
    pub distance: Option<f64>,
    pub role: Option<f64>,
    /// How far it, and its role, could be off because their terms have cancelled.
    pub by_cancelling: [f64; 2],
}

#[derive(Default)]
pub struct Sizer {
    /// The ε of the coarsest dtype that the reference has computed in.
    pub computed: f64,
    /// The coarsest ε among the tensors that have differed so far, and what they were computed in.
    pub coarsest: f64,
    /// The steps before this one in which gradients have differed, and whether they have in this one.
    earlier_updates: u64,
    is_updating: bool,
    has_idle_gradient: bool,
    /// The twins' largest distance in each role so far.
    twins: HashMap<Role, f64>,
    /// The largest typical magnitude that each role of gradients has had in the reference.
    terms: HashMap<Role, f64>,
    /// The widest limits of the latest step.
    pub latest: Option<Sensitivity>,
    /// The tensors that were within their limits only by the size of their layer.
    pub against_layer: Names,
}

impl Sizer {
    /// Gives a size for each of the step's differences that is one of floats.
    pub fn measure<'a>(&mut self, step: &'a PairedStep, setup: &Setup) -> Vec<Option<Size<'a>>> {
        let layers = Layers::of(step);
        self.computed = computed_epsilon(step, setup);
        // Across splits and layouts the forward passes differ unseen, and so has what stayed narrow in a widened run.
        if step.is_forward_unseen || setup.is_widened {
            self.coarsest = self.coarsest.max(self.computed);
        }
        self.has_idle_gradient |= step.pairs().any(|pair| layers.is_idle_gradient(pair, self.computed));
        self.earlier_updates += u64::from(std::mem::take(&mut self.is_updating));
        self.latest = None;
        let floats = step.differences().map(|item| item.as_pair().filter(|pair| pair.is_float()));
        floats.map(|pair| Some(self.size(pair?, step.number, &layers, setup))).collect()
    }

    pub fn is_calibrated(&self) -> bool {
        !self.twins.is_empty()
    }

    fn size<'a>(&mut self, pair: &'a Pair<'a>, step: u64, layers: &Layers, setup: &Setup) -> Size<'a> {
        let slot = pair.slot();
        self.is_updating |= is_of_backward(slot);
        let (epsilon, moved) = (self.epsilon(pair, layers, setup), self.moved(pair));
        let twins_of_role = pair.sides[0].twins.map_or(0.0, |twins| {
            let largest = self.twins.entry(slot.role.clone()).or_default();
            *largest = largest.max(twins.role);
            *largest
        });
        let limits = Limits::of(pair, epsilon, self.earlier_updates + 1, twins_of_role, moved);

        let own = pair.own_measure().filter(|_| !pair.role.includes_ignored);
        let norms = own.map(Measure::norms).or(pair.norms());
        let changes = [norms.map(|[old, new]| (new - old).abs()), own.map(|own| own.distance.absolute)];
        let relative = |size: f64| {
            changes.map(|change| change.map(|change| if change == 0.0 { 0.0 } else { change / size }))
        };
        let is_within = |[norm, distance]: [Option<f64>; 2]| {
            norm <= Some(limits.norm) && distance <= Some(limits.distance)
        };
        let own_size = norms.map_or(0.0, |[old, _]| old);
        let [norm, distance] = relative(own_size.max(layers.size_of(pair)));
        if is_within([norm, distance]) && !is_within(relative(own_size)) {
            self.against_layer.add(&slot.name);
        }

        let stated = Sensitivity::of(
            step,
            is_of_backward(slot),
            limits.norm,
            SKETCH_MARGIN * limits.distance,
            own.is_none(),
        );
        self.latest = Some(self.latest.map_or(stated, |known| known.widest(stated)));
        // Added values have nothing in common, so the large ones would speak for the small.
        let role =
            pair.role.measure.filter(|_| slot.role != Role::Custom).map(|role| role.distance.relative());
        let by_cancelling = self.by_cancelling(pair, own_size, epsilon);
        Size { pair, epsilon, limits, moved, norm, distance, role, by_cancelling }
    }

    /// A small gradient may be what is left of terms as large as any gradient has been, and have their rounding.
    fn by_cancelling(&mut self, pair: &Pair, own_size: f64, epsilon: f64) -> [f64; 2] {
        let role = pair.role.measure.as_ref();
        let mut terms = 0.0;
        if let Some(role) = role.filter(|_| is_of_backward(pair.slot())) {
            let largest = self.terms.entry(pair.slot().role.clone()).or_default();
            *largest = largest.max(role.typical_magnitude());
            terms = *largest * first_limit(epsilon).min(LEFT_OF_TERMS);
        }
        let of_role = role.map_or((0, 0.0), |role| (role.value_count, role.distance.reference_norm));
        [(pair.value_count(), own_size), of_role].map(|(count, norm)| match count {
            ..SEVERAL_VALUES => f64::INFINITY,
            _ => terms * (count as f64).sqrt() / norm.max(f64::MIN_POSITIVE),
        })
    }

    /// A tensor is judged by its own dtype, or by anything coarser that has differed before it and so has fed it.
    fn epsilon(&mut self, pair: &Pair, layers: &Layers, setup: &Setup) -> f64 {
        let slot = pair.slot();
        let own = slot.dtype.epsilon().unwrap_or(0.0);
        match slot.role {
            // Nothing says what the script has made these of. It is float32 at best, unless the model is wider.
            Role::Input | Role::Custom => return own.max(self.computed.min(f32::EPSILON.into())),
            // An EMA copy in 16 bits feeds nothing.
            _ if matches!(slot.phase, Phase::State | Phase::Final) => return own.max(self.coarsest),
            Role::Parameter | Role::State { .. } => self.coarsest = self.coarsest.max(own),
            Role::ReceivedGradient if !setup.is_distributed => self.coarsest = self.coarsest.max(own),
            Role::Activation if !setup.has_coarse_products && layers.has_all_digits(pair) => {
                self.coarsest = self.coarsest.max(own)
            }
            _ if slot.phase == Phase::Init => self.coarsest = self.coarsest.max(own),
            _ => self.coarsest = self.coarsest.max(own).max(self.computed),
        }
        self.coarsest
    }

    fn moved(&self, pair: &Pair) -> Moved {
        let slot = pair.slot();
        let has_updated = self.earlier_updates > 0 || self.is_updating;
        match slot.role {
            _ if is_of_backward(slot) => Moved::Not,
            Role::Loss | Role::Input | Role::Custom => Moved::Not,
            Role::State { .. } if has_updated => Moved::ByOptimizer,
            Role::Parameter if !has_updated => Moved::Not,
            _ if self.earlier_updates == 0 && slot.role != Role::Parameter => Moved::Not,
            _ if is_mere_multiple(pair) => Moved::Not,
            _ if self.has_idle_gradient => Moved::Freely,
            _ => Moved::ByOptimizer,
        }
    }
}

/// A gradient feels every change that matters to training, and no optimizer has enlarged its rounding.
fn is_of_backward(slot: &Slot) -> bool {
    matches!(slot.role, Role::ActivationGradient | Role::Gradient | Role::ReceivedGradient)
}

/// What an optimizer makes of noise turns a tensor, and does not scale it.
pub fn is_mere_multiple(pair: &Pair) -> bool {
    let is_multiple = |own: &Measure| {
        let [old, new] = own.norms();
        own.turn() < 0.2 * (new / old - 1.0).abs()
    };
    pair.value_count() >= MANY_VALUES && pair.own_measure().is_some_and(is_multiple)
}

fn computed_epsilon(step: &PairedStep, setup: &Setup) -> f64 {
    let is_computed =
        |pair: &&Pair| matches!(pair.slot().role, Role::Activation | Role::Gradient | Role::Parameter);
    let epsilons = step.pairs().filter(is_computed).filter_map(|pair| pair.slot().dtype.epsilon());
    epsilons.chain(setup.epsilon).reduce(f64::max).unwrap_or(f32::EPSILON.into())
}
