//! What is measured of a tensor against its state in the step before.

pub const BINS: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Subject {
    /// The gradient itself is measured, beside the previous one. The first follows zeros.
    Gradient,
    /// What has been added to a parameter is measured. The first step has no update.
    Update,
}

/// Asks a reader to hold a tensor against the last one of this name, and to keep it for the next.
#[derive(Clone, Copy)]
pub struct Followed<'a> {
    pub name: &'a str,
    pub subject: Subject,
}

/// Sums over a gradient or an update, whose values are taken as float32. Non-finite ones are left out.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Change {
    pub squares: f64,
    pub magnitudes: f64,
    pub max_abs: f64,
    /// Bin `k` starts at a magnitude of 2^(3k − 39). The first and the last have no outer end.
    pub histogram: [u64; BINS],
    /// The dot product of a gradient with the previous one.
    pub dot: f64,
    pub sign_flips: u64,
}

impl Change {
    pub fn add(&mut self, other: &Self) {
        self.squares += other.squares;
        self.magnitudes += other.magnitudes;
        self.max_abs = self.max_abs.max(other.max_abs);
        self.histogram = std::array::from_fn(|bin| self.histogram[bin] + other.histogram[bin]);
        self.dot += other.dot;
        self.sign_flips += other.sign_flips;
    }

    /// Whether this equals the CPU's sums: within float32's rounding in the floats, and exactly in the rest.
    ///
    /// `previous_norm` is that of the finite values of the step before.
    pub(super) fn agrees_with(&self, right: &Self, previous_norm: f64) -> bool {
        let exact = |change: &Self| (change.histogram, change.max_abs, change.sign_flips);
        // Tiny squares vanish in float32.
        let is_close = |found: f64, right: f64, scale: f64| (found - right).abs() <= 1e-4 * scale + 1e-30;
        exact(self) == exact(right)
            && is_close(self.squares, right.squares, right.squares)
            && is_close(self.dot, right.dot, right.squares.sqrt() * previous_norm.min(f64::MAX.sqrt()))
            && is_close(self.magnitudes, right.magnitudes, right.magnitudes)
    }
}
