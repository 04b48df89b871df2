//! The built-in data: an endless Markov chain, which a model can learn down to a loss of 1.2.

use super::Sample;
use crate::train::random::Stream;

/// Few enough states for a small model to learn, whatever its vocabulary.
const MOST_STATES: i64 = 256;
/// A token's four successors follow it with these chances in eight.
const SUCCESSOR_BY_DRAW: [u64; 8] = [0, 0, 0, 0, 1, 1, 2, 3];

pub struct Chain {
    stream: Stream,
    states: u64,
}

impl Chain {
    pub fn new(stream: Stream, vocab_size: i64) -> Self {
        Self { stream, states: vocab_size.min(MOST_STATES) as u64 }
    }

    pub fn sample(&self, index: u64, length: usize) -> Sample {
        let (draws, successors) = (self.stream.named("samples").at(index), self.stream.named("successors"));
        let mut token = draws.below(self.states);
        let next = |position| {
            let choice = SUCCESSOR_BY_DRAW[draws.at(position).below(8) as usize];
            token = successors.at(4 * token + choice).below(self.states);
            token as i64
        };
        Sample { tokens: (0..length as u64).map(next).collect(), prompt: 0 }
    }
}
