//! How a run was widened.

use serde::{Deserialize, Serialize};

/// The dtype in which a widened run holds every float.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Width {
    /// Rounding is then far below any fault
    Float64,
    /// For a model that float64 does not fit; it is judged as any float32 run
    Float32,
}

/// The settings that make a run compute otherwise than its script asks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Widening {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub widen: Option<Width>,
    /// Whether dropout scales by a factor, and draws no mask.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub fixed_dropout: bool,
}

/// Two runs that are widened otherwise differ everywhere, and that says nothing of their scripts.
#[derive(Debug, thiserror::Error)]
#[error(
    "the reference was recorded {reference} and the run {run}, so their numbers cannot be compared; record both in the same way"
)]
pub struct OtherWidening {
    reference: Widening,
    run: Widening,
}

impl Widening {
    pub fn is_float64(self) -> bool {
        self.widen == Some(Width::Float64)
    }

    /// The settings of a run against a reference that has these, where the user has `asked` for those.
    pub fn confirm(self, asked: Self) -> Result<Self, OtherWidening> {
        let run = Self {
            widen: asked.widen.or(self.widen),
            fixed_dropout: asked.fixed_dropout || self.fixed_dropout,
        };
        self.require(run).map(|()| self)
    }

    pub fn require(self, run: Self) -> Result<(), OtherWidening> {
        if run == self { Ok(()) } else { Err(OtherWidening { reference: self, run }) }
    }
}

impl std::fmt::Display for Width {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.serialize(formatter)
    }
}

impl std::fmt::Display for Widening {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        let flag = match self.widen {
            None => "without --widen",
            Some(Width::Float64) => "with --widen",
            Some(Width::Float32) => "with --widen=float32",
        };
        write!(formatter, "{flag}{}", if self.fixed_dropout { " --fixed-dropout" } else { "" })
    }
}
