//! What the HTML page draws, in memory that does not grow with the run.

use crate::log::{Phase, Role};
use crate::verdict::{Form, Side};

/// The page has about two pixels for each bin.
const MOST_BINS: usize = 400;
const MOST_CURVES: usize = 32;

/// The course of a run or a comparison.
#[derive(Clone, Debug)]
pub struct Trace {
    pub charts: Vec<Chart>,
    /// A map with one row for each group or metric.
    pub heat: Option<Chart>,
    /// The step at which the run went wrong, in the order of execution.
    pub layers: Vec<Layer>,
}

#[derive(Clone, Debug)]
pub struct Chart {
    pub subject: Subject,
    pub curves: Vec<(Label, Curve)>,
    /// Up to here, the first curve is within the noise.
    pub noise: Curve,
    pub raised_the_alarm: bool,
}

/// What a chart shows.
#[derive(Clone, Debug, PartialEq)]
pub enum Subject {
    Loss,
    Distance,
    ChangeOfGradientNorms,
    Metric(String),
    DifferenceOfMetric(String),
    DifferenceOfMetrics,
    LargestGradient,
    UpdateSize,
    LargestParameter,
    NonFiniteValues,
    GradientLeaps,
}

/// What one curve of a chart is of.
#[derive(Clone, Debug, PartialEq)]
pub enum Label {
    Side(Side),
    Role(Role),
    /// The name of a group or a metric.
    Name(String),
}

/// One tensor or metric of a step.
#[derive(Clone, Debug)]
pub struct Layer {
    pub phase: Option<Phase>,
    pub microbatch: Option<u32>,
    pub name: String,
    pub content: Content,
    pub stands_out: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Content {
    Tensor {
        group: String,
        state: TensorState,
    },
    /// The reference's value and the run's.
    Metric([f64; 2]),
    /// `finite` holds the least, the mean and the largest value, if any is finite.
    Statistics {
        finite: Option<[f64; 3]>,
        non_finite: u64,
    },
}

/// How a tensor stands against the reference's.
#[derive(Clone, Debug, PartialEq)]
pub enum TensorState {
    Same,
    /// Its bits cannot be compared, and its norm agrees.
    SameNorm,
    OnlyIn(Side),
    OtherForm([Form; 2]),
    /// The relative distance is known on check steps.
    Differs(Option<f64>),
    /// Between them, only the relative change of its norm is.
    DiffersInNorm(f64),
    DiffersInFiniteness,
}

impl Layer {
    /// The relative size of its difference, as far as that is known.
    pub fn size(&self) -> Option<f64> {
        match self.content {
            Content::Tensor { state: TensorState::Differs(size), .. } => size,
            Content::Tensor { state: TensorState::DiffersInNorm(size), .. } => Some(size),
            Content::Metric([old, new]) => Some(relative_difference(old, new)),
            _ => None,
        }
    }
}

impl Chart {
    pub fn new(subject: Subject) -> Self {
        Self { subject, curves: Vec::new(), noise: Curve::default(), raised_the_alarm: false }
    }

    pub fn push(&mut self, label: Label, step: u64, value: f64) {
        let index = self.curves.iter().position(|(known, _)| *known == label).unwrap_or(self.curves.len());
        if index == self.curves.len() && index < MOST_CURVES {
            self.curves.push((label, Curve::default()));
        }
        if let Some((_, curve)) = self.curves.get_mut(index) {
            curve.push(step, value);
        }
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
    /// The least and the largest finite value, or NaN if there are none.
    pub values: [f64; 2],
    pub has_non_finite: bool,
}

impl Curve {
    pub fn push(&mut self, step: u64, value: f64) {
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
