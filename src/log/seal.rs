//! The SHA-256 chain: each line ends with a hash of itself and of the line before.

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD as BASE64;
use sha2::{Digest, Sha256};

const OPENING: &[u8] = b",\"seal\":\"";
const CLOSING: &[u8] = b"\"}";
const SEAL_LENGTH: usize = OPENING.len() + 43 + CLOSING.len();

#[derive(Default)]
pub struct Chain {
    previous: [u8; 32],
}

impl Chain {
    /// Appends to `out` the JSON `object`, with its seal as a last field, and a line feed.
    pub fn seal(&mut self, object: &[u8], out: &mut Vec<u8>) {
        let body = object.strip_suffix(b"}").unwrap_or(object);
        out.extend(body);
        out.extend(self.advance(body));
        out.push(b'\n');
    }

    /// Whether `line`, without its line end, is the next link of the chain.
    pub fn verify(&mut self, line: &[u8]) -> bool {
        let (body, seal) = line.split_at(line.len().saturating_sub(SEAL_LENGTH));
        self.advance(body) == seal
    }

    fn advance(&mut self, body: &[u8]) -> Vec<u8> {
        self.previous = Sha256::new().chain_update(self.previous).chain_update(body).finalize().into();
        [OPENING, BASE64.encode(self.previous).as_bytes(), CLOSING].concat()
    }
}
