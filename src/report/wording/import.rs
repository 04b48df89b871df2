//! What a reader of another tool's log has understood, and what it has left out.

use super::listing;
use crate::log::import::{Numbering, StepSource, Unread};

pub fn unread(unread: &Unread) -> String {
    match unread {
        Unread::Text(columns) => format!("text: {}", listing(columns)),
        Unread::ValuesWithoutStep(columns) => format!("values without a step: {}", listing(columns)),
        Unread::NullLosses => "losses written as null or NA, which may stand for NaN".into(),
        Unread::OtherEvents => "histograms, images, text and whatever has a negative step".into(),
        Unread::StepsNotRun { before } => {
            format!("\"nan\" before step {before}, which Megatron-LM writes for steps that a leg did not run")
        }
        Unread::PaddedSteps { first } => {
            format!(
                "steps such as {first}, where every metric is \"nan\", which Megatron-LM writes for steps that it did not log"
            )
        }
        Unread::NumbersWithoutName { line } => format!("numbers without a name, as on line {line}"),
        Unread::StrayNumbers(names) => format!("numbers that seem to be no metrics: {}", listing(names)),
        Unread::Crash { line } => {
            format!("the crash on line {line}, after which the training goes on")
        }
        Unread::LaterCosts => "the later values of timings, rates and resources".into(),
        Unread::OtherRanks { log, rank } => format!("all ranks of {log} but {rank}"),
    }
}

/// Ends the sentence "The steps are".
pub fn numbering(Numbering { source, through_epochs }: &Numbering) -> String {
    let source = match source {
        StepSource::Field(name) => format!("taken from {name}"),
        StepSource::Fraction => "taken from the count that is written as 12/100".into(),
        StepSource::Counter(Some(name)) => format!("taken from {name}, which counts up"),
        StepSource::Counter(None) => "taken from the number that counts up".into(),
        StepSource::Order => "the order of the lines, from 1".into(),
    };
    source + if *through_epochs { ", and counted on through the epochs" } else { "" }
}
