//! Holds each tensor's norm to its own recent deviations, its twins' and its neighbours'.
//!
//! Noise is nearly orthogonal to a tensor and hardly moves its norm, while a wrong factor moves it in full.

use std::collections::{BTreeMap, HashMap};

use super::distances::RoleNoise;
use super::gauge::{Lean, Level, Patience, Streak};
use super::routes::Routes;
use super::{COARSE, Change, FLOAT32, Scene, Suspicion, TwinNoise, key};
use crate::compare::limits::FLOOR;
use crate::log::Role;
use crate::verdict::Cause;

/// Twins tell the noise of this very step, so they leave less room for error.
const CALIBRATED: Patience = Patience { free: 2.5, total: 6.0 };
const UNCALIBRATED: Patience = Patience { free: 4.5, total: 8.0 };
/// Noise that turns a tensor by some distance moves its norm by about this share of it.
const SHARE_OF_TURN: f64 = 0.25;
/// In a step in which its neighbours deviate more than usual, a tensor may too, up to this factor.
const MOST_AGITATION: f64 = 4.0;
/// Fewer values than this have no direction to speak of, and can all be near zero by chance.
const FEW_VALUES: f64 = 16.0;
/// The logarithm of the factor by which mere noise may differ between two kernels.
const MERE_NOISE: f64 = 5.0;
/// No more noise than this is assumed of a tensor before it has shown any.
const MOST_PRIOR: f64 = 0.03;
/// The report gives the smallest fault that would have been seen in this share of the gradients.
const COVERED: f64 = 0.9;

/// One norm in one step.
struct Sample {
    key: u64,
    index: usize,
    norms: [f64; 2],
    count: f64,
    /// The root mean square of its role's values.
    typical: f64,
    norm_of_role: f64,
    epsilon: f64,
    /// What the tensor's own last place makes of its norm.
    resolution: f64,
    /// Known on check steps.
    turn: Option<f64>,
    twins: Option<TwinNoise>,
    patience: Patience,
    /// The noise that it has from what fed it in this step.
    fed: f64,
    /// A deviation up to this passes whatever the noise.
    excused: f64,
    /// Whether it stands for a group, and then for how many tensors.
    group_size: Option<usize>,
}

#[derive(Default)]
struct Track {
    own: Level,
    twins: Level,
    recent_norm: f64,
    streak: Streak,
    lean: Lean,
    /// The noise before the streak, which must not grow by it.
    noise_before_streak: f64,
}

/// A sample's deviation, as the logarithm of a ratio, and the noise that was expected of it.
struct Reading {
    deviation: f64,
    noise: f64,
}

#[derive(Default)]
pub struct Norms {
    tracks: HashMap<u64, Track>,
    /// The fading peak of each parameter's gradient's noise, which its state and its updates inherit.
    gradient_noise: HashMap<String, f64>,
}

impl Norms {
    pub fn gradient_noise(&self, parameter: &str) -> f64 {
        self.gradient_noise.get(parameter).copied().unwrap_or(0.0)
    }

    /// Returns the smallest relative fault in one gradient that this step would have shown.
    pub fn weigh(
        &mut self,
        scene: &Scene,
        roles: &BTreeMap<usize, RoleNoise>,
        routes: &Routes,
        suspicions: &mut [Suspicion],
    ) -> Option<f64> {
        let reference = scene.steps[0];
        let telling = [Role::ReceivedGradient, Role::Gradient, Role::Activation];
        let telling = telling.iter().find_map(|role| reference.find_role(role));
        let mut smallest_fault = None;
        for (&index, noise) in roles {
            let members = &reference.layout.roles[index];
            let role = &reference.layout.slots[members[0]].role;
            if matches!(role, Role::Parameter | Role::Custom) {
                continue;
            }
            let typical = reference.roles[index].fingerprint.values.ordinary.norm
                / (reference.role_value_count(index).max(1) as f64).sqrt();
            let changes: Vec<_> = scene.changes.iter().filter(|change| change.role == index).collect();
            let sample = |change: &&Change| {
                let is_first = change.changed.indices[0] == members[0];
                self.sample(change, is_first, scene, typical.min(change.changed.ceiling), noise, routes)
            };
            let (mut samples, mut count): (Vec<_>, _) =
                (changes.iter().filter_map(sample).collect(), members.len());
            if samples.is_empty() && *role == Role::ReceivedGradient {
                samples = samples_of_groups(scene, &changes, typical, noise, routes);
                count = samples.len();
            }
            let mut faults = self.weigh_role(reference.number, role, &samples, count, noise, suspicions);
            if *role == Role::ReceivedGradient {
                self.learn_gradient_noise(&changes, typical);
            }
            if Some(index) == telling {
                faults.sort_by(f64::total_cmp);
                let covering =
                    faults.get((COVERED * faults.len().saturating_sub(1) as f64).round() as usize).copied();
                // With no norms, the fault must show in the distance of all its role.
                smallest_fault =
                    Some(covering.unwrap_or(noise.course.limit() * (members.len() as f64).sqrt()));
            }
        }
        smallest_fault
    }

    fn sample(
        &self,
        change: &Change,
        is_first: bool,
        scene: &Scene,
        typical: f64,
        noise: &RoleNoise,
        routes: &Routes,
    ) -> Option<Sample> {
        let Change { index, changed, count, epsilon, tokens, twins, .. } = *change;
        let own_epsilon = changed.slot.dtype.epsilon()?;
        // In 16 bits ReLUs flip all the time, but none lies between the outputs and the first gradient.
        let is_fed_by_outputs = is_first && changed.slot.role == Role::ActivationGradient && epsilon > COARSE;
        // In a wide dtype a flip is rare, so the twins may have had none. Nor have they split their sums.
        let has_rare_flips = scene.setup.has_discrete_choices && epsilon < COARSE;
        let telling_twins = twins.filter(|_| !has_rare_flips && scene.alignment.splits.is_none());
        let mut fed = fed_by(
            if is_fed_by_outputs { &noise.upstream } else { &noise.course },
            epsilon,
            count,
            telling_twins,
        );
        match changed.slot.role {
            Role::State { .. } => {
                fed = fed.max(own_epsilon).max(2.0 * self.gradient_noise(changed.slot.owner()))
            }
            // Weights that have drifted can shift an output's mean.
            Role::Activation => fed = fed.max(0.15 * noise.course.latest),
            // A sum over samples that is kept in 16 bits has a bias, which changes with the split.
            Role::Gradient | Role::ReceivedGradient if twins.is_none() => fed = fed.max(own_epsilon / 2.0),
            // A loss near zero moves by as much of itself as the logits move by outright.
            Role::Loss if epsilon < COARSE => fed = fed.max(2.0 * noise.upstream.latest),
            Role::Buffer => fed = fed.max(own_epsilon).max(noise.upstream.latest),
            _ => {}
        }
        let is_gradient = matches!(changed.slot.role, Role::Gradient | Role::ReceivedGradient);
        // The terms of a bias's gradient mostly cancel, so one that flips weighs much.
        if is_gradient && has_rare_flips && changed.shape.len() <= 1 {
            fed = fed.max(0.5 * noise.source);
        }
        let rerouted = rerouted_norm(noise, routes, is_gradient);
        Some(Sample {
            key: key(changed.slot.identity()),
            index,
            norms: changed.norms?,
            count,
            typical,
            norm_of_role: changed.role.map_or(0.0, |role| role.distance.reference_norm),
            epsilon,
            resolution: 0.4 * if count < FEW_VALUES { epsilon } else { own_epsilon } / count.sqrt(),
            turn: changed.own.filter(|_| count >= FEW_VALUES && tokens.is_none()).map(|own| own.turn()),
            twins,
            patience: if is_gradient && telling_twins.is_some() { CALIBRATED } else { UNCALIBRATED },
            fed,
            excused: tokens
                .map_or(0.0, |tokens| 4.0 / tokens.sqrt())
                .max(rerouted.max(noise.amplified))
                .max(if is_nothing_but_noise(change, typical) { MERE_NOISE } else { 0.0 }),
            group_size: None,
        })
    }

    /// Returns the smallest fault that would have been seen in each tensor that is more than noise.
    fn weigh_role(
        &mut self,
        step: u64,
        role: &Role,
        samples: &[Sample],
        count: usize,
        noise: &RoleNoise,
        suspicions: &mut [Suspicion],
    ) -> Vec<f64> {
        let readings: Vec<_> = samples.iter().map(|sample| self.read(sample, role, noise)).collect();
        let mut surprises: Vec<_> =
            readings.iter().map(|reading| reading.deviation.abs() / reading.noise).collect();
        surprises.sort_by(|a, b| b.total_cmp(a));
        // A layer's weight and bias may share a fault, so the two largest never count.
        let agitation = surprises
            .get((count / 4).max(2))
            .map_or(1.0, |quartile| (quartile / 1.15).clamp(1.0, MOST_AGITATION));

        let mut faults = Vec::new();
        for (sample, Reading { deviation, noise: usual }) in samples.iter().zip(readings) {
            let track = self.tracks.entry(sample.key).or_default();
            let is_gradient = matches!(role, Role::Gradient | Role::ReceivedGradient);
            let patience = sample.patience;
            if !track.streak.is_running() {
                track.noise_before_streak = usual;
            }
            let expected = (agitation * usual.min(track.noise_before_streak)).max(sample.fed);
            let limit = (patience.at_once() * expected).max(sample.excused);
            let (mut share, mut since) = (deviation.abs() / limit, None);
            if is_gradient {
                let (built_up, began) = track.streak.add(
                    step,
                    deviation / expected.max(sample.excused / patience.free),
                    patience,
                );
                (share, since) = (share.max(built_up), began);
                let (leaning, began) =
                    track.lean.add(step, deviation, sample.turn, noise.source.max(sample.epsilon));
                if share <= 1.0
                    && leaning > 1.0
                    && sample.count >= FEW_VALUES
                    && deviation.abs() > sample.excused
                {
                    (share, since) = (leaning, Some(began));
                }
            }
            let [old, new] = sample.norms;
            let suspicion = &mut suspicions[sample.index];
            let before = suspicion.own;
            suspicion.raise(share, Some(Cause::OtherNorm { factor: new / old, noise: expected }), since);
            suspicion.is_of_group |= sample.group_size.is_some() && suspicion.own != before;

            if is_noisy(noise, sample.epsilon) {
                if track.own.get().is_none() {
                    track.own.add(usual);
                }
                track.own.add(deviation.abs().min(3.0 * expected.max(agitation * usual)));
            }
            track.recent_norm = if track.recent_norm > 0.0 { track.recent_norm.midpoint(old) } else { old };
            if sample.count >= FEW_VALUES && sample.excused < 0.5 && old > 0.0 {
                let growth = limit.exp();
                faults.push(
                    (1.0 + sample.group_size.unwrap_or(1) as f64 * (growth * growth - 1.0)).sqrt() - 1.0,
                );
            }
        }
        faults
    }

    fn read(&mut self, sample: &Sample, role: &Role, noise: &RoleNoise) -> Reading {
        let Sample { norms: [old, new], count, typical, epsilon, .. } = *sample;
        let track = self.tracks.entry(sample.key).or_default();
        let least = match role {
            // A few values may be what is left of terms as large as all their role.
            Role::Gradient | Role::ReceivedGradient | Role::State { .. } if count < FEW_VALUES => {
                sample.norm_of_role / 2.0
            }
            _ if count < FEW_VALUES => FLOOR * typical * FEW_VALUES,
            Role::Buffer => FLOOR * typical * count.sqrt(),
            _ => 0.0,
        };
        let scale =
            old.min(new).max(track.recent_norm / 2.0).max(least).max(f64::from(f32::MIN_POSITIVE) / epsilon);
        let deviation = ((new - old).abs() / scale).ln_1p().copysign(new - old);

        let of_turn = sample.turn.filter(|_| is_noisy(noise, epsilon)).map(|turn| SHARE_OF_TURN * turn);
        // Until it has shown its own noise, a tensor that is small among its neighbours may owe much to cancellation.
        let prior = || (epsilon * typical * count.sqrt() / scale / 4.0).min(MOST_PRIOR).max(epsilon / 4.0);
        let of_twins = sample.twins.and_then(|twins| twins.distance).unwrap_or(f64::INFINITY);
        let own = track.own.get().or(of_turn.map(|own| own.min(2.0 * SHARE_OF_TURN * of_twins)));
        let usual = match sample.twins {
            Some(twins) => {
                if track.twins.get().is_none() {
                    track.twins.add(twins.distance.map_or_else(prior, |distance| SHARE_OF_TURN * distance));
                }
                track.twins.add(twins.norm);
                // A run can stay much nearer to its reference than the twins did.
                let nearness =
                    (4.0 * noise.course.latest.max(noise.course.before).max(epsilon) / twins.role).min(1.0);
                let of_twins = track.twins.get().unwrap_or(0.0) * if own.is_some() { nearness } else { 1.0 };
                own.map_or(of_twins, |own| libm::hypot(own, of_twins) / std::f64::consts::SQRT_2)
            }
            None => own.unwrap_or_else(prior).max(of_turn.unwrap_or(0.0) / 2.0),
        };
        // Two right kernels can have biases of their own, which no twin shows.
        let floor = match epsilon > COARSE {
            true if sample.twins.is_some() => epsilon / 20.0,
            true => epsilon / 4.0,
            false => 20.0 * FLOAT32,
        };
        Reading { deviation, noise: usual.max(floor).max(sample.resolution) }
    }

    fn learn_gradient_noise(&mut self, changes: &[&Change], typical: f64) {
        for change in changes {
            let own = self.tracks.get(&key(change.changed.slot.identity())).and_then(|track| track.own.get());
            let now = change
                .changed
                .norms
                .map_or(0.0, |[old, new]| (new - old).abs() / old.max(new).max(f64::MIN_POSITIVE));
            let known = self.gradient_noise.entry(change.changed.slot.owner().into()).or_default();
            *known = (0.98 * *known)
                .max(now)
                .max(own.unwrap_or(0.0))
                .max(is_nothing_but_noise(change, typical).into());
        }
    }
}

/// The gradient of a bias that a norm or a softmax cancels is zero, but for its rounding errors.
fn is_nothing_but_noise(Change { changed, count, epsilon, .. }: &Change, typical: f64) -> bool {
    let errors = if *epsilon > COARSE { 2.0 * epsilon } else { 256.0 * epsilon } * typical * count.sqrt();
    let may_cancel = changed.slot.name.contains("bias") || (*epsilon < COARSE && changed.shape.len() <= 1);
    may_cancel && changed.slot.role != Role::Activation && changed.norms.is_some_and(|[old, _]| old < errors)
}

/// Whether the role has all the noise of its dtype. A run that has only just begun to differ teaches nothing.
fn is_noisy(noise: &RoleNoise, epsilon: f64) -> bool {
    noise.course.latest >= epsilon / 8.0
}

/// How far flipped routes move a norm outside the experts. An output's moves only by the tokens that flipped.
fn rerouted_norm(noise: &RoleNoise, routes: &Routes, is_gradient: bool) -> f64 {
    if is_gradient && routes.may_have_flipped() {
        0.25 * noise.rerouted
    } else {
        0.5 * noise.rerouted.powi(2)
    }
}

/// A sudden rise of the distance is a flipped decision, which can strike a few tensors hard.
fn fed_by(course: &super::distances::Course, epsilon: f64, count: f64, twins: Option<TwinNoise>) -> f64 {
    let (trust, usual) =
        twins.map_or((1.0, epsilon), |twins| (0.5, twins.role.clamp(epsilon, 4.0 * epsilon)));
    let share = trust * (0.7 / count.sqrt()).max(0.1);
    share * course.latest + 0.5 * course.rise(usual)
}

/// Between check steps, format 1 has the gradients' norm only for each group, to six digits.
fn samples_of_groups(
    scene: &Scene,
    changes: &[&Change],
    typical: f64,
    noise: &RoleNoise,
    routes: &Routes,
) -> Vec<Sample> {
    let [reference, run] = scene.steps;
    let run_norms: HashMap<_, _> = run.group_metrics("grad_l2").collect();
    let sample = |(group, old): (&str, f64)| {
        let members: Vec<_> = changes.iter().filter(|change| change.changed.slot.group == group).collect();
        let first = members.first().filter(|first| !first.changed.includes_ignored)?;
        let is_alike = run.layout.slots[first.changed.indices[1]].group == group;
        let norms = [old, *run_norms.get(group).filter(|_| is_alike)?];
        norms.iter().all(|norm| norm.is_finite() && *norm >= 0.0).then(|| Sample {
            key: key(group),
            index: first.index,
            norms,
            count: members.iter().map(|change| change.count).sum(),
            typical,
            norm_of_role: 0.0,
            epsilon: first.epsilon,
            resolution: 5e-6,
            turn: None,
            twins: None,
            patience: UNCALIBRATED,
            fed: fed_by(&noise.course, first.epsilon, first.count, None),
            excused: rerouted_norm(noise, routes, true).max(noise.amplified),
            group_size: Some(members.len()),
        })
    };
    reference.group_metrics("grad_l2").filter_map(sample).collect()
}
