//! Why one of our own logs cannot be read to its end.

use super::FORMAT_VERSION;

/// Each message names the cause, and then the remedy.
#[derive(Debug, thiserror::Error)]
pub enum LogError {
    #[error("{name} is empty; make a log with --generate-log")]
    Empty { name: String },
    #[error(
        "{name} is not a samerun log: it does not start with a samerun header; make one with --generate-log"
    )]
    NotALog { name: String },
    #[error(
        "{name} has log format version {version}, newer than the version {FORMAT_VERSION} that this samerun reads; \
         upgrade samerun"
    )]
    TooNew { name: String, version: u64 },
    #[error("{name} is cut off inside its header; generate it again")]
    CutOffInHeader { name: String },
    #[error(
        "{name} is cut off {}: its run was killed or is still going, or the file was truncated; generate it again",
        position(*.last_step)
    )]
    CutOff { name: String, last_step: Option<u64> },
    #[error(
        "the run in {name} did not finish: it ended {} ({}); generate it again",
        position(*.last_step),
        .reason.as_deref().unwrap_or("no reason was given")
    )]
    Unfinished { name: String, last_step: Option<u64>, reason: Option<String> },
    #[error(
        "{name} was edited or damaged: line {line} does not match its seal; restore it or generate it again"
    )]
    BrokenSeal { name: String, line: u64 },
    #[error(
        "{name} goes on after its end record on line {line}: it was edited, or two logs were joined; \
         restore it or generate it again"
    )]
    GoesOnAfterEnd { name: String, line: u64 },
    /// Each pair is a rank and the number of ranks.
    #[error(
        "{name} is rank {} of {} processes, so it cannot stand for rank {} of {}; \
         use the same number of processes on both sides",
        .found[0], .found[1], .wanted[0], .wanted[1]
    )]
    OtherRank { name: String, found: [u32; 2], wanted: [u32; 2] },
    #[error(
        "{name} is of another run than {first}; put the files of one run together, or generate them again"
    )]
    OtherRun { name: String, first: String },
}

impl LogError {
    /// The step up to which the log is good, if it only ends too soon.
    pub fn last_good_step(&self) -> Option<u64> {
        match self {
            Self::CutOff { last_step, .. } | Self::Unfinished { last_step, .. } => *last_step,
            _ => None,
        }
    }
}

fn position(last_step: Option<u64>) -> String {
    last_step.map_or("before its first step".into(), |last| format!("after step {last}"))
}
