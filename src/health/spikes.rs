//! Watches for a value far above all that its kind has had lately.

use std::collections::{HashMap, VecDeque};

use super::{Fault, at_slot};
use crate::compare::{CauseKind, Location, Warning};
use crate::log::{Number, Phase, Role, Step};

const WINDOW: usize = 32;
/// Times the window's peak.
const SPIKE: f64 = 8.0;
/// Times the whole run's peak. A model that has converged meets a hard sample now and then, whose
/// gradient towers over the window but not over those of the first steps.
const RECORD: f64 = 8.0;
/// The same where many values leap together, as they do on a recurrent model's cliffs.
const BROAD_RECORD: f64 = 64.0;
/// Times the whole run's peak, even during warm-up.
const GROSS: f64 = 1e4;
/// A value that makes up this share of its kind's norm stands alone.
const LONE: f64 = 0.9;

#[derive(Default)]
pub struct SpikeWatch {
    peaks: HashMap<String, Peaks>,
}

#[derive(Default)]
struct Peaks {
    recent: VecDeque<f64>,
    ever: f64,
}

impl SpikeWatch {
    pub(super) fn push(&mut self, step: &Step, is_armed: bool, warnings: &mut Vec<Warning>) -> Option<Fault> {
        let mut judge = |subject: String, value: f64, is_lone: bool| {
            let peaks = self.peaks.entry(subject.clone()).or_default();
            let (recent, ever) = (peaks.recent.iter().copied().fold(0.0, f64::max), peaks.ever);
            if peaks.recent.len() == WINDOW {
                peaks.recent.pop_front();
            }
            peaks.recent.push_back(value);
            peaks.ever = ever.max(value);
            if recent == 0.0 || value <= SPIKE * recent {
                return None;
            }
            let text = format!(
                "the largest {subject} is {:.3}, {:.2} times its recent peak",
                Number(value),
                Number(value / recent)
            );
            let limit = ever * if is_lone { RECORD } else { BROAD_RECORD };
            if is_armed && value <= limit {
                Warning::add(warnings, "spike", step.number, text.clone());
            }
            // A gradient that was all but zero until now says nothing by its ratio.
            (if is_armed { value > limit } else { value > GROSS * ever.max(1.0) }).then_some(text)
        };

        // The gradients as autograd left them come first: clipping would hide a spike in them.
        let scale = step.setting("loss_scale").and_then(|scale| scale.parse().ok()).unwrap_or(1.0);
        let mut in_role = |role: Role, subject: &str, scale: f64| {
            let summary = step.roles.iter().rfind(|summary| step.layout.slots[summary.peak].role == role)?;
            let (slot, values) = (&step.layout.slots[summary.peak], &summary.fingerprint.values);
            let is_lone = values.max_abs() > LONE * values.norm();
            let text = judge(subject.into(), values.max_abs() / scale, is_lone)?;
            Some(fault(at_slot(step, slot, format!("{}: {text}", slot.name)), is_lone))
        };
        let in_roles = [
            in_role(Role::Gradient, "gradient", scale),
            in_role(Role::ReceivedGradient, "gradient that the optimizer received", 1.0),
            in_role(Role::Parameter, "parameter", 1.0),
        ];
        let in_groups: Vec<_> = step
            .group_metrics("max_abs")
            .filter_map(|(group, value)| {
                let is_lone =
                    step.metric(&format!("group:{group}:grad_l2")).is_some_and(|norm| value > LONE * norm);
                let text = judge(format!("gradient in {group}"), value, is_lone)?;
                Some(fault(
                    Location {
                        group: Some(group.into()),
                        ..Location::new(step.number, 0, Phase::Backward, text)
                    },
                    is_lone,
                ))
            })
            .collect();
        in_roles.into_iter().flatten().chain(in_groups).next()
    }
}

fn fault(location: Location, is_lone: bool) -> Fault {
    match is_lone {
        true => Fault::new(
            location,
            CauseKind::Corruption,
            "One value dwarfs all others, which looks like silent data corruption.",
        ),
        false => Fault::new(
            location,
            CauseKind::Unknown,
            "Many values leap at once: a bad batch, an instability, or corruption further up.",
        ),
    }
}
