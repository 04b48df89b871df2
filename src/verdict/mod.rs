//! What a command found, as data. Only `report` puts it into words.
//!
//! A command gathers [`Evidence`], and [`Outcome::of`] is the one way to turn that into a pass.

mod cause;
mod coverage;
mod gap;
mod location;
mod outcome;
mod paired;
mod steps;
#[cfg(test)]
mod tests;
mod warning;

pub use cause::{Cause, CauseKind, Lost, Parting, ReplicaDrift, SettingDifference};
pub use coverage::Coverage;
pub use gap::{Gap, Item, Side};
pub use location::{Detail, Form, Location, Scope, Size, Spike, SpikeSubject, ValueChange};
pub use outcome::{Evidence, Finding, Observed, Outcome, Question, Verdict};
pub use paired::Paired;
pub use steps::{Names, Spans, StepRange};
pub use warning::{Concern, Warning, Warnings};
