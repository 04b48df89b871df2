//! Picks, once a step has a fault, the earliest tensor that the evidence supports.

use super::{Suspicion, module_of};
use crate::compare::differences::Difference;
use crate::log::{Role, Slot};
use crate::verdict::Cause;

/// Once there is a fault, this share of a tensor's limit is evidence enough to name it.
const SUPPORTED: f64 = 0.6;
/// A parameter stands out if it has leapt by this many times its noise, and has a lead over all others.
const LEAP: f64 = 5.0;

pub struct Culprit {
    /// Its place among the step's differences.
    pub index: usize,
    /// Whether the evidence points at this tensor, and not only at its role or group.
    pub is_singled_out: bool,
    pub cause: Option<Cause>,
    pub since: Option<u64>,
}

/// `fault` is the first difference that is beyond its limit, or whose role is.
pub fn culprit(fault: usize, differences: &[Difference], suspicions: &[Suspicion]) -> Culprit {
    let all = || {
        (0..)
            .zip(differences)
            .filter_map(|(index, difference)| Some((index, difference.slot()?, &suspicions[index])))
    };
    let named = |(index, _, suspicion): (usize, &Slot, &Suspicion)| Culprit {
        index,
        is_singled_out: !suspicion.is_of_group,
        cause: suspicion.cause.clone(),
        since: suspicion.since,
    };
    let unnamed = Culprit { index: fault, is_singled_out: false, cause: None, since: None };
    let Some(at_fault) = differences[fault].slot() else { return unnamed };
    let older = all().filter(|(.., suspicion)| suspicion.own > 1.0 && suspicion.since.is_some());
    if let Some(oldest) = older.min_by_key(|(.., suspicion)| suspicion.since) {
        return named(oldest);
    }

    // One parameter's gradient feeds no other's, so a milder deviation there is chance.
    let is_role_at_fault = suspicions[fault].of_role > 1.0;
    let proved = all().find(|(index, slot, suspicion)| {
        suspicion.own > 1.0 && (*index == fault || slot.role == at_fault.role)
    });
    let could_be_the_source = |index: usize, slot: &Slot| match proved {
        _ if index < fault
            && matches!(slot.role, Role::Activation | Role::Loss | Role::ActivationGradient) =>
        {
            true
        }
        Some((last, proved, _)) => {
            index <= last
                && (slot.owner() == proved.owner()
                    || (slot.role == proved.role && proved.role == Role::Activation))
        }
        None => is_role_at_fault && slot.role == at_fault.role,
    };
    let earliest = all()
        .find(|(index, slot, suspicion)| suspicion.own >= SUPPORTED && could_be_the_source(*index, slot));

    // Parameters are read after their update, so one that was changed before the step shows first in its layer's output.
    let leaper = match earliest {
        Some((_, slot, _)) if slot.role == Role::Activation => {
            leaper(all(), 2.0).filter(|(_, own, _)| module_of(&own.name) == slot.name)
        }
        None if at_fault.role == Role::Parameter => leaper(all(), 2.0),
        None if at_fault.role == Role::Activation => leaper(all(), 5.0),
        _ => None,
    };
    match (leaper, earliest) {
        (Some(leaper), _) => {
            Culprit { is_singled_out: true, cause: Some(Cause::OtherUpdate), since: None, ..named(leaper) }
        }
        (None, Some(earliest)) => named(earliest),
        (None, None) => unnamed,
    }
}

fn leaper<'a>(
    all: impl Iterator<Item = (usize, &'a Slot, &'a Suspicion)>,
    lead: f64,
) -> Option<(usize, &'a Slot, &'a Suspicion)> {
    let mut parameters: Vec<_> = all.filter(|(.., suspicion)| suspicion.leap > 0.0).collect();
    parameters.sort_by(|a, b| b.2.leap.total_cmp(&a.2.leap));
    let next = parameters.get(1).map_or(0.0, |next| next.2.leap);
    parameters.first().copied().filter(|first| first.2.leap > LEAP.max(lead * next))
}
