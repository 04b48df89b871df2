//! Holds the distance of each role, and on check steps of each tensor, to what has come before it.

use std::collections::{BTreeMap, HashMap};

use super::routes::Routes;
use super::{COARSE, Change, FLOAT32, Scene, Suspicion, key};
use crate::compare::differences::Measure;
use crate::compare::limits::{self, FLOOR};
use crate::log::{Phase, Role, Step};

/// How many times its expected distance a role may differ by, and a single tensor.
const ROLE_JUMP: f64 = 6.0;
const TENSOR_JUMP: f64 = 10.0;
/// The same for a role whose noise in 16 bits is known, which is steady since it has so many causes.
pub const STEADY_JUMP: f64 = 4.0;
/// A role's noise is known once it has had all of it in so many steps.
const STEPS_TO_SETTLE: u32 = 3;
/// The memory of a distance or of a norm fades by this factor each step.
const FADE: f64 = 0.9;
/// A step raises the expected distance by this factor at most, so a jump is no allowance for the next.
const GROWTH: f64 = 2.0;
/// In float32, the outputs may differ by this many times the weights' distance.
const CONCENTRATION: f64 = 50.0;
/// A recurrent model whose weights have drifted by `d` may differ by this many times `√d`.
const RECURRENCE: f64 = 10.0;
/// Fewer values than this can all be near zero by chance, so the floor is that of this many.
const FEW_VALUES: f64 = 256.0;
/// A loss and its gradients shrink by cancellation as training converges, while their errors do
/// not. So they are measured against their recent peak.
const SHRINKING: [Role; 4] = [Role::Loss, Role::ActivationGradient, Role::Gradient, Role::ReceivedGradient];

/// Where inputs differ by `d`, a decision flips and changes its layer by more than `e` with a chance of about
/// `d / e²`. So this is passed about once in ten thousand steps.
pub fn rare_flip(distance: f64) -> f64 {
    (100.0 * distance.sqrt()).min(1.0)
}

/// The course of one role's relative distance.
#[derive(Clone, Copy, Default)]
pub struct Course {
    pub latest: f64,
    /// The fading peak before the latest.
    pub before: f64,
    recent: f64,
    twins: f64,
    limit: f64,
    /// The ε that it was last judged by, and in how many steps it has had the noise of that.
    noisy_steps: (f64, u32),
}

impl Course {
    pub fn is_settled(&self, epsilon: f64) -> bool {
        self.noisy_steps.0 == epsilon && self.noisy_steps.1 >= STEPS_TO_SETTLE
    }

    fn count_step(&mut self, distance: f64, epsilon: f64) {
        let before = if self.noisy_steps.0 == epsilon { self.noisy_steps.1 } else { 0 };
        self.noisy_steps = (epsilon, before.saturating_add((distance >= epsilon / 3.0).into()));
    }

    fn add(&mut self, distance: f64, expected: f64) {
        (self.latest, self.before) = (distance, self.recent);
        self.recent = (FADE * self.recent).max(distance.min(GROWTH * expected));
    }

    pub fn recent(&self) -> f64 {
        self.recent
    }

    pub fn limit(&self) -> f64 {
        self.limit
    }

    /// How far the latest distance is beyond twice what was `usual`.
    pub fn rise(&self, usual: f64) -> f64 {
        (self.latest - 2.0 * self.before.max(usual)).max(0.0)
    }
}

/// What the norms need to know of one role in this step.
#[derive(Clone, Copy, Default)]
pub struct RoleNoise {
    /// Its `latest` leaves out what a wrong factor or a fault in one gradient would add.
    pub course: Course,
    /// The same for the role that feeds it.
    pub upstream: Course,
    /// The distance of what it is computed from, which no fault in one of its tensors changes at once.
    pub source: f64,
    /// How far flipped routes may have moved it.
    pub rerouted: f64,
    /// How far a recurrent layer may have amplified the weights' drift.
    pub amplified: f64,
}

#[derive(Default)]
pub struct Distances {
    courses: HashMap<Role, Course>,
    /// The fading peak norm of each of [`SHRINKING`].
    peaks: [f64; 4],
    /// Each tensor's distance over its role's, at the latest check step.
    shares: HashMap<u64, f64>,
    pub largest: f64,
}

impl Distances {
    pub fn of(&self, role: &Role) -> Course {
        self.courses.get(role).copied().unwrap_or_default()
    }

    pub fn limit_of(&self, role: &Role) -> Option<f64> {
        Some(self.courses.get(role)?.limit)
    }

    pub fn remember(&mut self, reference: &Step) {
        for (role, peak) in SHRINKING.iter().zip(&mut self.peaks) {
            let own = reference.find_role(role).map(|role| &reference.roles[role].fingerprint.values);
            *peak = (FADE * *peak).max(own.map_or(0.0, |values| values.ordinary.norm));
        }
    }

    fn peak(&self, role: &Role) -> f64 {
        SHRINKING.iter().position(|known| known == role).map_or(0.0, |index| self.peaks[index])
    }

    /// Returns the noise of each role that differs, by its index.
    pub fn weigh(
        &mut self,
        scene: &Scene,
        routes: &Routes,
        suspicions: &mut [Suspicion],
    ) -> BTreeMap<usize, RoleNoise> {
        let mut roles = BTreeMap::<usize, Vec<&Change>>::new();
        for change in &scene.changes {
            if change.changed.measure().is_some_and(Measure::finiteness_differs) {
                let suspicion = &mut suspicions[change.index];
                match change.changed.own {
                    Some(_) => suspicion.own = f64::INFINITY,
                    None => suspicion.of_role = f64::INFINITY,
                }
            }
            match (change.changed.slot.phase, &change.changed.slot.role, change.changed.measure()) {
                (Phase::Init, _, Some(own)) => {
                    suspicions[change.index].raise(
                        own.distance.relative() / limits::at_onset(change.epsilon),
                        None,
                        None,
                    );
                }
                (_, Role::Custom, Some(own)) => {
                    let limit = limits::rounding_limit(change.epsilon, self.largest);
                    suspicions[change.index].raise(own.distance.relative() / limit, None, None);
                }
                _ => roles.entry(change.role).or_default().push(change),
            }
        }
        // The largest distance among the outputs and their gradients so far, which feed all that follows.
        let mut chain = 0.0;
        let weigh = |(role, members): (usize, Vec<&Change>)| {
            (role, self.weigh_role(scene, routes, &members, &mut chain, suspicions))
        };
        roles.into_iter().map(weigh).collect()
    }

    fn weigh_role(
        &mut self,
        scene: &Scene,
        routes: &Routes,
        members: &[&Change],
        chain: &mut f64,
        suspicions: &mut [Suspicion],
    ) -> RoleNoise {
        let first = members[0].changed;
        let (role, mut course) = (&first.slot.role, self.of(&first.slot.role));
        let epsilon = members.iter().map(|change| change.epsilon).fold(0.0, f64::max);
        let is_flowing = matches!(role, Role::Activation | Role::ActivationGradient);
        let measure = first.role.filter(|_| !(is_flowing && routes.has_shifted_rows()));
        // Bits that differ are never at a distance of zero, though their sketch may be.
        let least = epsilon.min(FLOAT32) / 8.0;
        let distance =
            measure.map(|measure| measure.distance.relative_to_at_least(self.peak(role)).max(least));

        let (upstream, gain) = self.upstream(scene, routes, role, epsilon);
        let twins = members[0].twins.map(|twins| twins.role);
        course.twins = (FADE * course.twins).max(twins.unwrap_or(0.0));
        let is_settled = course.is_settled(epsilon);
        let is_steady = epsilon > COARSE && (twins.is_some() || is_settled);
        let floor = limits::at_onset(epsilon) / if is_steady { 6.0 } else { 2.0 };
        // Without twins, a batch that is hard to learn may be the first to show how noisy gradients can be.
        let jump =
            if is_steady && (twins.is_some() || *role == Role::Activation) { STEADY_JUMP } else { ROLE_JUMP };
        // Once a role has shown its own noise, only a rise in what feeds it is news.
        let rise = upstream.rise(upstream.twins);
        let fed =
            gain * if is_settled && *role != Role::Loss { 3.0 * rise } else { upstream.latest + 2.0 * rise };
        let mut expected = (floor / jump).max(course.recent).max(course.twins).max(fed);
        // What the outputs have drifted by may reach the gradients only with a hard batch.
        let is_precise_backward = epsilon < COARSE && first.slot.phase >= Phase::Backward;
        if is_precise_backward {
            let outputs = self.of(&Role::Activation);
            // Backward amplifies what the outputs differ by, so it rises in proportion to them.
            let growth =
                if outputs.before > 0.0 { (outputs.latest / outputs.before).min(ROLE_JUMP) } else { 1.0 };
            expected = expected.max(outputs.before / 2.0).max(growth * course.recent);
        }
        // The weights' drift can sit in a few rows, which only some batches or outputs feel.
        let of_weights =
            if epsilon < COARSE && *role == Role::Activation { CONCENTRATION * upstream.latest } else { 0.0 };
        let [rerouted, flipped] = self.flips(scene, routes, first.slot.phase, epsilon);
        // In full precision, a hard batch can cost the gradients as many digits as a change of kernel.
        let hard_batch = if is_precise_backward { limits::at_onset(epsilon) } else { 0.0 };
        let amplified = self.amplified(scene, epsilon);
        course.limit =
            (jump * expected).max(rerouted).max(flipped).max(hard_batch).max(amplified).max(of_weights);

        let is_detailed = members.iter().all(|change| change.changed.own.is_some());
        if *role != Role::Parameter {
            let least = (2.0 * floor).max(3.0 * rerouted.max(flipped).max(amplified).max(of_weights));
            self.weigh_tensors(members, [distance.unwrap_or(expected), expected, least], chain, suspicions);
            // Noise grows with depth. The first time, only the steps from one layer to the next can tell.
            let is_first_look = is_flowing && is_detailed && course.recent < floor / 100.0;
            for change in members.iter().filter(|_| !is_first_look) {
                let suspicion = &mut suspicions[change.index];
                suspicion.of_role = suspicion.of_role.max(distance.unwrap_or(0.0) / course.limit);
            }
            // A flip has changed the weights for good, so what it has brought is the new noise.
            if is_first_look || distance > Some(jump * expected) {
                expected = f64::INFINITY;
            }
        } else {
            expected = f64::INFINITY;
        }

        match distance.filter(|distance| distance.is_finite() && !first.includes_ignored) {
            Some(distance) => {
                course.add(distance, expected);
                course.count_step(distance, epsilon);
                // A fault must not pass for noise in the tensors that are to be told apart.
                if members.iter().any(|change| suspicions[change.index].of_role > 1.0) {
                    course.latest = course.before;
                }
                let may_be_scaled = *role == Role::Gradient && scene.alignment.splits.is_some();
                self.largest = self.largest.max(if may_be_scaled { 0.0 } else { distance });
            }
            None => course.add(course.recent.max(upstream.latest).max(epsilon / 2.0), expected),
        }
        self.courses.insert(role.clone(), course);

        let is_gradient = matches!(role, Role::Gradient | Role::ReceivedGradient);
        let source = if is_gradient { self.of(&Role::ActivationGradient) } else { upstream }.latest;
        let source = Some(source)
            .filter(|&source| source > 0.0 && !routes.has_shifted_rows() && !scene.is_forward_unseen());
        // A distance that lies in the norms, or that what feeds the role does not have, may be the fault itself.
        let in_norms = members
            .iter()
            .filter_map(|change| change.changed.norms)
            .map(|[old, new]| new - old)
            .fold(0.0, libm::hypot);
        if measure.is_some_and(|measure| measure.distance.absolute < 2.0 * in_norms) {
            course.latest = course.latest.min(course.before.max(source.unwrap_or(0.0)));
        } else if let Some(source) = source.filter(|_| is_gradient) {
            course.latest = course.latest.min(course.before.max(4.0 * source));
        }
        RoleNoise { course, upstream, source: source.unwrap_or(course.latest), rerouted, amplified }
    }

    /// The course of what feeds a role, and by how much the role amplifies it.
    fn upstream(&self, scene: &Scene, routes: &Routes, role: &Role, epsilon: f64) -> (Course, f64) {
        let is_forward_unseen = scene.is_forward_unseen() || routes.has_shifted_rows();
        match role {
            Role::Activation | Role::Parameter => (self.of(&Role::Parameter), 1.0),
            Role::Gradient | Role::ReceivedGradient if is_forward_unseen => {
                let weights = self.of(&Role::Parameter);
                (Course { latest: weights.latest.max(epsilon), ..weights }, 1.0)
            }
            Role::Gradient if scene.steps[0].find_role(&Role::ActivationGradient).is_some() => {
                (self.of(&Role::ActivationGradient), 1.0)
            }
            Role::ReceivedGradient if scene.steps[0].find_role(&Role::Gradient).is_none() => {
                (self.of(&Role::ActivationGradient), 1.0)
            }
            Role::ReceivedGradient => (self.of(&Role::Gradient), 1.0),
            Role::State { .. } => (self.of(&Role::ReceivedGradient), 2.0),
            Role::Loss => (self.of(&Role::Activation), 2.0),
            _ => (self.of(&Role::Activation), 1.0),
        }
    }

    /// How far flipped routes can move a role, and how far flipped ReLUs can, which change only gradients.
    fn flips(&self, scene: &Scene, routes: &Routes, phase: Phase, epsilon: f64) -> [f64; 2] {
        // A bias that a norm cancels can drift freely, so the gradients tell better how far apart the decisions are.
        let of_gradients = self.of(&Role::ReceivedGradient).recent;
        let of_outputs =
            if scene.is_forward_unseen() { f64::INFINITY } else { self.of(&Role::Activation).latest };
        let distance = of_outputs.min(of_gradients).max(epsilon / 2.0);
        let has_forward_differed = of_outputs > 0.0;
        let may_flip = scene.setup.has_discrete_choices && has_forward_differed && phase >= Phase::Backward;
        let rerouted =
            if has_forward_differed || phase == Phase::Forward { routes.allowance(distance) } else { 0.0 };
        [rerouted, if may_flip { rare_flip(distance) } else { 0.0 }]
    }

    /// One sequence near a tipping point of a recurrent layer can raise the noise a thousandfold in one step.
    fn amplified(&self, scene: &Scene, epsilon: f64) -> f64 {
        let may_amplify = scene.setup.is_recurrent && epsilon < COARSE;
        // A bias that a norm cancels can drift freely, which the gradients do not feel.
        let drift = self.of(&Role::Parameter).recent.min(self.of(&Role::ReceivedGradient).recent);
        if may_amplify { RECURRENCE * drift.sqrt() } else { 0.0 }
    }

    /// Takes the role's distance, the one that was expected of it, and the least limit.
    fn weigh_tensors(
        &mut self,
        members: &[&Change],
        [of_role, expected, least]: [f64; 3],
        chain: &mut f64,
        suspicions: &mut [Suspicion],
    ) {
        for Change { index, changed, count, epsilon, tokens, twins, .. } in members {
            let Some(own) = changed.own.filter(|_| tokens.is_none()) else { continue };
            let floor = changed.role.map_or(0.0, |role| {
                let total = role.value_count.max(1) as f64;
                let typical = role.distance.reference_norm.max(self.peak(&changed.slot.role)) / total.sqrt();
                // The gradients of queries and keys are small at first, and no less exact for that.
                let is_gradient = matches!(changed.slot.role, Role::Gradient | Role::ReceivedGradient);
                let share = if is_gradient && changed.shape.len() > 1 && *count >= FEW_VALUES {
                    FLOOR / 10.0
                } else {
                    FLOOR
                };
                share * typical.min(changed.ceiling) * count.max(total.min(FEW_VALUES)).sqrt()
            });
            let distance = own.distance.relative_to_at_least(floor);
            let share = self.shares.insert(key(changed.slot.identity()), distance / of_role).unwrap_or(0.0);
            let of_twins = twins.and_then(|twins| twins.distance);
            let expected = expected.max(*chain).max(share * of_role).max(of_twins.unwrap_or(0.0));
            let is_steady = of_twins.is_some() && *epsilon > COARSE && *count >= FEW_VALUES;
            let limit = least.max(expected * if is_steady { STEADY_JUMP } else { TENSOR_JUMP });
            suspicions[*index].raise(distance / limit, None, None);
            if matches!(changed.slot.role, Role::Activation | Role::ActivationGradient)
                && suspicions[*index].own <= 1.0
            {
                *chain = chain.max(distance);
            }
        }
    }
}
