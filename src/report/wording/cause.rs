//! What each cause means, and what to do about it.

use super::{change, counted, listing, location, percent, side};
use crate::log::{Number, Phase};
use crate::verdict::{Cause, Lost, Parting, ReplicaDrift, SettingDifference};

const CORRUPTION: &str = "Looks like silent data corruption. Run again: a transient fault will not repeat.";

pub fn cause(found: &Cause) -> String {
    match found {
        Cause::OtherStart => {
            "The runs start from different states. Check the seed, the checkpoint, and that every parameter is initialised."
        }
        Cause::OtherStructure => "The models differ in structure, or this tensor is tied to another in only one of them.",
        Cause::OtherData => {
            "The model was given other data. Check the data set, its order, and every generator that shuffling and \
             augmentation use."
        }
        Cause::OtherRows(only) => return super::tokens::cause(only),
        Cause::NotSynchronised => "This weight was not synchronised with the others. Check the code that hands the weights to the sampler.",
        Cause::Lag(lag) => {
            return format!("The samples come from an older policy. If that is the design, pass --max-lag {lag}; else synchronise before sampling.");
        }
        Cause::OtherGeneratorState => {
            "A random generator is in another state: it was seeded differently, drawn from more or less often, or not restored."
        }
        Cause::StrayDraw(parting) => {
            return format!("{} Look for an evaluation, a DataLoader or logging that only one side has.", drew(parting));
        }
        Cause::DataAfterDraw(parting) => {
            return format!(
                "The model was given other data. {} If shuffling or augmentation uses that generator, this is why.",
                drew(parting)
            );
        }
        Cause::Restore { from, lost } => return format!("The run has resumed from step {from}, {}", restore(lost)),
        Cause::UnnumberedResume(step) => {
            return format!(
                "The run starts with the weights that the reference has after step {step}. If it is a resume, record it with \
                 --first-step {}.",
                step.saturating_add(1)
            );
        }
        Cause::NearLaterStep { step, distance } => {
            return format!(
                "The run starts near the weights that the reference has after about step {step}, at an estimated relative L2 of \
                 {:.2}: it seems to be a resume that has not restored them exactly. Check the dtype that they are saved in.",
                Number(*distance)
            );
        }
        Cause::GradientScale { factor, is_after_backward: true } => {
            return format!(
                "Backward agrees, and every gradient was multiplied by {:.4} before the optimizer. Check clipping, unscaling, \
                 and any division by the number of microbatches or ranks.",
                Number(*factor)
            );
        }
        Cause::GradientScale { factor, is_after_backward: false } => {
            return format!(
                "Every gradient is {:.4} times the reference's. Check how the loss is reduced, and divided over microbatches \
                 and ranks.",
                Number(*factor)
            );
        }
        Cause::OtherLossScale([old, new]) => {
            return format!(
                "A loss scaler multiplies the gradients by {new}, and the reference's by {old}. To compare what follows from \
                 them, pass --ignore '*.grad' --ignore 'loss*'."
            );
        }
        Cause::OtherHyperparameter => {
            "The optimizer was given another hyperparameter. Check its settings, the schedule, and what a resume restores."
        }
        Cause::OtherForm => "The dtype or shape changed. Check the model's code and its precision settings.",
        Cause::OtherState => "The two sides keep different state. Check the optimizer and its options.",
        Cause::NoGradient => "On one side this parameter has no gradient: it is frozen, detached or unused there.",
        Cause::OtherFrozenWeight => {
            "No optimizer updates this parameter, so the script has changed it since the step before. Look for what \
             writes to it in place, or through .data."
        }
        Cause::OtherCompanion => {
            "No gradient reaches this model, so the script has changed it otherwise since the step before. Look at \
             how it is updated, copied or called."
        }
        Cause::AfterLastStep => "Look at what the script does to its models after its last step.",
        Cause::FactorOfRanks { factor, is_world_size, .. } => {
            let ranks = if *is_world_size { "the world size" } else { "the size of a group of ranks" };
            return match factor {
                1.0.. => format!("It is {factor:.2} times the reference, which is {ranks}: it is summed where it should be averaged."),
                _ => format!("It is {factor:.2} times the reference, which is one over {ranks}: it is divided once too often."),
            };
        }
        Cause::OneElement => CORRUPTION,
        Cause::OneSmallElement => {
            "One element changed a little. Rounding can do that, and so can corruption: run again to see whether it repeats."
        }
        Cause::OneSpike => return format!("One value dwarfs all others. {CORRUPTION}"),
        Cause::NonFiniteOnOneSide => {
            "NaN or infinity appears here on one side only: an overflow, or an operator outside its domain."
        }
        Cause::RunningStatistics => {
            "Running statistics moved differently: the layer saw other batches, or ran more often, as under recomputation."
        }
        Cause::BeyondTolerance => "This is beyond --rtol and --atol. Without them, samerun says whether it is rounding.",
        Cause::BeyondRounding => "Rounding cannot explain this, and the logs do not tell why. Look at the code that computes this tensor.",
        Cause::OtherMathematics => {
            "The difference remains in float64, so the runs compute something else. All before this tensor agrees, so \
             look at the code that computes it."
        }
        Cause::WithoutEffect => {
            "The gradients and weights of this step agree, so it may differ only in padded rows, or in their order. If \
             that is meant, leave it out with --ignore."
        }
        Cause::OtherMasks => {
            "The forward pass draws random numbers, and the two runs draw them otherwise. Dropout then has other masks, which \
             need not harm training but hides any other difference."
        }
        Cause::StayedNarrow => "What it feeds has the rounding of that dtype, so the runs cannot be shown to be equivalent.",
        Cause::BeyondDrift => "This jump is far above the drift that rounding had caused.",
        Cause::RoundingWithoutReason => {
            "The size is that of rounding, but the same program ran in the same environment, so no arithmetic was \
             reordered. Run again: a transient fault will not repeat."
        }
        Cause::LateOnset { identical_steps } => {
            return format!(
                "The size is that of rounding, but reordered arithmetic would have shown in the {identical_steps} \
                 bit-identical steps before. Look at what begins in this step."
            );
        }
        Cause::OtherNorm { factor, .. } if !factor.is_finite() => "The reference's is all zeros, which rounding cannot explain.",
        Cause::OtherNorm { factor, limit } => {
            return format!(
                "The norm is {} the reference's, where rounding may move it by {}. Look at the code that computes it.",
                against(*factor),
                percent(*limit)
            );
        }
        Cause::ScaledAfterBackward(factor) => {
            return format!(
                "Between backward and the optimizer, this gradient's norm became {} what it should be by the other \
                 gradients. Look at the code that runs there.",
                against(*factor)
            );
        }
        Cause::Standstill(still) => {
            return format!("This weight stands still in the {}, and moves in the {}.", side(*still), side(still.other()));
        }
        Cause::OtherUpdate => {
            "This weight has moved otherwise than the reference's. Look at its update and its weight decay, and at any code \
             that has changed it since the step before."
        }
        Cause::OtherSetting { module, difference } => {
            let module = if module.is_empty() { "The model" } else { module };
            return format!("{module}: {} {}", difference.name, super::change(difference));
        }
        Cause::LostPrecision => {
            "Precision is lost here. Look for a sum, a buffer or an update that is kept in a narrow dtype, or for a kernel \
             that rounds."
        }
        Cause::Compiler => {
            "Only the new command is compiled, so look at what torch.compile has made of this: try backend=\"aot_eager\"."
        }
        Cause::LowerDtype => "The new command computes in a lower dtype. If that is meant, pass --allow rounding.",
        Cause::LowerPrecision => {
            "The run computes in a coarser dtype than the reference. If that is meant, check the rest with samerun verify, \
             and then make a new reference."
        }
        Cause::Undecided => {
            "This is beyond the limit of rounding, but not clearly a fault. To decide, use samerun verify, or record both runs with --widen."
        }
        Cause::Rounding { splits, changes } => return rounding(*splits, changes),
        Cause::SmallBeginning(later) => {
            return format!(
                "It began as small as rounding, but the environments match and the steps before were identical. \
                 It outgrew rounding at step {} ({}). Run again: a transient fault will not repeat.",
                later.step,
                location(later)
            );
        }
        Cause::NonFiniteMetricOnOneSide => "NaN or infinity appears on one side only.",
        Cause::OtherLearningRate => "The learning rates differ.",
        Cause::OtherLoss => "Scalars cannot tell rounding from a bug, nor name a tensor.",
        Cause::OtherMetric => "Scalars cannot tell rounding from a bug. If this one is a timing, leave it out with --ignore.",
        Cause::OnNodes { cause: first, differing, count } => {
            return format!("{} Nodes that differ, of {count}: {}.", cause(first), listing(differing));
        }
        Cause::OneBitOfCheckpoint => "A single bit differs in all the file, which looks like corruption.",
        Cause::OtherCheckpoint => "Two checkpoints cannot say when or why: record the runs to find that.",
        Cause::NonFiniteCheckpoint => "Roll back to an earlier checkpoint.",
        Cause::NonFiniteFrom { phase, was_received } => non_finite_from(*phase, *was_received),
        Cause::NonFiniteInLog => {
            "This is the first value in the log that is not finite. It may have begun earlier, in a tensor that is not logged."
        }
        Cause::Overflow { fixed: None, .. } => "It would become infinite or saturate: scale it down, or keep it in a wider format.",
        Cause::Overflow { fixed: Some(bits), integer_bits_needed } => return fixed_point(*bits, *integer_bits_needed),
        Cause::LossShift => "Nothing else in the log leaps, and the data is shuffled, so the data itself may have changed.",
        Cause::LoneSpike => "One value dwarfs all others, which looks like silent data corruption.",
        Cause::BroadSpike => "Many values leap at once: a bad batch, an instability, or corruption further up.",
        Cause::SpikeBeforeClipping => {
            "Clipping has hidden in which gradient. Run again with --check-health to have it named."
        }
        Cause::LearningRateJump(rates) => {
            let [before, after] = rates.map(Number);
            return format!("The learning rate went from {before:.4} to {after:.4}, which no schedule accounts for.");
        }
        Cause::UpdateJump => "The logged learning rate does not explain it. Was the optimizer's state reset?",
        Cause::Replicas { rank, base, drift } => return replicas(*rank, *base, *drift),
        Cause::OneOff => "Looks like silent data corruption. Resume from a healthy step on another machine, and screen this one.",
        Cause::OtherRecomputation => {
            "It has never yet agreed, so the gradients are not those of the forward pass. Look for preserve_rng_state=False, a \
             generator of your own, or state that the first pass changes. If there is none, suspect the machine."
        }
        Cause::NotRecorded { first_left_out: None } => "A light log cannot tell which tensor, by how much, or why.",
        Cause::NotRecorded { first_left_out: Some(first) } => {
            return format!("It began here or in the steps left out from step {first} on, so the logs cannot tell where or why.");
        }
        Cause::Elsewhere(_, text) => text,
        Cause::Transient(_) => "It happened in one run of three: suspect the machine, or a rare race.",
        Cause::LossWeighting { distance, residual, needs_token_shares, base_is_split } => {
            let remedy = match (needs_token_shares, base_is_split) {
                (true, _) => " Weight each by its share of the loss-generating tokens.",
                (_, true) => " The first size splits the batch too, so it may share the bug: start from the whole batch.",
                _ => "",
            };
            return format!(
                "The microbatches are weighted wrongly: other weights bring the gradient's distance from {:.2} down to {:.2}.{remedy}",
                Number(*distance),
                Number(*residual)
            );
        }
        Cause::SplitChangesData { input } => return format!("The split changes the data itself: {input} differs."),
        Cause::SplitChangesRandomDraws { layer } => {
            return format!(
                "The module {layer} draws random numbers, so dropout has other masks under another split. That need not \
                 harm training, but it hides other causes: turn dropout off and bisect again."
            );
        }
        Cause::LayerMixesSamples { layer } => {
            return format!(
                "In the module {layer}, or in the code just before it, one sample's result comes to depend on the others in its \
                 microbatch, as under BatchNorm. Keep the microbatch size fixed, or compute it sample by sample."
            );
        }
        Cause::RouterLoss { layer } => {
            return format!(
                "The auxiliary loss of the router {layer} balances the experts over each microbatch, not over the whole batch."
            );
        }
        Cause::LayerSeesPaddingOrSamples { layer } => {
            return format!(
                "In the module {layer}, or in the code just before it, one sample's result comes to depend on how far its row is \
                 padded, or on the other samples. Check that padding is masked. To tell which, pad all rows to one length and \
                 bisect again."
            );
        }
        Cause::UnexplainedSplit { agreeing, not_compared } => {
            let next = match not_compared.is_empty() {
                true => "Look for a loss that couples samples, or for work on the gradients between or after microbatches.".into(),
                false => format!("These could not be compared, since their shapes depend on the split: {}.", listing(not_compared)),
            };
            return format!(
                "The cause is unknown: {} agree under both splits, and no weighting of the microbatches gives the reference's \
                 gradient. {next} If two runs at one size differ too, bisect without --microbatch-sizes.",
                counted(*agreeing as u64, "output")
            );
        }
    }
    .into()
}

fn drew(Parting { generator, step }: &Parting) -> String {
    format!(
        "Something drew from the generator {generator}, or seeded it, on one side only: it agreed at the end of step {}, and \
         no longer in step {step}.",
        step - 1
    )
}

fn restore(lost: &Lost) -> String {
    match lost {
        Lost::Weights => {
            "and this tensor is not what the reference had there. Check that the checkpoint holds it, in its own dtype, and \
             that nothing changes it after loading."
        }
        Lost::OptimizerState => {
            "and this state of the optimizer is not what the reference had there. Check how it is saved and loaded."
        }
        Lost::Optimizer => "without this state of the optimizer. Save optimizer.state_dict(), and load it.",
        Lost::Hyperparameter => {
            "with another hyperparameter. If a scheduler sets it, save that after its step, and build it before you load it and \
             the optimizer."
        }
        Lost::Schedule(counts) => return format!("and {}. Save scheduler.state_dict() after its step, and load it.", schedule(counts)),
        Lost::LossScale([old, new]) => {
            return format!("with a loss scale of {new}, where the reference had {old}. Save scaler.state_dict(), and load it.");
        }
        Lost::Generator => {
            "with this generator in another state. Save its state, and restore it last: building a model or iterating a \
             DataLoader draws from it."
        }
        Lost::DataPosition => "with other data. Restore the position in the data set, and the generators that shuffle and augment it.",
    }
    .into()
}

pub(super) fn schedule(counts: &[Vec<i64>; 2]) -> String {
    let [old, new] =
        counts.each_ref().map(|side| side.iter().map(i64::to_string).collect::<Vec<_>>().join(", "));
    format!("its scheduler then stood at step {new}, where the reference's stood at {old}")
}

fn against(factor: f64) -> String {
    match factor {
        0.5..1.0 => format!("{} below", percent(1.0 - factor)),
        1.0..1.5 => format!("{} above", percent(factor - 1.0)),
        _ => format!("{:.3} times", Number(factor)),
    }
}

fn rounding(splits: Option<[u32; 2]>, settings: &[SettingDifference]) -> String {
    let split =
        splits.map(|[reference, run]| format!("the split into microbatches ({reference} → {run} per step)"));
    let settings = settings.iter().map(|setting| match setting.name.as_str() {
        "command" => "the command".into(),
        "script_sha256" => "the script".into(),
        name => format!("{name} ({})", change(setting)),
    });
    let changes: Vec<_> = split.into_iter().chain(settings).collect();
    let origin = match changes.len() {
        0 => "No version, file or flag that the logs know has changed. Look for other changes to the code, or an operator that is not deterministic.".into(),
        1..=3 => format!("What changed: {}.", changes.join(", ")),
        count => format!("What changed: {}, and {} more.", changes[..3].join(", "), count - 3),
    };
    format!("The size is that of reordered floating-point arithmetic. {origin}")
}

fn non_finite_from(phase: Phase, was_received: bool) -> &'static str {
    match phase {
        Phase::Init => "The model starts with them: check its initialisation or its checkpoint.",
        Phase::Data | Phase::Rng => "They come with the input: check the data and its preprocessing.",
        Phase::Forward => {
            "They begin in this layer's output: an overflow, or an operator outside its domain."
        }
        Phase::Loss => {
            "They begin in the loss, from finite outputs: a logarithm of zero, or a mean over nothing."
        }
        Phase::Backward => {
            "They begin in this gradient, after a finite forward pass: an overflow, or an infinite slope."
        }
        _ if was_received => {
            "They begin between backward and the optimizer: in clipping, unscaling or a reduction."
        }
        Phase::Optimizer => {
            "They begin in the optimizer, from finite gradients: check its epsilon and its precision."
        }
        Phase::Buffers => "They begin in a buffer.",
        Phase::State | Phase::Final => {
            "They begin in a tensor that no optimizer updates: look for what writes to it."
        }
    }
}

fn fixed_point([total, fraction]: [u8; 2], needed: u32) -> String {
    let remedy = match u32::from(total).checked_sub(needed) {
        Some(most) => format!(
            "The run needs {needed} integer bits with the sign, so use at most {most} bits of fraction."
        ),
        None => format!(
            "The run needs {needed} integer bits with the sign, which is more than the whole format has."
        ),
    };
    if u16::from(fraction) + 1 < u16::from(total) {
        return remedy;
    }
    format!(
        "With {fraction} of its {total} bits given to the fraction, this format has no room for a whole number: it cannot \
         hold even 1, so the whole run overflows into garbage or NaN. {remedy}"
    )
}

fn replicas(rank: u32, base: u32, drift: ReplicaDrift) -> String {
    let advice = match drift {
        ReplicaDrift::NeverAlike => {
            "They were never alike: broadcast the parameters, or seed every rank alike."
        }
        ReplicaDrift::Corruption => "Looks like silent data corruption on one of them.",
        ReplicaDrift::NotReduced => {
            return format!(
                "Ranks {base} and {rank} hold the same parameter, and give it other gradients: it is not reduced over them. \
                 If that is meant, as in local SGD, pass --local-updates."
            );
        }
        ReplicaDrift::Unknown => {
            "Check that gradients are reduced, and clipped and applied alike on every rank."
        }
    };
    format!("The parameters of rank {rank} have drifted from those of rank {base}. {advice}")
}
