//! Estimates how far apart two tensors are from their sketches.

use super::Values;

/// An estimate of ‖run − reference‖, with the norm to measure it against.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Distance {
    pub absolute: f64,
    pub reference_norm: f64,
}

impl Distance {
    pub fn between(reference: &Values, run: &Values) -> Self {
        let change = |bucket: usize| {
            (run.ordinary.sketch[bucket] - reference.ordinary.sketch[bucket])
                + (run.large.sketch[bucket] - reference.large.sketch[bucket])
        };
        let sketched = (0..super::BUCKETS).map(change).fold(0.0, libm::hypot);
        // Large values that agree, such as an attention mask, are no part of the scale.
        let (reference_norm, run_norm) = if reference.large == run.large {
            (reference.ordinary.norm, run.ordinary.norm)
        } else {
            (reference.norm(), run.norm())
        };
        // Sums of float64 values can overflow; that must never read as "close".
        let absolute = if sketched.is_nan() { f64::INFINITY } else { sketched };
        Self { absolute: absolute.max((run_norm - reference_norm).abs()), reference_norm }
    }

    /// The relative L2 distance: infinite for any change to a reference of zeros.
    pub fn relative(&self) -> f64 {
        self.relative_to_at_least(0.0)
    }

    pub fn relative_to_at_least(&self, floor: f64) -> f64 {
        match self.absolute / self.reference_norm.max(floor) {
            _ if self.absolute == 0.0 => 0.0,
            ratio if ratio.is_nan() => f64::INFINITY,
            ratio => ratio,
        }
    }
}
