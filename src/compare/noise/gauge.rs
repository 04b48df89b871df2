//! The memory of one quantity's noise.

/// The weight of the latest step in a [`Level`].
const LATEST: f64 = 0.15;
/// A streak that has proved nothing after so many steps is dropped, since noise too keeps its sign for a while.
const LONGEST_STREAK: u32 = 6;

/// The root mean square of recent sizes.
#[derive(Clone, Copy, Default)]
pub struct Level(Option<f64>);

impl Level {
    pub fn get(self) -> Option<f64> {
        self.0.map(f64::sqrt)
    }

    /// The first size stands alone.
    pub fn add(&mut self, size: f64) {
        self.0 = Some(self.0.map_or(size * size, |old| old + LATEST * (size * size - old)));
    }
}

/// In multiples of the noise: how much of each step's deviation is free, and how much may add up beyond that.
#[derive(Clone, Copy)]
pub struct Patience {
    pub free: f64,
    pub total: f64,
}

impl Patience {
    /// What a single step may deviate by.
    pub fn at_once(self) -> f64 {
        self.free + self.total
    }
}

/// Adds up deviations of one sign. A bias adds up, and noise does not.
#[derive(Clone, Copy, Default)]
pub struct Streak {
    /// Signed, and zero while there is no streak.
    sum: f64,
    length: u32,
    first_step: u64,
    first: f64,
}

impl Streak {
    pub fn is_running(&self) -> bool {
        self.sum != 0.0
    }

    /// `deviation` is in multiples of the noise. Returns the share of the limit, and the step at which it began.
    pub fn add(&mut self, step: u64, deviation: f64, patience: Patience) -> (f64, Option<u64>) {
        let excess = (deviation.abs() - patience.free) * deviation.signum();
        // What is far larger than the streak's beginning is a new fault, and must not be dated back.
        let goes_on =
            self.sum * deviation > 0.0 && self.length < LONGEST_STREAK && deviation.abs() < 3.0 * self.first;
        if goes_on && (self.sum + excess) * deviation > 0.0 {
            (self.sum, self.length) = (self.sum + excess, self.length + 1);
        } else if deviation.abs() > patience.free {
            *self = Self { sum: excess, length: 1, first_step: step, first: deviation.abs() };
        } else {
            *self = Self::default();
        }
        let share = self.sum.abs() / patience.total;
        (share, (share > 1.0 && self.first_step < step).then_some(self.first_step))
    }
}

/// A deviation that grows slowly is learned as noise. But noise moves a norm by less than its distance, and not for
/// long in one direction.
#[derive(Default)]
pub struct Lean {
    is_upward: bool,
    length: u32,
    first_step: u64,
    /// How many times the distance of its source the tensor had turned by, at the latest check step.
    amplification: Option<f64>,
}

impl Lean {
    const STEPS: u32 = 12;
    const TIMES_THE_DISTANCE: f64 = 4.0;

    /// `source` is the distance of what the tensor is computed from. Returns the share of the limit, and the first step.
    pub fn add(&mut self, step: u64, deviation: f64, turn: Option<f64>, source: f64) -> (f64, u64) {
        if self.length == 0 || self.is_upward != (deviation > 0.0) {
            (self.is_upward, self.length, self.first_step) = (deviation > 0.0, 0, step);
        }
        self.length = self.length.saturating_add(1);
        self.amplification = turn.map(|turn| turn / source).or(self.amplification);
        let distance = source * self.amplification.unwrap_or(4.0).max(1.0);
        let limit = (Self::TIMES_THE_DISTANCE * distance).max(1e-4);
        (if self.length >= Self::STEPS { deviation.abs() / limit } else { 0.0 }, self.first_step)
    }
}
