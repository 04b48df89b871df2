//! What the HTML page draws, in memory that does not grow with the run.

use crate::log::Phase;

/// About one for every two pixels.
const MOST_BINS: usize = 400;
const MOST_CURVES: usize = 32;

/// The course of a run or a comparison.
#[derive(Clone, Debug, Default)]
pub struct Trace {
    pub charts: Vec<Chart>,
    /// One row per group or metric, of relative differences.
    pub heat: Chart,
    /// The step at which it went wrong.
    pub layers: Layers,
}

#[derive(Clone, Debug, Default)]
pub struct Chart {
    pub title: String,
    pub curves: Vec<(String, Curve)>,
    pub is_logarithmic: bool,
    pub raised_the_alarm: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Layers {
    /// The titles of each row's `cells`.
    pub columns: Vec<&'static str>,
    pub rows: Vec<Layer>,
}

#[derive(Clone, Debug)]
pub struct Layer {
    pub phase: Option<Phase>,
    pub microbatch: Option<u32>,
    pub name: String,
    pub cells: Vec<String>,
    pub stands_out: bool,
}

impl Chart {
    pub fn new(title: impl Into<String>, is_logarithmic: bool) -> Self {
        Self { title: title.into(), is_logarithmic, ..Self::default() }
    }

    pub fn push(&mut self, curve: &str, step: u64, value: f64) {
        let index = self.curves.iter().position(|(name, _)| name == curve).unwrap_or(self.curves.len());
        if index == self.curves.len() && index < MOST_CURVES {
            self.curves.push((curve.into(), Curve::default()));
        }
        self.curves.get_mut(index).into_iter().for_each(|(_, curve)| curve.push(step, value));
    }
}

/// The least and the largest value of each run of steps, so that a spike of one step never vanishes.
#[derive(Clone, Debug, Default)]
pub struct Curve {
    pub bins: Vec<Bin>,
    /// Steps share a bin if they differ only in this many low bits.
    shift: u32,
}

#[derive(Clone, Copy, Debug)]
pub struct Bin {
    pub steps: [u64; 2],
    /// Of the finite values, and NaN if there are none.
    pub values: [f64; 2],
    pub has_non_finite: bool,
}

impl Curve {
    fn push(&mut self, step: u64, value: f64) {
        let finite = if value.is_finite() { value } else { f64::NAN };
        self.add(Bin { steps: [step; 2], values: [finite; 2], has_non_finite: !value.is_finite() });
        while self.bins.len() > MOST_BINS && self.shift < u64::BITS - 1 {
            self.shift += 1;
            std::mem::take(&mut self.bins).into_iter().for_each(|bin| self.add(bin));
        }
    }

    fn add(&mut self, bin: Bin) {
        match self.bins.last_mut().filter(|last| last.steps[0] >> self.shift == bin.steps[0] >> self.shift) {
            Some(last) => {
                last.steps[1] = bin.steps[1];
                last.values = [last.values[0].min(bin.values[0]), last.values[1].max(bin.values[1])];
                last.has_non_finite |= bin.has_non_finite;
            }
            None => self.bins.push(bin),
        }
    }
}

/// |run − reference| / |reference|, and infinite where only one of them is finite.
pub fn relative_difference(reference: f64, run: f64) -> f64 {
    match ((run - reference) / reference).abs() {
        _ if reference == run || (reference.is_nan() && run.is_nan()) => 0.0,
        _ if reference == 0.0 && run.is_finite() => 1.0,
        ratio if ratio.is_nan() => f64::INFINITY,
        ratio => ratio,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_curve_stays_small_and_keeps_its_one_spike() {
        let mut curve = Curve::default();
        for step in 0..100_000 {
            curve
                .push(step, [1.0, 9.0, f64::NAN][usize::from(step == 777) + 2 * usize::from(step == 60_000)]);
        }
        let holds = |bin: &Bin, step| (bin.steps[0]..=bin.steps[1]).contains(&step);
        assert!((MOST_BINS / 2..=MOST_BINS).contains(&curve.bins.len()));
        for bin in &curve.bins {
            assert_eq!(bin.values, [1.0, if holds(bin, 777) { 9.0 } else { 1.0 }]);
            assert_eq!(bin.has_non_finite, holds(bin, 60_000));
        }
    }
}
