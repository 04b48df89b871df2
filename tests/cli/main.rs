//! Drives the real binary.
#![cfg(feature = "train")]

mod bad_input;
mod bisecting;
mod checking;
mod families;
mod harness;
mod parity;
mod resuming;
mod training;
