//! Watches the loss for a jump, and for a shift that lasts.

use std::collections::VecDeque;

use super::{Guards, WARM_UP};
use crate::log::Phase;
use crate::verdict::{Cause, Concern, Detail, Finding, Location, Warnings};

/// A shift shows in the median of this many steps.
const RECENT: usize = 8;
/// That median is held to up to this many steps before them.
const EARLIER: usize = 24;
/// A shift must exceed this many standard deviations of the noise from step to step.
const DEVIATIONS: f64 = 4.0;
/// It must also exceed this share of the run's first loss, since a loss near zero has hardly any noise.
const LEAST_SHIFT: f64 = 0.05;

#[derive(Default)]
pub struct LossWatch {
    first: Option<f64>,
    window: VecDeque<(u64, f64)>,
}

impl LossWatch {
    pub(super) fn push(
        &mut self,
        step: u64,
        loss: f64,
        guards: &Guards,
        warnings: &mut Warnings,
    ) -> Option<Finding> {
        let last_five = self.window.iter().rev().take(5).map(|&(_, loss)| loss);
        let mean = last_five.clone().sum::<f64>() / last_five.count() as f64;
        if loss > guards.max_loss && loss > guards.loss_jump * mean {
            warnings.add(step, Concern::LossJump { loss, recent_mean: mean });
        }
        let first = *self.first.get_or_insert(loss);
        if self.window.len() == EARLIER + RECENT {
            self.window.pop_front();
        }
        self.window.push_back((step, loss));
        if self.window.len() < WARM_UP as usize + RECENT {
            return None;
        }

        let losses: Vec<f64> = self.window.iter().map(|&(_, loss)| loss).collect();
        let (earlier, recent) = losses.split_at(losses.len() - RECENT);
        // The noise is taken from differences, so that a loss which is still falling does not look noisy.
        let noise = median(earlier.windows(2).map(|pair| (pair[1] - pair[0]).abs())) * 1.05;
        let (level, now) =
            (median(earlier[earlier.len() - RECENT..].iter().copied()), median(recent.iter().copied()));
        let lowest = recent.iter().copied().fold(f64::INFINITY, f64::min);
        if now - level <= (DEVIATIONS * noise).max(LEAST_SHIFT * first.abs())
            || lowest - level < (now - level) / 2.0
        {
            return None;
        }
        let searched = losses.len() - 2 * RECENT;
        let onset = self.window[searched + change_point(&losses[searched..])].0;
        if !guards.shuffled {
            self.window.clear();
            warnings.add(onset, Concern::LossShift([level, now]));
            return None;
        }
        let location = Location::new(onset, 0, Phase::Loss, Detail::LossShift([level, now]));
        Some(Finding {
            location: Location { tensor: Some("loss".into()), ..location },
            cause: Cause::LossShift,
        })
    }
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
}

/// The index from which a second, higher level fits the values best, by least squares.
fn change_point(values: &[f64]) -> usize {
    let mean = |part: &[f64]| part.iter().sum::<f64>() / part.len() as f64;
    let gain = |split: usize| {
        (mean(&values[split..]) - mean(&values[..split])) * ((split * (values.len() - split)) as f64).sqrt()
    };
    (1..values.len()).max_by(|&a, &b| gain(a).total_cmp(&gain(b))).unwrap_or(0)
}
