//! How far a step's twins were from it: the workload's own rounding noise.

/// So many codes of a [`Noise`] halve it.
const CODES_PER_OCTAVE: f64 = 6.0;
const LARGEST: f64 = 4.0;

/// A relative size, kept to about a tenth in one byte.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Noise(pub(super) u8);

/// Each figure is the root mean square over the twins.
#[derive(Clone, Debug, PartialEq)]
pub struct Calibration {
    /// One per slot: the logarithm of the ratio of the norms.
    pub norms: Vec<Noise>,
    /// One per role: the relative distance.
    pub roles: Vec<Noise>,
    /// One per slot on check steps, and else none: the relative distance.
    pub distances: Vec<Noise>,
}

impl Noise {
    pub fn new(size: f64) -> Self {
        Self((-CODES_PER_OCTAVE * libm::log2(size / LARGEST)).round() as u8)
    }

    pub fn size(self) -> f64 {
        match self.0 {
            u8::MAX => 0.0,
            code => LARGEST * libm::exp2(-f64::from(code) / CODES_PER_OCTAVE),
        }
    }
}
