//! Safetensors, and the zip archive of `torch.save`.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| samerun_fuzz::checkpoint(bytes));
