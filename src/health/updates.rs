//! Watches for a step that moves every group much further than the one before.

use std::collections::HashMap;

use crate::log::{Phase, Role, Step};
use crate::verdict::{Cause, Detail, Finding, Location};

/// In a jump, every group's update is this many times that of the step before.
const JUMP: f64 = 1.3;
/// During warm-up it takes this many.
const GROSS_JUMP: f64 = 20.0;
/// The gain is the update over the norm of what it follows from, and must rise by this factor too.
/// A hard batch lifts both, and is no fault. It also turns the momentum towards weights that Adam moves
/// faster, so the gain must outgrow the gradient as well.
const GAIN_JUMP: f64 = 2.0;

#[derive(Default)]
pub struct UpdateWatch {
    previous: Option<Seen>,
}

struct Seen {
    groups: HashMap<String, f64>,
    gain: f64,
    gradient: f64,
    /// The learning rate explains a fault, and never detects one.
    lr: Option<f64>,
}

impl UpdateWatch {
    pub(super) fn push(&mut self, step: &Step, is_armed: bool) -> Option<Finding> {
        let state = |kind: &str| Role::State { state: kind.into() };
        let driver = [state("exp_avg"), state("momentum_buffer"), Role::ReceivedGradient]
            .iter()
            .find_map(|role| step.find_role(role))?;
        let now = Seen {
            groups: step.group_metrics("update_l2").map(|(group, norm)| (group.into(), norm)).collect(),
            gain: step.metric("update_norm")? / step.roles[driver].fingerprint.norm(),
            gradient: step.metric("group:all:grad_l2")?,
            lr: step.setting("lr").and_then(|lr| lr.parse().ok()),
        };
        let before = self.previous.take();
        let now = self.previous.insert(now);
        let before = before?;

        let ratios = now.groups.iter().filter_map(|(group, norm)| {
            Some(norm / before.groups.get(group).filter(|&&before| before > 0.0)?)
        });
        let least = ratios.reduce(f64::min)?;
        let is_scheduled = step.metric("lr_rise_is_scheduled") == Some(1.0);
        if least <= if is_armed { JUMP } else { GROSS_JUMP }
            || now.gain <= GAIN_JUMP * before.gain * (now.gradient / before.gradient).max(1.0)
            || is_scheduled
        {
            return None;
        }
        let location = Location::new(step.number, 0, Phase::Optimizer, Detail::UpdateJump(least));
        let location = Location { group: Some("all".into()), ..location };
        Some(match before.lr.zip(now.lr).filter(|(before, now)| *now > JUMP * before) {
            Some((before, now)) => Finding {
                location: Location { tensor: Some("lr".into()), ..location },
                cause: Cause::LearningRateJump([before, now]),
            },
            None => Finding { location, cause: Cause::UpdateJump },
        })
    }
}
