//! Copies of the previous step's tensors, for the metrics that describe a change.

use std::collections::HashMap;

use fearless_simd::{Level, dispatch, f32x16, prelude::*};

use super::TensorView;
use crate::fingerprint::to_f32;

const CHUNK: usize = 1024;

/// How a tensor differs from the last one of its name.
#[derive(Clone, Copy, Default)]
pub struct Change {
    /// Σ (new − old)², over the finite differences.
    pub squared_distance: f64,
    /// How many values have the opposite sign.
    pub sign_flips: u64,
}

#[derive(Default)]
pub struct History {
    previous: HashMap<String, Vec<f32>>,
}

impl History {
    /// Remembers the tensor, and compares it with its predecessor if it had one of its size.
    pub fn replace(&mut self, name: &str, tensor: TensorView) -> Option<Change> {
        let count = tensor.bytes.len() / tensor.dtype.real().size();
        let has_predecessor = self.previous.get(name).is_some_and(|previous| previous.len() == count);
        if !has_predecessor {
            self.previous.insert(name.into(), vec![0.0; count]);
        }
        let previous = self.previous.get_mut(name)?;
        let change = dispatch!(Level::new(), simd => compare_and_copy(simd, tensor, previous));
        has_predecessor.then_some(change)
    }
}

#[inline(always)]
fn compare_and_copy<S: Simd>(simd: S, tensor: TensorView, previous: &mut [f32]) -> Change {
    let mut change = Change::default();
    let mut scratch = [0.0; CHUNK];
    for (bytes, old) in
        tensor.bytes.chunks(CHUNK * tensor.dtype.real().size()).zip(previous.chunks_mut(CHUNK))
    {
        let new = to_f32(tensor.dtype, bytes, &mut scratch);
        let is_flip = |(old, new): (&f32, &f32)| (*old < 0.0) & (*new > 0.0) | (*old > 0.0) & (*new < 0.0);
        change.sign_flips += u64::from(old.iter().zip(new).map(|pair| u32::from(is_flip(pair))).sum::<u32>());

        let mut squares = f32x16::splat(simd, 0.0);
        for (old, new) in old.as_chunks::<16>().0.iter().zip(new.as_chunks::<16>().0) {
            let difference = f32x16::from_slice(simd, new) - f32x16::from_slice(simd, old);
            squares = difference.mul_add(difference, squares);
        }
        // What overflowed float32, or met a NaN, is done again with care.
        let sum = squares.reduce_sum();
        let (sum, done) =
            if sum.is_finite() { (f64::from(sum), new.len() - new.len() % 16) } else { (0.0, 0) };
        let rest = old[done..]
            .iter()
            .zip(&new[done..])
            .map(|(&old, &new)| (f64::from(new) - f64::from(old)).powi(2));
        change.squared_distance += sum + rest.filter(|square| square.is_finite()).sum::<f64>();
        old.copy_from_slice(new);
    }
    change
}
