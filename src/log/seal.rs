//! The SHA-256 chain: each line ends with a hash of itself and of the line before.

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD as BASE64;
use sha2::{Digest, Sha256};

const OPENING: &[u8] = b",\"seal\":\"";
const CLOSING: &[u8] = b"\"}";
/// In base64.
const HASH_LENGTH: usize = 43;
const SEAL_LENGTH: usize = OPENING.len() + HASH_LENGTH + CLOSING.len();

#[derive(Default)]
pub struct Chain {
    previous: [u8; 32],
}

impl Chain {
    /// The chain that goes on from this `line`, which is taken on trust.
    pub fn after(line: &[u8]) -> Option<Self> {
        let hash = line.strip_suffix(CLOSING)?.last_chunk::<HASH_LENGTH>()?;
        Some(Self { previous: BASE64.decode(hash).ok()?.try_into().ok()? })
    }

    /// Appends to `out` the JSON `object`, with its seal as a last field, and a line feed.
    pub fn seal(&mut self, object: &[u8], out: &mut Vec<u8>) {
        let body = object.strip_suffix(b"}").unwrap_or(object);
        out.extend(body);
        out.extend([OPENING, &self.advance(body), CLOSING].into_iter().flatten());
        out.push(b'\n');
    }

    /// Whether `line`, without its line end, is the next link of the chain.
    pub fn verify(&mut self, line: &[u8]) -> bool {
        let (body, seal) = line.split_at(line.len().saturating_sub(SEAL_LENGTH));
        seal.strip_prefix(OPENING).and_then(|seal| seal.strip_suffix(CLOSING)) == Some(&self.advance(body))
    }

    fn advance(&mut self, body: &[u8]) -> [u8; HASH_LENGTH] {
        self.previous = Sha256::new().chain_update(self.previous).chain_update(body).finalize().into();
        let mut hash = [0; HASH_LENGTH];
        _ = BASE64.encode_slice(self.previous, &mut hash);
        hash
    }
}
