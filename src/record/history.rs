//! Copies of the previous step's tensors, for the metrics that describe a change.

use std::collections::HashMap;

use fearless_simd::{Level, dispatch, f32x16, prelude::*};

use super::TensorView;
use crate::fingerprint::to_f32;

const CHUNK: usize = 1024;
pub const BINS: usize = 16;

/// Sums over a gradient beside the previous one, or over a parameter's update. Non-finite values are left out.
#[derive(Clone, Copy, Default)]
pub struct Sums {
    pub squares: f64,
    pub magnitudes: f64,
    pub max_abs: f64,
    pub histogram: [u64; BINS],
    /// Of a gradient with the previous one.
    pub dot: f64,
    pub sign_flips: u64,
}

impl Sums {
    pub fn add(&mut self, other: &Self) {
        self.squares += other.squares;
        self.magnitudes += other.magnitudes;
        self.max_abs = self.max_abs.max(other.max_abs);
        self.histogram = std::array::from_fn(|bin| self.histogram[bin] + other.histogram[bin]);
        self.dot += other.dot;
        self.sign_flips += other.sign_flips;
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Subject {
    Gradient,
    Update,
}

#[derive(Default)]
pub struct History {
    previous: HashMap<String, Vec<f32>>,
}

impl History {
    /// Remembers the tensor. A first gradient follows zeros, and a first parameter has no update.
    pub fn replace(&mut self, name: &str, tensor: TensorView, subject: Subject) -> Sums {
        let count = tensor.bytes.len() / tensor.dtype.real().size();
        let is_first = self.previous.get(name).is_none_or(|previous| previous.len() != count);
        if is_first {
            self.previous.insert(name.into(), vec![0.0; count]);
        }
        let Some(previous) = self.previous.get_mut(name) else { return Sums::default() };
        let sums = dispatch!(Level::new(), simd => compare_and_copy(simd, tensor, previous, subject));
        if is_first && subject == Subject::Update { Sums::default() } else { sums }
    }
}

#[inline(always)]
fn compare_and_copy<S: Simd>(simd: S, tensor: TensorView, previous: &mut [f32], subject: Subject) -> Sums {
    let mut total = Sums::default();
    let (mut scratch, mut updates) = ([0.0; CHUNK], [0.0; CHUNK]);
    for (bytes, old) in
        tensor.bytes.chunks(CHUNK * tensor.dtype.real().size()).zip(previous.chunks_mut(CHUNK))
    {
        let new = to_f32(tensor.dtype, bytes, &mut scratch);
        let values = match subject {
            Subject::Gradient => {
                let is_flip = |old: f32, new: f32| (old < 0.0) & (new > 0.0) | (old > 0.0) & (new < 0.0);
                let flips = old.iter().zip(new).map(|(&old, &new)| u32::from(is_flip(old, new)));
                total.sign_flips += u64::from(flips.sum::<u32>());
                new
            }
            Subject::Update => {
                updates
                    .iter_mut()
                    .zip(new.iter().zip(&*old))
                    .for_each(|(update, (new, old))| *update = new - old);
                &updates[..new.len()]
            }
        };
        add_sums(simd, &mut total, values, old);
        add_histogram(&mut total.histogram, values);
        old.copy_from_slice(new);
    }
    total
}

#[inline(always)]
fn add_sums<S: Simd>(simd: S, total: &mut Sums, values: &[f32], old: &[f32]) {
    let [mut squares, mut magnitudes, mut peak, mut dot] = [f32x16::splat(simd, 0.0); 4];
    for (values, old) in values.as_chunks::<16>().0.iter().zip(old.as_chunks::<16>().0) {
        let values = f32x16::from_slice(simd, values);
        squares = values.mul_add(values, squares);
        magnitudes += values.abs();
        peak = peak.max(values.abs());
        dot = values.mul_add(f32x16::from_slice(simd, old), dot);
    }
    // What overflowed float32, or met a NaN, is done again with care.
    let (squares, dot, mut done) = (squares.reduce_sum(), dot.reduce_sum(), 0);
    if squares.is_finite() && dot.is_finite() {
        total.squares += f64::from(squares);
        total.dot += f64::from(dot);
        total.magnitudes += f64::from(magnitudes.reduce_sum());
        total.max_abs = total.max_abs.max(peak.reduce_max().into());
        done = values.len() - values.len() % 16;
    }
    for (&value, &old) in values[done..].iter().zip(&old[done..]).filter(|(value, _)| value.is_finite()) {
        let value = f64::from(value);
        total.squares += value * value;
        total.dot += if old.is_finite() { value * f64::from(old) } else { 0.0 };
        total.magnitudes += value.abs();
        total.max_abs = total.max_abs.max(value.abs());
    }
}

/// Bin `k` starts at a magnitude of 2^(3k − 39). The first and the last have no outer end.
#[inline(always)]
fn add_histogram(histogram: &mut [u64; BINS], values: &[f32]) {
    let mut bins = [0u8; CHUNK];
    let bins = &mut bins[..values.len()];
    for (bin, value) in bins.iter_mut().zip(values) {
        let exponent = (value.to_bits() >> 23) as u8;
        // Times 43 over 128 divides by three in this range.
        *bin = if exponent == u8::MAX {
            BINS as u8
        } else {
            ((u16::from(exponent.clamp(88, 135) - 88) * 43) >> 7) as u8
        };
    }
    let (lowest, highest) =
        bins.iter().fold((u8::MAX, 0), |(lowest, highest), &bin| (lowest.min(bin), highest.max(bin)));
    for bin in lowest..=highest.min(BINS as u8 - 1) {
        histogram[usize::from(bin)] += memchr::memchr_iter(bin, bins).count() as u64;
    }
}
