//! Weak evidence, which fails no run.

use super::Spike;

/// What a warning is about.
#[derive(Clone, Debug, PartialEq)]
pub enum Concern {
    /// `metric` is `None` for the loss of our own logs.
    NonFiniteOnBothSides {
        metric: Option<String>,
    },
    /// The same, for these logs of a vote.
    NonFiniteInLogs {
        metric: Option<String>,
        logs: Vec<String>,
    },
    NonFiniteBeforeRestart {
        metric: String,
        value: f64,
    },
    NonFiniteForAWhile {
        metric: String,
        value: f64,
    },
    LossJump {
        loss: f64,
        recent_mean: f64,
    },
    /// These are the medians before and after.
    LossShift([f64; 2]),
    SkippedStep,
    /// `metric` is `None` for the norm that our own logs hold.
    GradientNorm {
        metric: Option<String>,
        norm: f64,
        limit: f64,
    },
    Spike(Spike),
    /// After a resume, these are each side's counts of its schedulers' steps.
    OtherSchedule([Vec<i64>; 2]),
}

impl Concern {
    /// The stable name of this kind of warning.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::NonFiniteOnBothSides { .. }
            | Self::NonFiniteInLogs { .. }
            | Self::NonFiniteBeforeRestart { .. }
            | Self::NonFiniteForAWhile { .. } => "non-finite",
            Self::LossJump { .. } => "loss-jump",
            Self::LossShift(_) => "loss-shift",
            Self::SkippedStep => "skipped-step",
            Self::GradientNorm { .. } => "gradient-norm",
            Self::Spike(_) => "spike",
            Self::OtherSchedule(_) => "schedule",
        }
    }
}

/// The earliest of `count` warnings of one kind.
#[derive(Clone, Debug, PartialEq)]
pub struct Warning {
    pub concern: Concern,
    pub step: u64,
    pub count: u64,
}

/// One warning of each kind.
#[derive(Clone, Debug, Default)]
pub struct Warnings(pub Vec<Warning>);

impl Warnings {
    pub fn add(&mut self, step: u64, concern: Concern) {
        match self.0.iter_mut().find(|known| known.concern.kind() == concern.kind()) {
            Some(known) if step < known.step => *known = Warning { concern, step, count: known.count + 1 },
            Some(known) => known.count += 1,
            None => self.0.push(Warning { concern, step, count: 1 }),
        }
    }

    /// Takes over the kinds of warning that only `other` has.
    pub fn merge(&mut self, other: Self) {
        for warning in other.0 {
            if self.0.iter().all(|known| known.concern.kind() != warning.concern.kind()) {
                self.0.push(warning);
            }
        }
    }
}
