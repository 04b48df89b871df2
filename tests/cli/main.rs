//! Drives the real binary.
#![cfg(feature = "train")]

mod bad_input;
mod harness;
mod parity;
mod training;
