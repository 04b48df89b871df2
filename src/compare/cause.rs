//! Names the likely cause of a difference, or says that it is unknown.

use super::describe::has_outlier;
use super::differences::{Changed, Difference, Measure};
use super::element::Element;
use super::setup::Setup;
use super::{Cause, CauseKind, Location};
use crate::log::{Phase, Role, Slot};

/// Why a difference is not rounding.
#[derive(Clone, Copy)]
pub enum Reason {
    /// It had to be exact, whatever its size.
    Discrete,
    /// One element changed, by much or for no reason.
    LoneElement,
    TooLarge {
        after_drift: bool,
    },
    BeyondTolerance {
        after_drift: bool,
    },
    /// It is small, but the same program ran in the same environment.
    Unexplained,
}

const CORRUPTION: &str = "Looks like silent data corruption. Run again: a transient fault will not repeat.";

fn cause(kind: CauseKind, text: impl Into<String>) -> Cause {
    Cause { kind, text: text.into() }
}

pub fn of_divergence(difference: &Difference, reason: Reason) -> Cause {
    match difference {
        Difference::Setting { .. } => cause(
            CauseKind::Hyperparameter,
            "The optimizer was given another hyperparameter. Check its settings, the schedule, and what a resume restores.",
        ),
        Difference::Missing(slot) | Difference::Extra(slot) => of_absence(slot),
        Difference::Form { slot, .. } => of_phase(slot.phase).unwrap_or_else(|| {
            cause(
                CauseKind::Unknown,
                "The dtype or shape changed. Check the model's code and its precision settings.",
            )
        }),
        Difference::Bits(changed) => of_values(changed, reason),
    }
}

pub fn of_rounding(difference: Option<&Difference>, setup: &Setup, splits: Option<[u32; 2]>) -> Cause {
    let is_lone_element = matches!(difference, Some(Difference::Bits(changed)) if Element::of(changed).is_some_and(|element| element.is_telling));
    if is_lone_element {
        let text = "One element changed a little. Rounding can do that, and so can corruption: run again to see whether it repeats.";
        return cause(CauseKind::Unknown, text);
    }
    let environment = setup.differences.iter().filter(|difference| difference.section == "environment");
    let mut changes: Vec<_> =
        environment.map(|change| format!("{} ({})", change.name, change.change())).collect();
    changes.splice(
        0..0,
        splits.map(|[reference, run]| format!("the split into microbatches ({reference} → {run} per step)")),
    );
    let origin = match changes.len() {
        0 => "The environments agree, so the code changed or an operator is not deterministic.".into(),
        1..=3 => format!("What changed: {}.", changes.join(", ")),
        count => format!("What changed: {}, and {} more.", changes[..3].join(", "), count - 3),
    };
    cause(CauseKind::Rounding, format!("The size is that of reordered floating-point arithmetic. {origin}"))
}

/// For a difference that began at the size of rounding, where rounding had no reason to begin.
pub fn of_small_beginning(later: &Location) -> Cause {
    let text = format!(
        "It began as small as rounding, but the environments match and the steps before were identical. \
         It outgrew rounding at step {} ({}). Run again: a transient fault will not repeat.",
        later.step, later.text
    );
    cause(CauseKind::Unknown, text)
}

fn of_phase(phase: Phase) -> Option<Cause> {
    Some(match phase {
        Phase::Init => cause(
            CauseKind::Init,
            "The runs start from different states. Check the seed, the checkpoint, and that every parameter is initialised.",
        ),
        Phase::Data => cause(
            CauseKind::Data,
            "The model was given other data. Check the data set, its order, and every generator that shuffling and augmentation use.",
        ),
        Phase::Rng => cause(
            CauseKind::Rng,
            "A random generator is in another state: it was seeded differently, drawn from more or less often, or not restored.",
        ),
        _ => return None,
    })
}

fn of_absence(slot: &Slot) -> Cause {
    match slot.role {
        Role::Parameter | Role::Buffer if slot.phase == Phase::Init => cause(
            CauseKind::Init,
            "The models differ in structure, or this tensor is tied to another in only one of them.",
        ),
        Role::Gradient | Role::ReceivedGradient => cause(
            CauseKind::Unknown,
            "On one side this parameter has no gradient: it is frozen, detached or unused there.",
        ),
        _ => cause(
            CauseKind::Unknown,
            "The two sides keep different state. Check the optimizer and its options.",
        ),
    }
}

fn of_values(changed: &Changed, reason: Reason) -> Cause {
    let one_bit_flipped = Element::of(changed).is_some_and(|element| element.bit.is_some());
    if matches!(reason, Reason::LoneElement) && (one_bit_flipped || changed.slot.phase != Phase::Init) {
        return cause(CauseKind::Corruption, CORRUPTION);
    }
    if let Some(cause) = of_phase(changed.slot.phase) {
        return cause;
    }
    let is_batch_statistic = ["running_mean", "running_var", "num_batches_tracked"]
        .iter()
        .any(|name| changed.slot.name.ends_with(name));
    match (changed.measure(), reason) {
        (Some(measure), _) if measure.finiteness_differs() => cause(
            CauseKind::NonFinite,
            "NaN or infinity appears here on one side only: an overflow, or an operator outside its domain.",
        ),
        (Some(measure), _) if is_one_spike(measure) => {
            cause(CauseKind::Corruption, format!("One value dwarfs all others. {CORRUPTION}"))
        }
        _ if is_batch_statistic => cause(
            CauseKind::BatchStatistics,
            "Running statistics moved differently: the layer saw other batches, or ran more often, as under recomputation.",
        ),
        (_, Reason::BeyondTolerance { .. }) => cause(
            CauseKind::Unknown,
            "This is beyond --rtol and --atol. Without them, samerun says whether it is rounding.",
        ),
        (_, Reason::Unexplained) => cause(
            CauseKind::Unknown,
            "The size is that of rounding, but the same program ran in the same environment, so no arithmetic was \
             reordered. Run again: a transient fault will not repeat.",
        ),
        (_, Reason::TooLarge { after_drift: true }) => {
            cause(CauseKind::Unknown, "This jump is far above the drift that rounding had caused.")
        }
        _ => cause(
            CauseKind::Unknown,
            "Rounding cannot explain this. Look at the code that computes this tensor.",
        ),
    }
}

/// Whether a single huge value accounts for the whole difference, in a tensor of many.
fn is_one_spike(measure: &Measure) -> bool {
    let peak = measure.run.max_abs();
    has_outlier(measure)
        && measure.value_count > 1
        && peak > 1e3 * measure.reference.norm()
        && peak > 0.999 * measure.run.norm()
}
