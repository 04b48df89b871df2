//! Watches the loss for a jump, and for a shift that lasts.

use std::collections::VecDeque;

use super::{Fault, Guards, WARM_UP};
use crate::compare::{CauseKind, Location, Warning};
use crate::log::{Number, Phase};

/// A shift is one of the median of this many steps.
const RECENT: usize = 8;
/// Against the median of up to this many before them.
const EARLIER: usize = 24;
/// In standard deviations of the noise from step to step.
const DEVIATIONS: f64 = 4.0;
/// As a share of the run's first loss, since a loss near zero has hardly any noise.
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
        warnings: &mut Vec<Warning>,
    ) -> Option<Fault> {
        let last_five = self.window.iter().rev().take(5).map(|&(_, loss)| loss);
        let mean = last_five.clone().sum::<f64>() / last_five.count() as f64;
        if loss > guards.max_loss && loss > guards.loss_jump * mean {
            Warning::add(
                warnings,
                "loss-jump",
                step,
                format!("the loss is {:.4}, after a mean of {:.4}", Number(loss), Number(mean)),
            );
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
        // From differences, so that a loss which is still falling does not look noisy. Its level is the latest one.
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
        let text =
            format!("the median loss rose from {:.4} to {:.4}, and stayed there", Number(level), Number(now));
        if !guards.shuffled {
            self.window.clear();
            Warning::add(warnings, "loss-shift", onset, format!("{text}; with --shuffled that is a fault"));
            return None;
        }
        let location = Location { tensor: Some("loss".into()), ..Location::new(onset, 0, Phase::Loss, text) };
        Some(Fault::new(
            location,
            CauseKind::Data,
            "Nothing else in the log leaps, and the data is shuffled, so the data itself may have changed.",
        ))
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
