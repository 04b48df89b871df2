//! Recovers the weight that each microbatch should have had.
//!
//! Sketches are linear, so the reference's gradient can be fitted, by least squares, with the
//! gradients of the run's microbatches. A fit that leaves only rounding shows a weighting bug.

use std::collections::HashMap;

use nalgebra::{DMatrix, DVector};

use crate::fingerprint::{BUCKETS, Fingerprint};
use crate::log::{Role, Step};

pub struct Fit {
    /// What each microbatch's gradient must be multiplied by. None for a gradient of zero.
    pub factors: Vec<Option<f64>>,
    /// The relative distance of the two accumulated gradients, before the fit and after it.
    pub distance: f64,
    pub residual: f64,
}

/// Each parameter's accumulated gradient after this microbatch.
pub fn gradients(step: &Step, microbatch: u32) -> impl Iterator<Item = (usize, &Fingerprint)> {
    let slots = step.layout.slots.iter().zip(step.detail.iter().flatten()).enumerate();
    let wanted = slots
        .filter(move |(_, (slot, _))| slot.role == Role::Gradient && slot.microbatch == Some(microbatch));
    wanted.map(|(index, (_, fingerprint))| (index, fingerprint))
}

pub fn fit(reference: &Step, run: &Step) -> Option<Fit> {
    let target: Vec<_> = gradients(reference, reference.layout.microbatch_count().checked_sub(1)?).collect();
    let rows: HashMap<&str, usize> = target
        .iter()
        .zip(0..)
        .map(|(&(slot, _), row)| (reference.layout.slots[slot].name.as_str(), row))
        .collect();
    let sketches = |step: &Step, microbatch| {
        let mut vector = DVector::zeros(BUCKETS * rows.len());
        for (slot, fingerprint) in gradients(step, microbatch) {
            let (values, Some(row)) = (&fingerprint.values, rows.get(step.layout.slots[slot].name.as_str()))
            else {
                continue;
            };
            for bucket in 0..BUCKETS {
                vector[BUCKETS * row + bucket] = values.ordinary.sketch[bucket] + values.large.sketch[bucket];
            }
        }
        vector
    };
    let target = sketches(reference, reference.layout.microbatch_count() - 1);
    let mut accumulated = DVector::zeros(target.len());
    let own = |microbatch| {
        let before = std::mem::replace(&mut accumulated, sketches(run, microbatch));
        &accumulated - before
    };
    let columns: Vec<DVector<f64>> = (0..run.layout.microbatch_count()).map(own).collect();

    // With too few equations anything fits.
    let equations = target.iter().filter(|&&sum| sum != 0.0).count();
    let scale = target.norm();
    if columns.is_empty() || equations < columns.len() + 3 || !(scale + accumulated.norm()).is_finite() {
        return None;
    }
    let matrix = DMatrix::from_columns(&columns);
    let factors =
        matrix.clone().try_svd(true, true, f64::EPSILON, 1000)?.solve(&target, 1e-9 * scale).ok()?;
    Some(Fit {
        distance: (&accumulated - &target).norm() / scale,
        residual: (matrix * &factors - target).norm() / scale,
        factors: factors
            .iter()
            .zip(&columns)
            .map(|(&factor, column)| (column.norm() > 0.0).then_some(factor))
            .collect(),
    })
}
