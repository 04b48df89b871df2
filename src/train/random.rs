//! Random numbers that depend on nothing but their key, and are the same on every device.
//!
//! Logs are replayed with them, so they must never change.

use crate::fingerprint::keys::{hash_name, mix};

/// A position in a tree of independent random streams.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Stream(pub u64);

impl Stream {
    pub fn new(seed: u64, purpose: &str) -> Self {
        Self(mix(seed)).named(purpose)
    }

    pub fn at(self, index: u64) -> Self {
        Self(mix(self.0.wrapping_add(index.wrapping_mul(0x9e37_79b9_7f4a_7c15))))
    }

    pub fn named(self, name: &str) -> Self {
        self.at(hash_name(name))
    }

    pub fn below(self, bound: u64) -> u64 {
        ((u128::from(self.0) * u128::from(bound)) >> 64) as u64
    }

    /// In [0, 1).
    pub fn uniform(self) -> f64 {
        (self.0 >> 11) as f64 / (1u64 << 53) as f64
    }

    /// Close to a standard normal: a sum of four uniform draws, which needs no inexact function.
    pub fn normal(self) -> f32 {
        let sum: u64 = [0, 16, 32, 48].iter().map(|shift| self.0 >> shift & 0xffff).sum();
        (sum as i32 - 131_070) as f32 / 37_837.227
    }

    pub fn permutation(self, length: usize) -> Vec<usize> {
        let mut order: Vec<usize> = (0..length).collect();
        for last in (1..length).rev() {
            order.swap(last, self.at(last as u64).below(last as u64 + 1) as usize);
        }
        order
    }

    /// Fills `mask` with 0 at rate `rate`, and else with 1 / (1 − `rate`).
    #[inline(always)]
    pub fn fill_dropout_mask(self, rate: f64, mask: &mut [f32]) {
        let (threshold, scale) = ((rate * 4_294_967_296.0) as u32, (1.0 / (1.0 - rate)) as f32);
        let (offset, key) = (self.0 as u32, (self.0 >> 32) as u32);
        for (index, factor) in mask.iter_mut().enumerate() {
            // A 32-bit hash, which vector units compute far faster than a 64-bit one.
            let mut hash = (index as u32).wrapping_add(offset);
            hash = (hash ^ hash >> 16).wrapping_mul(0x21f0_aaad) ^ key;
            hash = (hash ^ hash >> 15).wrapping_mul(0x735a_2d97);
            *factor = if hash ^ hash >> 15 < threshold { 0.0 } else { scale };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn draws_have_the_right_distribution() {
        let stream = Stream::new(0, "test");
        let draws: Vec<f64> = (0..100_000).map(|index| stream.at(index).normal().into()).collect();
        let moment = |power| draws.iter().map(|draw| draw.powi(power)).sum::<f64>() / 1e5;
        assert!(moment(1).abs() < 0.01 && (moment(2) - 1.0).abs() < 0.02);

        let mut mask = vec![0.0; 100_000];
        stream.fill_dropout_mask(0.25, &mut mask);
        let dropped = mask.iter().filter(|&&factor| factor == 0.0).count();
        assert!((24_500..25_500).contains(&dropped));
        assert!(mask.iter().all(|&factor| factor == 0.0 || factor == 4.0 / 3.0));
    }
}
