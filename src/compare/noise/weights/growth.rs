//! Follows how much one weight's norm grows in each step. A wrong weight decay is tiny in a step, but lies along
//! the weight and keeps its sign.

use super::STEPS_OF_PROOF;
use super::previous::Before;
use super::updates::Update;
use crate::compare::noise::gauge::{Level, Patience, Streak};
use crate::compare::noise::{COARSE, Change, FLOAT32, Scene, Suspicion};
use crate::verdict::Cause;

const BIAS: Patience = Patience { free: 4.0, total: 12.0 };
/// Fewer values than this have no direction to speak of.
const FEW_VALUES: f64 = 16.0;

#[derive(Default)]
pub struct Growth {
    /// How far the weight had turned for each step, at the latest check step.
    turning: f64,
    steps: u32,
    streak: Streak,
    /// The noise before the streak, since a bias soon makes the gradients differ too.
    noise_before_streak: f64,
    level: Level,
}

/// One weight's step.
#[derive(Clone, Copy)]
pub struct Stride {
    /// What the reference's norm has grown by.
    growth: f64,
    /// What the run's has grown by beyond that.
    pub excess: f64,
    norm: f64,
    resolution: f64,
}

/// What feeds the noise of one weight's step.
#[derive(Clone, Copy)]
pub struct Feed {
    pub update: Update,
    /// The recent distance of all gradients.
    pub distance: f64,
    /// The same at the latest check step that could show how weights turn.
    pub distance_at_check: Option<f64>,
    /// The noise of this weight's gradient's norm.
    pub own_noise: f64,
}

impl Stride {
    pub fn of(change: &Change, before: &[Before; 2]) -> Option<Self> {
        let ([old, new], slots) =
            (change.changed.norms?, Before::slots_of(before, &change.changed.slot.name)?);
        let growth = old - f64::from(before[0].step.norm(slots[0])?);
        let excess = new - f64::from(before[1].step.norm(slots[1])?) - growth;
        let last_places = 0.3 * change.changed.slot.dtype.epsilon()? / change.count.sqrt();
        excess.is_finite().then_some(Self {
            growth,
            excess,
            norm: old,
            resolution: old * last_places.max(2.0 * FLOAT32),
        })
    }
}

impl Growth {
    /// How large this weight's excess has lately been.
    pub fn usual(&self, stride: &Stride, update: Update) -> f64 {
        self.level.get().unwrap_or(update.difference).max(stride.resolution).max(f64::MIN_POSITIVE)
    }

    pub fn weigh(
        &mut self,
        scene: &Scene,
        change: &Change,
        stride: &Stride,
        feed: Feed,
        suspicion: &mut Suspicion,
    ) {
        let (Stride { growth, excess, norm, resolution }, Feed { update, distance, own_noise, .. }) =
            (*stride, feed);
        self.level.add(excess.abs().min(3.0 * self.usual(stride, update).max(update.difference)));
        self.steps = self.steps.saturating_add(1);
        if let Some(own) = change.changed.own {
            self.turning = own.turn() * norm / f64::from(self.steps).sqrt();
        }
        // In 16 bits one right optimizer loses a decay that another applies.
        let is_telling = change.count >= FEW_VALUES && change.changed.slot.dtype.epsilon() < Some(COARSE);
        let Some(distance_at_check) = feed.distance_at_check.filter(|_| is_telling) else { return };

        // A flipped ReLU can wake a unit on one side, which then takes whole steps. So does noise under Adam.
        let has_flipped = (scene.setup.has_discrete_choices && distance > COARSE)
            || scene.setup.fused_biases.contains(&change.changed.slot.name);
        let noise = self.turning * (distance / distance_at_check).max(1.0)
            + distance * update.size * change.count.sqrt()
            + own_noise * (growth.abs() + update.size)
            + update.difference
            + resolution
            + if has_flipped { update.size } else { 0.0 };
        if has_flipped || !self.streak.is_running() {
            self.noise_before_streak = noise;
        }
        // An adaptive optimizer can send a few elements a whole step the other way. A check step shows that as a turn.
        let is_no_reversal =
            change.changed.own.is_some() || excess.abs() > 8.0 * update.size + 2.0 * growth.abs();
        let most = if is_no_reversal {
            f64::INFINITY
        } else {
            BIAS.free + 1.01 * BIAS.total / f64::from(STEPS_OF_PROOF)
        };
        let deviation = (excess / noise.min(self.noise_before_streak)).clamp(-most, most);
        let (share, since) = self.streak.add(scene.steps[0].number, deviation, BIAS);
        suspicion.raise(share, Some(Cause::OtherGrowth(excess / norm)), since);
    }
}
