//! The sentences for what `verdict` holds as data.

mod cause;
mod gap;
mod import;
mod location;
mod pairing;
pub mod tokens;

use serde_json::Value;

pub use cause::cause;
pub use gap::{Remedies, left_out, obstacle, unseen};
pub use import::{numbering, unread};
pub use location::{location, place};
pub use pairing::pairing;

use crate::log::import::UNDATED;
use crate::log::{Number, Role};
use crate::verdict::{Concern, Form, SettingDifference, Side, Spike, SpikeSubject, Verdict, Warning};

/// The word in capitals that a headline starts with.
pub fn verdict(verdict: Verdict) -> &'static str {
    match verdict {
        Verdict::Identical => "IDENTICAL",
        Verdict::Equivalent => "EQUIVALENT",
        Verdict::Rounding => "ROUNDING",
        Verdict::WithinTolerance => "WITHIN TOLERANCE",
        Verdict::Diverged => "DIVERGED",
        Verdict::Healthy => "HEALTHY",
        Verdict::Faulty => "FAULTY",
        Verdict::Incomplete => "NO VERDICT",
    }
}

pub fn side(side: Side) -> &'static str {
    match side {
        Side::Reference => "reference",
        Side::Run => "run",
    }
}

/// The tensors of a role, in the plural.
pub fn role(role: &Role) -> String {
    match role {
        Role::Input => "inputs",
        Role::Generator => "generator states",
        Role::Activation => "activations",
        Role::Loss => "losses",
        Role::ActivationGradient => "activation gradients",
        Role::Gradient => "gradients",
        Role::ReceivedGradient => "received gradients",
        Role::Parameter => "parameters",
        Role::Buffer => "buffers",
        Role::Custom => "added tensors",
        Role::Frozen => "frozen parameters",
        Role::Companion { companion, buffers: true } => return format!("buffers of {companion}"),
        Role::Companion { companion, buffers: false } => return format!("parameters of {companion}"),
        Role::State { state } => return format!("{state} states"),
    }
    .into()
}

/// `float32[8, 64] became float16[8, 64]`
pub fn change_of_form([(old_dtype, old_shape), (new_dtype, new_shape)]: &[Form; 2]) -> String {
    format!("{old_dtype}{old_shape:?} became {new_dtype}{new_shape:?}")
}

/// The reference's value and the run's.
pub fn setting_values(difference: &SettingDifference) -> [String; 2] {
    [&difference.reference, &difference.run].map(|value| match value {
        Value::Null => "(none)".into(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    })
}

/// `reference → run`
pub fn change(difference: &SettingDifference) -> String {
    let since = difference.from_step.map(|step| format!(" from step {step} on"));
    setting_values(difference).join(" → ") + &since.unwrap_or_default()
}

/// The first few of these names, each once, and how many more there are.
pub fn listing(names: &[impl AsRef<str>]) -> String {
    const MOST_LISTED: usize = 6;
    let mut seen = std::collections::HashSet::new();
    let names: Vec<_> = names.iter().map(AsRef::as_ref).filter(|name| seen.insert(*name)).collect();
    match names.split_at_checked(MOST_LISTED) {
        Some((first, rest @ [_, ..])) => format!("{} and {} more", first.join(", "), rest.len()),
        _ => names.join(", "),
    }
}

/// `1 step`, `2 steps`
pub fn steps(count: u64) -> String {
    counted(count, "step")
}

pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// A whole line of the report.
pub fn warning(Warning { concern: about, step, count }: &Warning) -> String {
    let step = if *step == UNDATED { String::new() } else { format!(" at step {step}") };
    let more = if *count > 1 { format!(" (and {} more times)", count - 1) } else { String::new() };
    format!("Warning{step}: {}{more}", concern(about))
}

pub fn concern(concern: &Concern) -> String {
    let named = |metric: &Option<String>, otherwise: &str| metric.as_deref().unwrap_or(otherwise).to_owned();
    match concern {
        Concern::NonFiniteOnBothSides { metric } => {
            format!(
                "{} is NaN or infinite on both sides: the runs agree, but both are broken",
                named(metric, "the loss")
            )
        }
        Concern::NonFiniteInLogs { metric, logs } => {
            format!("{} is NaN or infinite in {}", named(metric, "the loss"), listing(logs))
        }
        Concern::NonFiniteBeforeRestart { metric, value } => {
            format!("{metric} was {} before a restart", Number(*value))
        }
        Concern::NonFiniteForAWhile { metric, value } => {
            format!("{metric} is {}, and later finite again", Number(*value))
        }
        Concern::LossJump { loss, recent_mean } => {
            format!("the loss is {:.4}, after a mean of {:.4}", Number(*loss), Number(*recent_mean))
        }
        Concern::LossShift(medians) => format!("{}; with --shuffled that is a fault", loss_shift(*medians)),
        Concern::SkippedStep => "the loss scaler skipped the step for an overflow".into(),
        Concern::GradientNorm { metric, norm, limit } => {
            format!("{} is {:.3}, above {limit}", named(metric, "the gradient norm"), Number(*norm))
        }
        Concern::Spike(found) => spike(found),
        Concern::OtherSchedule(counts) => format!("the run has resumed, and {}", cause::schedule(counts)),
    }
}

fn loss_shift([before, after]: [f64; 2]) -> String {
    format!("the median loss rose from {:.4} to {:.4}, and stayed there", Number(before), Number(after))
}

fn spike(Spike { subject, value, times_recent_peak }: &Spike) -> String {
    let subject = match subject {
        SpikeSubject::Activations => "activation".into(),
        SpikeSubject::NormBeforeClipping => "gradient norm before clipping".into(),
        SpikeSubject::Gradients => "gradient".into(),
        SpikeSubject::ReceivedGradients => "gradient that the optimizer received".into(),
        SpikeSubject::Parameters => "parameter".into(),
        SpikeSubject::GradientsOfGroup(group) => format!("gradient in {group}"),
    };
    format!(
        "the largest {subject} is {:.3}, {:.2} times its recent peak",
        Number(*value),
        Number(*times_recent_peak)
    )
}

pub fn percent(share: f64) -> String {
    format!("{}%", Number(format!("{:.1e}", 100.0 * share).parse().unwrap_or(f64::NAN)))
}
