//! Judges real runs by their errors against float64. `docs/verify.md` gives the rules.

use std::collections::{HashMap, HashSet};

use crate::compare::{Errors, TensorError, first_limit};
use crate::log::{Phase, Role};
use crate::verdict::{Detail, Location, Paired};

/// Healthy changes come to 1.2 times the old error, and two sketches may add half as much again.
const TIMES_THE_OLD: f64 = 3.0;
/// Once a tensor has inherited an update's error, the two errors have drifted apart too.
const TIMES_THE_OLD_LATER: f64 = 10.0;
/// Healthy modules enlarge the error before them by up to 1.5 in small models, and lost precision by over 10.
const CLEAR_JUMP: f64 = 8.0;
/// Adam turns a gradient that is mostly rounding into a full step, so this share of a change is never too much.
const OF_CHANGE: f64 = 0.05;
/// A tensor that is smaller than this share of what is typical in its role may be all rounding.
const NEGLIGIBLE: f64 = 1e-2;
/// Neither a flip nor healthy rounding loses this share of an update.
const MOST: f64 = 0.5;
const MANY_VALUES: u64 = 16;
const COARSE: f64 = 1e-5;

/// A tensor with too large an error.
pub struct Loss {
    pub location: Location,
    /// False if a decision that rounding has flipped could explain it.
    pub is_certain: bool,
}

/// What one run's errors show beside another's.
pub struct Beside {
    /// The first tensor with far more error than the old run has there.
    pub loss: Option<Loss>,
    /// The largest ratio of the two errors in the first step.
    pub ratio: f64,
    /// The first step in which rounding has flipped a decision, whose error later passes no longer have.
    pub flipped_at: Option<u64>,
}

/// One tensor's error, relative to its truth.
#[derive(Clone, Copy)]
struct Sized<'a> {
    tensor: &'a TensorError,
    error: f64,
}

impl Sized<'_> {
    /// Sketches of 16 sums take about a quarter of a bias's wandering for a way along the truth.
    fn uncertainty(&self) -> f64 {
        let TensorError { slot, is_vector, absolute, norm, .. } = self.tensor;
        let is_along_truth = slot.role == Role::Parameter && *is_vector && *norm > 0.0;
        if is_along_truth { (absolute / norm).min(1.0) / 4.0 } else { 0.0 }
    }
}

/// A run's errors, with the median of each role in each step.
pub struct Accuracy<'a> {
    pub errors: &'a Errors,
    sized: Vec<Sized<'a>>,
    medians: HashMap<(u64, &'a Role), f64>,
}

impl<'a> Accuracy<'a> {
    pub fn new(errors: &'a Errors) -> Self {
        let typical =
            medians(errors.tensors.iter().map(|own| (own, own.norm / (own.count.max(1) as f64).sqrt())));
        let size = |tensor: &'a TensorError| {
            let is_of_training =
                tensor.slot.phase >= Phase::Backward && tensor.slot.phase <= Phase::Optimizer;
            let least =
                NEGLIGIBLE * typical[&(tensor.step, &tensor.slot.role)] * (tensor.count as f64).sqrt();
            let is_idle = is_of_training && tensor.norm <= least;
            let error = match tensor.slot.role {
                _ if tensor.absolute == 0.0 || tensor.absolute.is_infinite() => tensor.absolute,
                // A part of a bias may wander, as that of the keys does, so only its way along the truth counts.
                Role::Parameter if tensor.is_vector => {
                    if is_idle {
                        0.0
                    } else {
                        tensor.lost_share().abs()
                    }
                }
                _ => {
                    tensor.absolute
                        / tensor.norm.max(if is_of_training { least } else { 0.0 }).max(f64::MIN_POSITIVE)
                }
            };
            Sized { tensor, error }
        };
        let sized: Vec<_> = errors.tensors.iter().map(size).collect();
        Self { errors, medians: medians(sized.iter().map(|own| (own.tensor, own.error))), sized }
    }

    pub fn against(&self, old: &Self, pairing: &[Paired]) -> Beside {
        let renamed: HashMap<_, _> =
            pairing.iter().flat_map(|pair| pair.run.iter().zip(pair.reference.iter().cycle())).collect();
        let of_old: HashMap<_, _> =
            old.sized.iter().map(|own| (key(own.tensor, own.tensor.slot.name.clone()), own)).collect();
        let (mut ratio, mut doubts) = (0.0f64, Vec::new());
        for new in &self.sized {
            let TensorError { step, slot, count, .. } = new.tensor;
            let name = renamed
                .get(&slot.owner().to_owned())
                .map_or(slot.name.clone(), |owner| format!("{owner}{}", &slot.name[slot.owner().len()..]));
            let partner = of_old.get(&key(new.tensor, name));
            // An output that only the new code has is judged by what follows from it.
            if partner.is_none()
                && matches!(slot.role, Role::Activation | Role::ActivationGradient | Role::Input)
            {
                continue;
            }
            let old_error = partner.map_or(0.0, |own| own.error);
            let uncertainty = partner.map_or(0.0, |own| own.uncertainty());
            let usual = old.medians.get(&(*step, &slot.role)).copied().unwrap_or(0.0);
            let yardstick =
                old_error.max(uncertainty).max(usual).max(old.least_error(partner.unwrap_or(&new).tensor));
            let is_fresh = *step == self.first_step();
            let is_drifted = !is_fresh && slot.role != Role::Parameter;
            // The error of a few values is a matter of chance.
            let by_chance = 1.0 + 8.0 / (*count as f64).sqrt();
            let limit = match is_drifted {
                true => (TIMES_THE_OLD_LATER * by_chance * yardstick)
                    .max(first_limit(old.errors.epsilon) * (step - self.first_step() + 1) as f64),
                false => TIMES_THE_OLD * by_chance * yardstick,
            };
            if new.error > limit {
                let loss = self.loss(new, Detail::Error { old: old_error, new: new.error });
                if loss.is_certain {
                    let first = doubts.into_iter().next().map(|(_, first)| first);
                    return Beside { loss: first.or(Some(loss)), ratio, flipped_at: None };
                }
                doubts.push((new.tensor, loss));
            } else if is_fresh && *count >= MANY_VALUES && doubts.is_empty() {
                ratio = ratio.max(new.error / yardstick);
            }
        }
        let tensors: Vec<_> = doubts.iter().map(|(tensor, _)| *tensor).collect();
        let flipped_at = self.passing_flip(&tensors);
        let loss = doubts.into_iter().next().filter(|_| flipped_at.is_none()).map(|(_, first)| first);
        Beside { loss, ratio, flipped_at }
    }

    /// Lost precision recurs in every step. A flip begins in one pass, and only the optimizer remembers it.
    fn passing_flip(&self, doubts: &[&TensorError]) -> Option<u64> {
        let is_of_pass = |own: &TensorError| own.slot.phase <= Phase::Backward;
        let first = doubts.first().filter(|first| first.step > self.first_step() && is_of_pass(first))?;
        let last_step = self.errors.tensors.last()?.step;
        let doubted: HashSet<_> = doubts.iter().map(|own| key(own, own.slot.name.clone())).collect();
        let recovers = |own: &TensorError| {
            (own.step..=last_step)
                .any(|step| !doubted.contains(&(step, &own.slot.role, own.slot.name.clone())))
        };
        let is_explained = |own: &&TensorError| match own.slot.role {
            _ if is_of_pass(own) => recovers(own),
            Role::Parameter => own.lost_share() <= MOST,
            _ => true,
        };
        doubts.iter().all(is_explained).then_some(first.step)
    }

    /// A loss of precision that shows without another run: one module's jump, or most of all updates.
    pub fn clear_loss(&self) -> Option<Loss> {
        let epsilon = self.errors.epsilon;
        let large = if epsilon > COARSE { 4.0 * epsilon } else { 8.0 * first_limit(epsilon) };
        let jumps = self.jumps().filter(|(own, before)| {
            own.error > large && own.error > CLEAR_JUMP * before && own.tensor.count >= MANY_VALUES
        });
        let jump =
            jumps.map(|(own, before)| self.loss(&own, Detail::Jump { before, after: own.error })).next();
        jump.filter(|loss| loss.is_certain).or_else(|| {
            let weights = self.last_changes();
            let [lost, all] = [|own: &TensorError| own.lost_share(), |_: &TensorError| 1.0]
                .map(|share| weights.iter().map(|own| share(own) * own.norm.powi(2)).sum::<f64>());
            let first =
                weights.into_iter().find(|own| own.lost_share() > MOST).filter(|_| lost > MOST * all)?;
            let location =
                Location::of_slot(first.step, 0, &first.slot, Detail::LostUpdate(first.lost_share()));
            Some(Loss { location, is_certain: true })
        })
    }

    /// Each output of the first step with its error, in the order of execution.
    pub fn outputs(&self) -> impl Iterator<Item = (&'a str, f64)> {
        self.jumps().map(|(own, _)| (own.tensor.slot.name.as_str(), own.error))
    }

    /// The outputs by the error that each adds to the largest before it, the worst first.
    pub fn ranked_modules(&self) -> Vec<(String, f64)> {
        let mut before = 0.0f64;
        let added = self.outputs().map(|(name, error)| {
            let added = (error.powi(2) - before.powi(2)).max(0.0).sqrt();
            before = before.max(error);
            (name.into(), added)
        });
        ranked(added, 0.0)
    }

    /// The weights by the share of their change that is lost, the worst first.
    pub fn ranked_weights(&self) -> Vec<(String, f64)> {
        let last = self.sized.iter().filter(|own| own.tensor.slot.role == Role::Parameter && own.error > 0.0);
        let last =
            last.filter(|own| Some(own.tensor.step) == self.errors.tensors.last().map(|last| last.step));
        ranked(last.map(|own| (own.tensor.slot.name.clone(), own.tensor.lost_share().min(1.0))), OF_CHANGE)
    }

    /// The median error of the first step's gradients, or else of its outputs.
    pub fn typical(&self) -> Option<f64> {
        let roles = [Role::ReceivedGradient, Role::Activation];
        roles.iter().find_map(|role| self.medians.get(&(self.first_step(), role)).copied())
    }

    fn first_step(&self) -> u64 {
        self.errors.tensors.first().map_or(0, |first| first.step)
    }

    fn last_changes(&self) -> Vec<&'a TensorError> {
        let weights = self.errors.tensors.iter().filter(|own| own.slot.role == Role::Parameter);
        let last = weights.clone().next_back().map(|last| last.step);
        weights.filter(|own| Some(own.step) == last).collect()
    }

    /// Each output of the first step, with the largest error before it.
    fn jumps(&self) -> impl Iterator<Item = (Sized<'a>, f64)> {
        let first = self.sized.iter().filter(|own| own.tensor.step == self.first_step());
        let outputs = first.filter(|own| own.tensor.slot.role == Role::Activation && own.tensor.norm > 0.0);
        outputs.scan(least_error(self.errors.epsilon), |largest, own| {
            Some((*own, std::mem::replace(largest, largest.max(own.error))))
        })
    }

    /// An error that is small by luck is no yardstick, so it counts as what its dtype would give.
    fn least_error(&self, tensor: &TensorError) -> f64 {
        let own = tensor.slot.dtype.epsilon().unwrap_or(0.0);
        match tensor.slot.role {
            Role::Parameter => OF_CHANGE,
            Role::Activation | Role::Input | Role::Buffer | Role::Frozen if tensor.count >= MANY_VALUES => {
                least_error(own)
            }
            _ => least_error(own.max(self.errors.epsilon)),
        }
    }

    fn loss(&self, own: &Sized, detail: Detail) -> Loss {
        let (TensorError { step, slot, .. }, truth) = (own.tensor, &self.errors.truth);
        let has_flowed_back =
            *step > self.first_step() || (slot.phase >= Phase::Backward && slot.phase != Phase::Buffers);
        let may_flip = truth.has_routers || (truth.has_discrete_choices && has_flowed_back);
        // Where inputs are off by d, a flip changes its layer by more than e with a chance of about d / e².
        let by_flips = 100.0 * least_error(self.errors.epsilon).sqrt();
        let location = Location {
            relative_l2: Some(own.error).filter(|error| error.is_finite()),
            ..Location::of_slot(*step, 0, slot, detail)
        };
        Loss { location, is_certain: !may_flip || own.error > by_flips }
    }
}

/// A float32 sum in another order may lose several more last places. In 16 bits, kernels add up in float32.
fn least_error(epsilon: f64) -> f64 {
    epsilon * if epsilon > COARSE { 0.25 } else { 16.0 }
}

fn key(tensor: &TensorError, name: String) -> (u64, &Role, String) {
    (tensor.step, &tensor.slot.role, name)
}

fn medians<'a>(values: impl Iterator<Item = (&'a TensorError, f64)>) -> HashMap<(u64, &'a Role), f64> {
    let mut roles = HashMap::<_, Vec<f64>>::new();
    values.for_each(|(own, value)| roles.entry((own.step, &own.slot.role)).or_default().push(value));
    let median = |(role, mut values): (_, Vec<f64>)| {
        let middle = values.len() / 2;
        (role, *values.select_nth_unstable_by(middle, f64::total_cmp).1)
    };
    roles.into_iter().map(median).collect()
}

fn ranked(values: impl Iterator<Item = (String, f64)>, least: f64) -> Vec<(String, f64)> {
    let mut values: Vec<_> = values.filter(|(_, value)| *value > least).collect();
    values.sort_by(|one, other| other.1.total_cmp(&one.1));
    values
}
