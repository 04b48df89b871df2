//! The host's half of a fingerprint that ATen operators compute on a device.
//!
//! `train/device.rs` and `_device.py` are the other half. For each chunk of a tensor they give these int64,
//! with the bits of a float64 for each float:
//!
//! - digest, sum, weighted, squares, NaN count, infinity count; min, max, sum, both norms, both sketches;
//! - where a change is followed: sign flips, the count below each bin's end; squares, magnitudes, peak, dot.

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

use super::history::{BINS, History, Subject, Sums};
use super::{Observation, TensorView};
use crate::fingerprint::keys::{self, Key, ROW};
use crate::fingerprint::{BUCKETS, Band, Bits, Dtype, Fingerprint, Values};

/// Bounds the scratch memory, at about 128 MiB. A multiple of 4,096, so that chunks start on a row of words.
pub const CHUNK_VALUES: usize = 1 << 21;
/// Makes a test tensor several chunks long.
pub const TEST_CHUNK_VALUES: usize = 4096;

const FINGERPRINT_SUMS: usize = 11 + 2 * BUCKETS;
const CHANGE_SUMS: usize = 5 + BINS;
const VECTORS: &str = include_str!("../../tests/data/fingerprint-vectors.jsonl");
const VARIABLE: &str = "SAMERUN_FINGERPRINT";

/// Whether tensors on a GPU, and whether those on the CPU, are to be read by ATen operators.
pub fn uses_operators() -> Result<[bool; 2]> {
    match std::env::var(VARIABLE).unwrap_or_default().as_str() {
        "" => Ok([true, false]),
        "host" => Ok([false, false]),
        "device" => Ok([true, true]),
        other => bail!("{VARIABLE} is {other}; set it to host or device, or unset it"),
    }
}

/// What to tell the user when a device fails its test.
pub fn fallback_warning(device: &str, dtype: Dtype, reason: &str) -> String {
    let reason = reason.lines().next().unwrap_or_default();
    format!(
        "{device} failed the fingerprint's test for {dtype} ({reason}), so such tensors are copied to the host, which is slower"
    )
}

/// Three lists, one after the other: digest keys, weights and turns.
pub fn row_keys(rows: usize) -> Vec<i64> {
    table((0..rows as u64).map(keys::for_row).collect())
}

/// The same for the columns of a row.
pub fn column_keys() -> Vec<i64> {
    table((0..ROW).map(keys::for_column).collect())
}

fn table(keys: Vec<Key>) -> Vec<i64> {
    let parts: [fn(&Key) -> u64; 3] =
        [|key| key.digest, |key| f64::from(key.weight).to_bits(), |key| key.turn as u64];
    parts.iter().flat_map(|part| keys.iter().map(move |key| part(key) as i64)).collect()
}

/// Where each bin of a histogram ends.
pub fn bin_ends() -> Vec<f64> {
    (1..BINS as i32).map(|bin| 2f64.powi(3 * bin - 39)).chain([f64::INFINITY]).collect()
}

impl Observation {
    /// Takes what the device has computed.
    pub fn arrive(&self, sums: &[i64], has_change: bool) -> Result<()> {
        decode(sums, has_change).map(|(fingerprint, change)| self.settle(fingerprint, change))
    }
}

fn decode(sums: &[i64], has_change: bool) -> Result<(Fingerprint, Sums)> {
    let size = FINGERPRINT_SUMS + if has_change { CHANGE_SUMS } else { 0 };
    ensure!(
        sums.len().is_multiple_of(size),
        "the device gave {} sums, which is no multiple of {size}",
        sums.len()
    );
    let (mut fingerprint, mut change) = (Fingerprint::default(), Sums::default());
    for chunk in sums.chunks(size) {
        let integer = |index: usize| chunk[index] as u64;
        let float = |index: usize| f64::from_bits(integer(index));
        let band = |band| Band {
            norm: float(9 + band),
            sketch: std::array::from_fn(|bucket| float(11 + BUCKETS * band + bucket)),
        };
        fingerprint.add(&Fingerprint {
            bits: Bits { digest: integer(0), sum: integer(1), weighted: integer(2), squares: integer(3) },
            values: Values {
                nan: integer(4),
                infinite: integer(5),
                min: float(6),
                max: float(7),
                sum: float(8),
                ordinary: band(0),
                large: band(1),
            },
        });
        if has_change {
            let below = |bin: usize| if bin == 0 { 0 } else { integer(FINGERPRINT_SUMS + bin) };
            let [squares, magnitudes, max_abs, dot] = std::array::from_fn(|index| float(size - 4 + index));
            let histogram = std::array::from_fn(|bin| below(bin + 1).saturating_sub(below(bin)));
            change.add(&Sums {
                sign_flips: integer(FINGERPRINT_SUMS),
                histogram,
                squares,
                magnitudes,
                max_abs,
                dot,
            });
        }
    }
    Ok((fingerprint, change))
}

/// One of the committed test vectors.
#[derive(Deserialize)]
pub struct TestVector {
    dtype: Dtype,
    bytes: u64,
    mask: u8,
    digest_sum_weighted_squares_set: Vec<String>,
}

impl TestVector {
    pub fn all_of(dtype: Dtype) -> Result<Vec<Self>> {
        let mut vectors: Vec<Self> = VECTORS.lines().map(serde_json::from_str).collect::<Result<_, _>>()?;
        vectors.retain(|vector| vector.dtype == dtype);
        ensure!(!vectors.is_empty(), "there is no test vector");
        Ok(vectors)
    }

    pub fn content(&self) -> Vec<u8> {
        (0..self.bytes).map(|index| keys::mix(index) as u8 & self.mask).collect()
    }

    /// `sums` are the device's for the content, as a gradient that follows its own values in reverse.
    pub fn check(&self, sums: &[i64]) -> Result<()> {
        let (found, change) = decode(sums, true)?;
        let digest = self.digest_sum_weighted_squares_set.first().context("the vector has no digest")?;
        ensure!(format!("{:016x}", found.digest()) == *digest, "the digest is wrong");
        let bytes = self.content();
        let count = bytes.len() / self.dtype.real().size();
        ensure!(
            found.agrees_with(&Fingerprint::reference(self.dtype, &bytes), count),
            "the locator or a statistic is wrong"
        );
        let reversed: Vec<u8> = bytes.rchunks(self.dtype.real().size()).flatten().copied().collect();
        let mut history = History::default();
        let [_, expected] = [&reversed, &bytes].map(|bytes| {
            history.replace("", TensorView { dtype: self.dtype, shape: &[], bytes }, Subject::Gradient)
        });
        let exact = |sums: &Sums| (sums.histogram, sums.max_abs, sums.sign_flips);
        // The host sums in float32, where tiny squares vanish.
        let is_close = |found: f64, right: f64, scale: f64| (found - right).abs() <= 1e-4 * scale + 1e-30;
        ensure!(
            exact(&change) == exact(&expected)
                && is_close(change.squares, expected.squares, expected.squares)
                && is_close(change.dot, expected.dot, expected.squares)
                && is_close(change.magnitudes, expected.magnitudes, expected.magnitudes),
            "a sum over the change since the step before is wrong"
        );
        Ok(())
    }
}
