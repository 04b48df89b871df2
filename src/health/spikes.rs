//! Watches for a value far above all that its kind has had lately.

use std::collections::{HashMap, VecDeque};

use crate::log::{NORM_BEFORE_CLIPPING, Phase, Role, Step};
use crate::verdict::{Cause, Concern, Detail, Finding, Location, Spike, SpikeSubject, Warnings};

const WINDOW: usize = 32;
/// A spike is this many times the window's peak.
const SPIKE: f64 = 8.0;
/// It is a fault at this many times the whole run's peak. A model that has converged meets a hard sample now and then, whose
/// gradient towers over the window but not over those of the first steps.
const RECORD: f64 = 8.0;
/// The factor is higher where many values leap together, as they do on a recurrent model's cliffs.
const BROAD_RECORD: f64 = 64.0;
/// This many times the whole run's peak is a fault even during warm-up.
const GROSS: f64 = 1e4;
/// A value that makes up this share of its kind's norm stands alone.
const LONE: f64 = 0.9;

#[derive(Default)]
pub struct SpikeWatch {
    peaks: HashMap<SpikeSubject, Peaks>,
}

#[derive(Default)]
struct Peaks {
    recent: VecDeque<f64>,
    ever: f64,
}

impl SpikeWatch {
    pub(super) fn push(&mut self, step: &Step, is_armed: bool, warnings: &mut Warnings) -> Option<Finding> {
        let mut judge = |subject: SpikeSubject, value: f64, is_lone: bool| {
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
            let spike = Spike { subject, value, times_recent_peak: value / recent };
            let limit = ever * if is_lone { RECORD } else { BROAD_RECORD };
            if is_armed && value <= limit {
                warnings.add(step.number, Concern::Spike(spike.clone()));
            }
            // A gradient that was all but zero until now says nothing by its ratio.
            (if is_armed { value > limit } else { value > GROSS * ever.max(1.0) })
                .then_some(Detail::Spike(spike))
        };

        // The gradients as autograd left them come first: clipping would hide a spike in them.
        let scale = step.loss_scale();
        let mut in_role = |role: Role, subject: SpikeSubject, scale: f64| {
            let summary = step.roles.iter().rfind(|summary| step.layout.slots[summary.peak].role == role)?;
            let (slot, values) = (&step.layout.slots[summary.peak], &summary.fingerprint.values);
            let is_lone = values.max_abs() > LONE * values.norm();
            let detail = judge(subject, values.max_abs() / scale, is_lone)?;
            Some(fault(Location::of_slot(step.number, 0, slot, detail), is_lone))
        };
        let in_roles = [
            in_role(Role::Gradient, SpikeSubject::Gradients, scale),
            in_role(Role::ReceivedGradient, SpikeSubject::ReceivedGradients, 1.0),
            in_role(Role::Parameter, SpikeSubject::Parameters, 1.0),
        ];
        let in_groups: Vec<_> = step
            .group_metrics("max_abs")
            .filter_map(|(group, value)| {
                let is_lone =
                    step.metric(&format!("group:{group}:grad_l2")).is_some_and(|norm| value > LONE * norm);
                let detail = judge(SpikeSubject::GradientsOfGroup(group.into()), value, is_lone)?;
                Some(fault(
                    Location {
                        group: Some(group.into()),
                        ..Location::new(step.number, 0, Phase::Backward, detail)
                    },
                    is_lone,
                ))
            })
            .collect();
        // A norm that has overflowed makes clipping zero all gradients, and then nothing else shows it.
        let unclipped = step.metric(NORM_BEFORE_CLIPPING).filter(|norm| !norm.is_nan()).and_then(|norm| {
            let detail = judge(SpikeSubject::NormBeforeClipping, norm.min(f32::MAX.into()), false)?;
            let received = step.find_role(&Role::ReceivedGradient).map(|role| &step.roles[role]);
            Some(match received.filter(|role| role.fingerprint.norm() > 0.0) {
                Some(role) => {
                    let is_lone = role.fingerprint.values.max_abs() > LONE * role.fingerprint.norm();
                    fault(Location::of_slot(step.number, 0, &step.layout.slots[role.peak], detail), is_lone)
                }
                None => Finding {
                    location: Location::new(step.number, 0, Phase::Optimizer, detail),
                    cause: Cause::SpikeBeforeClipping,
                },
            })
        });
        in_roles.into_iter().flatten().chain(in_groups).chain(unclipped).next()
    }
}

fn fault(location: Location, is_lone: bool) -> Finding {
    Finding { location, cause: if is_lone { Cause::LoneSpike } else { Cause::BroadSpike } }
}
