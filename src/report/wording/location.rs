//! Where a difference is, and what was seen there.

use crate::log::import::UNDATED;
use crate::log::{Mismatch, MismatchKind, Number, Phase, SumKind};
use crate::verdict::{Detail, Location, Scope, Size, ValueChange};

/// `step 3, rank 1, backward, group head`. The rank is named only in a run that has several.
pub fn place(location: &Location, ranks: Option<u32>) -> String {
    let mut parts = vec![match location.step {
        UNDATED => "the mean over the run".into(),
        step if location.phase == Some(Phase::Final) => {
            format!("the end, after step {}", step.saturating_sub(1))
        }
        step @ 1.. if location.phase == Some(Phase::Init) => format!("the resume before step {step}"),
        step => format!("step {step}"),
    }];
    parts.extend((ranks > Some(1) && location.is_rank_known).then(|| format!("rank {}", location.rank)));
    parts.extend(location.microbatch.filter(|&index| index > 0).map(|index| format!("microbatch {index}")));
    let is_said = |phase| phase == Phase::Final || (phase == Phase::Init && location.step > 0);
    // What a script adds after its passes is kept with the optimizer's phase, though the script may have no optimizer.
    let is_added =
        matches!(&location.detail, Detail::Values(change) if change.role == crate::log::Role::Custom);
    parts.extend(
        location
            .phase
            .filter(|&phase| !(is_said(phase) || (is_added && phase == Phase::Optimizer)))
            .map(|phase| phase.to_string()),
    );
    parts.extend(
        location.group.iter().filter(|group| *group != "other").map(|group| format!("group {group}")),
    );
    parts.join(", ")
}

/// What was seen, starting with the tensor's name.
pub fn location(location: &Location) -> String {
    let name = named(location).unwrap_or_default();
    let text = match &location.detail {
        Detail::OnlyIn(side) => format!("{name}: only the {} has it", super::side(*side)),
        Detail::Form(forms) => format!("{name}: {}", super::change_of_form(forms)),
        Detail::Setting(values) => {
            let [old, new] = values.each_ref().map(|value| value.as_deref().unwrap_or("(not set)"));
            format!("{name}: {old} became {new}")
        }
        Detail::Secret => format!("{name} differs, and is not shown since it may be a secret"),
        Detail::Values(change) => values(location, change),
        Detail::SplitOnly => "the batch is split differently, though the accumulated gradients agree".into(),
        Detail::Elsewhere(text) => text.clone(),
        Detail::Rearranged => "the same tokens are arranged otherwise".into(),
        Detail::OtherTokens { counts, token } => super::tokens::other_tokens(*counts, *token),
        Detail::Rows(difference) => super::tokens::difference(&name, difference),
        Detail::StaleWeight(stale) => super::tokens::stale(stale, location.step),
        Detail::Lag(lag) => format!("the samples come from the weights of {} earlier", super::steps(*lag)),
        Detail::StayedNarrow(narrow) => super::unseen(narrow),
        Detail::TotalNorm => {
            let size = Number(location.relative_l2.unwrap_or(f64::INFINITY));
            format!("{name} differs; over all ranks and microbatches, its norm by a relative {size:.2}")
        }
        Detail::OtherSamples(None) => {
            format!("{name}: over all ranks and microbatches, the samples are other ones")
        }
        Detail::OtherSamples(Some([old, new])) => {
            format!(
                "{name}: over all ranks and microbatches, the reference has {old} samples and the run {new}"
            )
        }
        Detail::Error { old, new } => {
            let of = if location.phase == Some(Phase::Optimizer) && !name.ends_with(".grad") {
                "after the update, "
            } else {
                ""
            };
            format!(
                "{name}: {of}the error against float64 is {:.2}, where the old command has {:.2}",
                Number(*new),
                Number(*old)
            )
        }
        Detail::Jump { before, after } => {
            format!(
                "{name}: the error against float64 jumps from {:.2} to {:.2}",
                Number(*before),
                Number(*after)
            )
        }
        Detail::LostUpdate(share) => {
            format!("{name}: {} of its update is lost", super::percent(share.min(1.0)))
        }
        Detail::Metric([old, new]) => {
            let size =
                location.relative_l2.map(|relative| format!("; relative difference {:.2}", Number(relative)));
            format!("{name}: {old} became {new}{}", size.unwrap_or_default())
        }
        Detail::Hash([old, new]) => format!("{name}: {old} became {new}"),
        Detail::NonFiniteValues { nan, infinite, is_first_in_step } => {
            let first = if *is_first_in_step { ", the first in this step" } else { "" };
            format!("{name}: {nan} NaN and {infinite} infinite values{first}")
        }
        Detail::NonFiniteMetric => format!("{name} is {}", location.new.unwrap_or(Number(f64::NAN))),
        Detail::Overflow { magnitude, format, largest } => {
            format!("{name} reaches {:.4}, and {format} ends at {:.4}", Number(*magnitude), Number(*largest))
        }
        Detail::LossShift(medians) => super::loss_shift(*medians),
        Detail::Spike(spike) if name.is_empty() => super::spike(spike),
        Detail::Spike(spike) => format!("{name}: {}", super::spike(spike)),
        Detail::Sum(kind, norms) => sum(*kind, *norms),
        Detail::Mismatch(found) => mismatch(found),
        Detail::UpdateJump(factor) => {
            format!("every group's update is at least {:.2} times that of the step before", Number(*factor))
        }
    };
    let text = match &location.in_run {
        Some(own) => format!("{text} (the run calls it {own})"),
        None => text,
    };
    match &location.node {
        Some(node) => format!("on {node}, {text}"),
        None => text,
    }
}

/// A module of an `nn.Sequential` has a number for a name, which would read as a count.
fn named(Location { tensor, class, phase, .. }: &Location) -> Option<String> {
    let name = tensor.as_deref()?;
    let class = class.as_ref().map(|class| format!(" ({class})")).unwrap_or_default();
    let is_output = !class.is_empty() || (*phase == Some(Phase::Forward) && name.parse::<u64>().is_ok());
    Some(match name.strip_suffix(".grad") {
        _ if !is_output => name.into(),
        Some(module) => format!("the gradient of the output of module {module}{class}"),
        None => format!("the output of module {name}{class}"),
    })
}

fn sum(kind: SumKind, [old, new]: [f64; 2]) -> String {
    let name = match kind {
        SumKind::Inputs => "inputs",
        SumKind::Added => "added values",
        SumKind::Losses => "losses",
        SumKind::Settings => "hyperparameters",
        SumKind::Gradients => "received gradients",
        SumKind::Parameters => "parameters",
        SumKind::Buffers => "buffers",
    };
    let norms = (old != new).then(|| format!("; their norm {:.8} became {:.8}", Number(old), Number(new)));
    format!("the {name} differ{}", norms.unwrap_or_default())
}

fn mismatch(Mismatch { kind, module, operator, backward_of, source, .. }: &Mismatch) -> String {
    let part = |before: &str, own: &Option<String>| {
        own.as_ref().map(|own| format!("{before}{own}")).unwrap_or_default()
    };
    let source = part(", at ", source);
    match kind {
        MismatchKind::Audited => {
            let place = part("", operator) + &part(" of ", backward_of) + &part(" in the module ", module);
            format!("{place}{source}: one run gave other bits than all further runs on the same inputs")
        }
        _ => {
            let what =
                module.as_ref().map_or("a checkpointed function".into(), |own| format!("the module {own}"));
            format!("{what}{source}: checkpointing has recomputed other bits than the forward pass had")
        }
    }
}

fn values(location: &Location, ValueChange { role, is_float, size }: &ValueChange) -> String {
    let role = super::role(role);
    let name = named(location).unwrap_or_else(|| format!("one of the {role}"));
    let what =
        location.element.as_ref().map_or(" differs".into(), |index| element(location, index, *is_float));
    let over =
        if location.measured_over == Some(Scope::Role) { format!(" over all {role}") } else { String::new() };
    let size = match *size {
        Size::Zeroed => "; the run has only zeros".into(),
        _ if !is_float => String::new(),
        Size::Unknown => String::new(),
        Size::Relative(relative) => format!("; relative L2{over} {:.2}", Number(relative)),
        Size::OfNorm(relative) => format!("; its norm by a relative {:.2}", Number(relative)),
        Size::BelowResolution(resolution) => {
            format!("; relative L2{over} below the resolution of {:.1}", Number(resolution))
        }
        Size::FromZeros(distance) => {
            format!("; L2 distance{over} {:.2}, from a reference of zeros", Number(distance))
        }
        Size::NonFinite([old, new]) => {
            format!(
                "; non-finite values{over}: {} in the reference, {} in the run",
                non_finite(old),
                non_finite(new)
            )
        }
    };
    format!("{name}{what}{size}")
}

fn element(location: &Location, index: &[u64], is_float: bool) -> String {
    let index = if index.is_empty() { String::new() } else { format!("{index:?}") };
    let change = location.old.zip(location.new).map_or("only this element changed".into(), |(old, new)| {
        let differ_at = |digits: &usize| format!("{old:.digits$}") != format!("{new:.digits$}");
        let digits = if is_float { (4..10).find(differ_at).unwrap_or(4) } else { 10 };
        format!("{old:.digits$} became {new:.digits$}")
    });
    let bit = location.bit.map(|bit| format!(" (bit {bit} flipped)")).unwrap_or_default();
    format!("{index}: {change}{bit}")
}

fn non_finite(counts: [u64; 2]) -> String {
    match counts {
        [0, 0] => "none".into(),
        [nan, 0] => format!("{nan} NaN"),
        [0, infinite] => format!("{infinite} infinite"),
        [nan, infinite] => format!("{nan} NaN and {infinite} infinite"),
    }
}
