//! Seals each line anew, so that the fuzzer gets past the SHA-256 chain.
#![no_main]

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD as BASE64;
use sha2::{Digest, Sha256};

const REFERENCE: &[u8] = include_bytes!("../../tests/data/format-1/log.jsonl");

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let (mut previous, mut sealed) = ([0; 32], Vec::new());
    for line in String::from_utf8_lossy(bytes).lines() {
        let body = line.rsplit_once(",\"seal\"").map_or(line, |(body, _)| body);
        previous = Sha256::new().chain_update(previous).chain_update(body).finalize().into();
        sealed.extend(format!("{body},\"seal\":\"{}\"}}\n", BASE64.encode(previous)).bytes());
    }
    samerun_fuzz::own_log(&sealed, REFERENCE);
});
