//! What the kernel gives back for a piece of a tensor: the `Field`s of `kernel/table.h`.

use crate::fingerprint::change::BINS;
use crate::fingerprint::{BUCKETS, Band, Bits, Change, Fingerprint, Values};

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Record {
    /// The piece's stamp, once for each of its tiles.
    pub stamps: u64,
    digest: u64,
    word_sum: u64,
    weighted: u64,
    word_squares: u64,
    nan: u64,
    infinite: u64,
    sign_flips: u64,
    pub careful_bytes: u64,
    histogram: [u32; BINS],
    negated_min: f64,
    max: f64,
    change_peak: f64,
    sum: f64,
    tiny_squares: f64,
    ordinary_squares: f64,
    large_squares: f64,
    change_squares: f64,
    change_magnitudes: f64,
    dot: f64,
    sketches: [[f64; BUCKETS]; 2],
    unused: [u64; 5],
}

const _: () = assert!(size_of::<Record>() == 64 * 8, "kernel/table.h has as many fields");

impl Record {
    pub fn fingerprint(&self) -> Fingerprint {
        // The kernel scales tiny and large values by powers of two before it squares them.
        let tiny_norm = libm::scalbn(self.tiny_squares.sqrt(), -600);
        let large_norm = libm::scalbn(self.large_squares.sqrt(), 520);
        let [ordinary, large] = self.sketches;
        Fingerprint {
            bits: Bits {
                digest: self.digest,
                sum: self.word_sum,
                weighted: self.weighted,
                squares: self.word_squares,
            },
            values: Values {
                min: -self.negated_min,
                max: self.max,
                sum: self.sum,
                nan: self.nan,
                infinite: self.infinite,
                ordinary: Band {
                    norm: libm::hypot(self.ordinary_squares.sqrt(), tiny_norm),
                    sketch: ordinary,
                },
                large: Band { norm: large_norm, sketch: large },
            },
        }
    }

    pub fn change(&self) -> Change {
        Change {
            squares: self.change_squares,
            magnitudes: self.change_magnitudes,
            max_abs: self.change_peak,
            histogram: self.histogram.map(u64::from),
            dot: self.dot,
            sign_flips: self.sign_flips,
        }
    }
}
