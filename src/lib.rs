//! Finds the step and the tensor at which a training run first differed from a reference.
//!
//! The supported interface is the command line, which [`run_cli`] embeds, and the [`Fingerprint`]
//! of a tensor. The hidden modules serve this project's own tests and Python package, and may
//! change in any release. `ARCHITECTURE.md` says how they fit together.

#[doc(hidden)]
pub mod bisect;
#[doc(hidden)]
pub mod checkpoint;
mod cli;
#[doc(hidden)]
pub mod compare;
#[doc(hidden)]
pub mod failure;
mod fingerprint;
#[doc(hidden)]
pub mod health;
#[doc(hidden)]
pub mod launch;
#[doc(hidden)]
pub mod log;
#[doc(hidden)]
pub mod machine;
#[doc(hidden)]
pub mod pattern;
#[doc(hidden)]
pub mod record;
#[doc(hidden)]
pub mod report;
#[doc(hidden)]
pub mod secret;
#[doc(hidden)]
pub mod session;
mod spelling;
#[doc(hidden)]
pub mod text;
#[doc(hidden)]
pub mod trace;
#[cfg(feature = "train")]
#[doc(hidden)]
pub mod train;
#[doc(hidden)]
pub mod verdict;
#[doc(hidden)]
pub mod verify;
#[doc(hidden)]
pub mod vote;

pub use cli::run_cli;
pub use fingerprint::{Dtype, Fingerprint};
