//! Two runs in, one [`Comparison`] out. It holds one step of each of our own logs at a time.

mod across;
mod align;
mod cause;
mod checkpoints;
mod differences;
mod element;
mod error;
mod explain;
mod files;
mod judge;
mod limits;
mod live;
mod locate;
mod logs;
mod lone;
mod noise;
mod onset;
mod options;
mod ranks;
mod result;
mod scalars;
mod setup;
#[cfg(test)]
pub(crate) mod tests;
mod tracer;
mod twins;
mod widened;

pub(crate) use across::of_replicas;
pub use checkpoints::{CheckpointComparison, compare_checkpoints};
pub use error::CompareError;
pub use files::compare_files;
pub use limits::rounding_limit;
pub use live::{LiveComparison, Progress, compare_all, compare_logs};
pub use logs::Logs;
pub use options::{MetricPair, Options, Tolerance};
pub use ranks::compare_sets;
pub use result::{Agreement, Comparison, Drift, Sensitivity};
pub use scalars::compare_scalars;
pub use setup::{declared_epsilon, is_inert, is_inert_config, list_differences};
pub use twins::{Calibrator, TwinError, Twins};
