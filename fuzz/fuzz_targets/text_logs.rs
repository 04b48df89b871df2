//! Every importer of text, and gzip and zstd before them.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| samerun_fuzz::foreign_log(bytes));
