//! Watches for a huge activation, which the next norm would hide.

use std::sync::Arc;

use crate::log::{Layout, Role, Step};
use crate::verdict::{Cause, Detail, Finding, Location, Spike, SpikeSubject};

/// A fault is this many times the run's peak. An outlier among the inputs stays below it.
const RECORD: f64 = 64.0;
/// The same during warm-up.
const GROSS: f64 = 1e4;

#[derive(Default)]
pub struct ActivationWatch {
    /// Above zero and below it, since a mask would hide all else on its side.
    peaks: [f64; 2],
    /// Each tensor's norm in the step before.
    before: Option<(Arc<Layout>, Vec<f32>)>,
}

impl ActivationWatch {
    pub(super) fn push(&mut self, step: &Step, is_armed: bool) -> Option<Finding> {
        let slots = &step.layout.slots;
        let roles = || step.roles.iter().filter(|role| slots[role.peak].role == Role::Activation);
        roles().next()?;
        let (known, mut fault) = (self.peaks, None);
        for role in roles() {
            let values = &role.fingerprint.values;
            let lowest = if is_mask(-values.min) { 0.0 } else { -values.min };
            for (side, value) in [values.max, lowest].into_iter().enumerate() {
                self.peaks[side] = self.peaks[side].max(value);
                let peak = known[0].max(known[1]);
                if peak > 0.0 && value > if is_armed { RECORD } else { GROSS } * peak.max(1.0) {
                    let spike =
                        Spike { subject: SpikeSubject::Activations, value, times_recent_peak: value / peak };
                    let slot = self.origin(step, step.layout.role_of[role.peak], value).unwrap_or(role.peak);
                    let is_lone = step.norm(slot).is_some_and(|norm| f64::from(norm) < 2.0 * value);
                    let location = Location::of_slot(step.number, 0, &slots[slot], Detail::Spike(spike));
                    fault.get_or_insert(Finding {
                        location,
                        cause: if is_lone { Cause::LoneSpike } else { Cause::BroadSpike },
                    });
                }
            }
        }
        self.before =
            Some((step.layout.clone(), (0..slots.len()).map_while(|slot| step.norm(slot)).collect()));
        fault
    }

    /// The first output that has leapt. Those after it only pass the value on.
    fn origin(&self, step: &Step, role: usize, value: f64) -> Option<usize> {
        let (_, before) = self.before.as_ref().filter(|(layout, _)| layout.slots == step.layout.slots)?;
        let has_leapt = |slot: &usize| {
            let norms = step.norm(*slot).zip(before.get(*slot));
            norms.is_some_and(|(now, before)| now > 2.0 * before && f64::from(now) > value / RECORD)
        };
        step.layout.roles[role].iter().copied().find(has_leapt)
    }
}

/// Masks hold the lowest value of a dtype, or a negative power of ten, and come only with the first padded batch.
fn is_mask(magnitude: f64) -> bool {
    let is_near = |other: f64| (magnitude / other - 1.0).abs() < 0.01;
    magnitude >= 999.0
        && (is_near(65504.0) || magnitude > 3e38 || is_near(10f64.powf(magnitude.log10().round())))
}
