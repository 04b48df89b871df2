//! The log: its records, and how they are written and read. `docs/log-format.md` is the specification.

mod any;
mod calibration;
mod compression;
mod context;
mod destination;
mod ends;
mod error;
mod guarded;
mod header;
pub mod import;
mod layout;
mod lines;
mod number;
mod older;
mod packed;
pub mod ranks;
mod read_ahead;
mod reader;
pub mod replace;
mod sameness;
mod sampling;
mod seal;
mod step;
mod step_line;
mod sums;
#[cfg(test)]
mod tests;
pub mod tokens;
mod unseen;
mod widening;
mod wire;
mod writer;

pub use crate::fingerprint::{Part, Placement, Shape, element_count};
pub use any::Log;
pub use calibration::{Calibration, Noise};
pub use context::{Code, Context};
pub use destination::{check_access, check_path};
pub use ends::{Progress, progress};
pub use error::LogError;
pub use guarded::{Guarded, Mismatch, MismatchKind};
pub use header::{Header, ParameterGroup, Settings, host_name, to_settings};
pub use layout::{Layout, Phase, Role, Slot};
pub use number::Number;
pub use older::Lacks;
pub use reader::Reader;
pub use sameness::holds_the_same;
pub use sampling::Sampling;
pub use step::{
    Attempt, Ending, Microbatch, NORM_BEFORE_CLIPPING, Outcome, RoleSummary, Samples, Share, Step,
};
pub use sums::{SumKind, Sums};
pub use unseen::{Unseen, UnseenKind};
pub use widening::{Widening, Width};
pub use writer::Writer;

/// The newest format that this build reads, and the one that it writes.
pub const FORMAT_VERSION: u64 = 2;
