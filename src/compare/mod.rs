//! Two runs in, one [`Comparison`] out. It holds one step of each of our own logs at a time.

mod checkpoints;
mod driver;
mod error;
mod errors;
mod evidence;
mod explain;
mod files;
mod judge;
mod logs;
mod options;
mod pair;
mod ranks;
mod result;
mod scalars;
mod setup;
#[cfg(test)]
pub(crate) mod tests;
mod tokens;
mod tracer;
mod twins;

pub use checkpoints::{CheckpointComparison, compare_checkpoints};
pub use driver::{LiveComparison, Progress, compare_all, compare_logs};
pub use error::CompareError;
pub use errors::{Errors, TensorError};
pub use files::compare_files;
pub use judge::{first_limit, rounding_limit};
pub use logs::Logs;
pub use options::{MetricPair, Options, Tolerance};
pub(crate) use pair::replicas;
pub use ranks::compare_sets;
pub use result::{Agreement, Comparison, Drift, Sensitivity};
pub use scalars::compare_scalars;
pub use setup::{declared_epsilon, is_inert, is_inert_config, list_differences};
pub use tokens::{hold_sampler, share_sampled};
pub use twins::{Calibrator, TwinError, Twins};
