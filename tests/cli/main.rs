//! Drives the real binary.
#![cfg(feature = "train")]

mod bad_input;
mod bisecting;
mod checking;
mod ddp;
mod evidence;
mod families;
mod format_1;
mod format_2;
mod fuzzing;
mod harness;
mod limits;
mod other_logs;
mod parity;
mod replacing;
mod reports;
mod resuming;
mod superbench_flags;
mod training;
mod voting;
