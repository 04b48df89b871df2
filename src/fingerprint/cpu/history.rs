//! Copies of the previous step's tensors, for the metrics that describe a change.

use std::collections::HashMap;

use fearless_simd::{Level, dispatch, f32x16, prelude::*, u8x64, u32x16};

use super::decode::to_f32;
use super::lookahead::Lookahead;
use crate::fingerprint::change::BINS;
use crate::fingerprint::{Change, Followed, Subject, TensorView};

const CHUNK: usize = 1024;

#[derive(Default)]
pub struct History {
    previous: HashMap<String, Vec<f32>>,
}

impl History {
    /// Remembers the tensor. A first gradient follows zeros, and a first parameter has no update.
    pub fn replace(&mut self, Followed { name, subject }: Followed, tensor: TensorView) -> Change {
        let count = tensor.bytes.len() / tensor.dtype.real().size();
        let is_first = self.previous.get(name).is_none_or(|previous| previous.len() != count);
        if is_first {
            self.previous.insert(name.into(), vec![0.0; count]);
        }
        let Some(previous) = self.previous.get_mut(name) else { return Change::default() };
        let sums = dispatch!(Level::new(), simd => compare_and_copy(simd, tensor, previous, subject));
        if is_first && subject == Subject::Update { Change::default() } else { sums }
    }
}

#[inline(always)]
fn compare_and_copy<S: Simd>(simd: S, tensor: TensorView, previous: &mut [f32], subject: Subject) -> Change {
    let mut total = Change::default();
    let (mut scratch, mut values) = ([0.0; CHUNK], [0.0; CHUNK]);
    for (bytes, old) in
        tensor.bytes.chunks(CHUNK * tensor.dtype.real().size()).zip(previous.chunks_mut(CHUNK))
    {
        let new = to_f32(tensor.dtype, bytes, &mut scratch);
        let ahead = [Lookahead::after(simd, bytes), Lookahead::after(simd, bytemuck::cast_slice(old))];
        let done = match subject {
            Subject::Gradient => add_vectors::<_, true>(simd, &mut total, [new, old], &mut values, ahead),
            Subject::Update => add_vectors::<_, false>(simd, &mut total, [new, old], &mut values, ahead),
        };
        for index in done..new.len() {
            values[index] = add_carefully(&mut total, new[index], old[index], subject);
        }
        add_histogram(simd, &mut total.histogram, &values[..new.len()]);
        old.copy_from_slice(new);
    }
    total
}

/// Returns how many it has summed, and put into `values`: none if float32 overflowed, or met a NaN.
#[inline(always)]
fn add_vectors<S: Simd, const IS_GRADIENT: bool>(
    simd: S,
    total: &mut Change,
    [new, old]: [&[f32]; 2],
    values: &mut [f32; CHUNK],
    ahead: [Lookahead; 2],
) -> usize {
    let zero = f32x16::splat(simd, 0.0);
    let [mut squares, mut magnitudes, mut peak, mut dot] = [zero; 4];
    let mut flips = u32x16::splat(simd, 0);
    let pairs = new.as_chunks::<16>().0.iter().zip(old.as_chunks::<16>().0);
    for (index, ((new, old), out)) in pairs.zip(values.as_chunks_mut::<16>().0).enumerate() {
        ahead[0].fetch(simd, index);
        ahead[1].fetch(simd, index);
        let (new, old) = (f32x16::from_slice(simd, new), f32x16::from_slice(simd, old));
        let values = if IS_GRADIENT { new } else { new - old };
        squares = values.mul_add(values, squares);
        magnitudes += values.abs();
        peak = peak.max(values.abs());
        if IS_GRADIENT {
            dot = new.mul_add(old, dot);
            flips = (new.min(old).simd_lt(zero) & new.max(old).simd_gt(zero)).select(flips + 1, flips);
        }
        values.store_slice(out);
    }
    let (squares, dot) = (squares.reduce_sum(), dot.reduce_sum());
    if !squares.is_finite() || !dot.is_finite() {
        return 0;
    }
    total.squares += f64::from(squares);
    total.dot += f64::from(dot);
    total.magnitudes += f64::from(magnitudes.reduce_sum());
    total.max_abs = total.max_abs.max(peak.reduce_max().into());
    total.sign_flips += u64::from(flips.reduce_sum());
    new.len() - new.len() % 16
}

/// Returns the gradient, or the update.
fn add_carefully(total: &mut Change, new: f32, old: f32, subject: Subject) -> f32 {
    let value = if subject == Subject::Gradient { new } else { new - old };
    if subject == Subject::Gradient {
        let product = f64::from(new) * f64::from(old);
        total.sign_flips += u64::from(product < 0.0);
        total.dot += if product.is_finite() { product } else { 0.0 };
    }
    if value.is_finite() {
        let magnitude = f64::from(value.abs());
        total.squares += magnitude * magnitude;
        total.magnitudes += magnitude;
        total.max_abs = total.max_abs.max(magnitude);
    }
    value
}

#[inline(always)]
fn add_histogram<S: Simd>(simd: S, histogram: &mut [u64; BINS], values: &[f32]) {
    // That of NaN and infinity, which are in no bin.
    let mut exponents = [u8::MAX; CHUNK];
    for (exponent, value) in exponents.iter_mut().zip(values) {
        *exponent = (value.to_bits() >> 23) as u8;
    }
    let mut counted = 0;
    for (bin, count) in (0..).zip(histogram) {
        let end = u8x64::splat(simd, if usize::from(bin) + 1 == BINS { u8::MAX } else { 91 + 3 * bin });
        let mut below = 0;
        for exponents in &exponents.as_chunks::<64>().0[..values.len().div_ceil(64)] {
            below += u8x64::from_slice(simd, exponents).simd_lt(end).to_bitmask().count_ones() as usize;
        }
        *count += (below - counted) as u64;
        counted = below;
        if counted == values.len() {
            break;
        }
    }
}
