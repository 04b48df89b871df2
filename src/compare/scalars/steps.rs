//! Walks two series step by step, and finds the steps that only one has.

use roaring::RoaringTreemap;

use super::pairing::{Pair, breaks_down};
use crate::log::import::{Point, Series, UNDATED};
use crate::verdict::{Coverage, Gap, Side, StepRange};

pub struct StepPairing {
    range: StepRange,
    /// Whether logging less often is no excuse for a step that is missing.
    is_strict: bool,
    /// Each step that both sides have.
    compared: RoaringTreemap,
    /// Those that hold a metric that the comparison is about.
    with_subject: RoaringTreemap,
    /// How often such a metric is logged.
    interval: u64,
    /// The steps that only the reference has, and those that only the run has.
    lone: [RoaringTreemap; 2],
    /// The first metric with such a step.
    lone_in: [Option<String>; 2],
    gaps: Vec<Gap>,
}

impl StepPairing {
    pub fn new(range: StepRange, is_strict: bool) -> Self {
        let (compared, with_subject, lone, lone_in, gaps) = Default::default();
        Self { range, is_strict, compared, with_subject, interval: u64::MAX, lone, lone_in, gaps }
    }

    pub fn compared(&self) -> impl Iterator<Item = u64> {
        self.compared.iter()
    }

    /// Gives `visit` both values, wherever both sides have one.
    pub fn pair(&mut self, pair: &Pair, mut visit: impl FnMut([Point; 2])) {
        let intervals = pair.sides.map(|series| if self.is_strict { 0 } else { series.interval() });
        if pair.is_subject {
            let first_gap = |series: &Series| Some(series.steps().nth(1)? - series.steps().next()?);
            let usual = intervals[0].max(intervals[1]);
            let fallback = pair.sides.into_iter().filter_map(first_gap).max().unwrap_or(1);
            self.interval = self.interval.min(if usual > 0 { usual } else { fallback });
        }
        let range = self.range;
        let is_wanted = |step| if step == UNDATED { range.is_everything() } else { range.contains(step) };
        let mut sides = pair.sides.map(|series| series.by_step().peekable());
        let mut previous = [None; 2];
        loop {
            let next = sides.each_mut().map(|side| side.peek().map(|values| values[0].step));
            let Some(step) = next.into_iter().flatten().min() else { break };
            let values = sides.each_mut().map(|side| side.next_if(|values| values[0].step == step));
            previous = [0, 1].map(|side| if values[side].is_some() { Some(step) } else { previous[side] });
            let (side, values) = match values {
                _ if !is_wanted(step) => continue,
                [Some(old), Some(new)] => {
                    self.pair_step(pair, [&old, &new], &mut visit);
                    continue;
                }
                [Some(old), None] => (Side::Reference, old),
                [None, new] => (Side::Run, new.unwrap_or_default()),
            };
            let (own, other) = (side as usize, side.other() as usize);
            let neighbours = [previous[other], next[other]];
            if (intervals[other] > intervals[own] && is_between_logs(step, neighbours, intervals[other]))
                || (pair.sides[other].is_sampled && was_not_drawn(step, neighbours, intervals[other]))
            {
                self.skip_step(side, pair.sides[own], values[values.len() - 1]);
            } else {
                self.lone[own].insert(step);
                self.lone_in[own].get_or_insert_with(|| pair.sides[own].name.clone());
            }
        }
    }

    /// Hands the steps to `coverage`, and returns the gaps that only scalars have.
    pub fn finish(self, coverage: &mut Coverage) -> Vec<Gap> {
        coverage.set_interval(if self.interval == u64::MAX { 1 } else { self.interval });
        for step in &self.compared {
            coverage.add_step(step, self.with_subject.contains(step));
        }
        for ((side, steps), metric) in Side::BOTH.into_iter().zip(self.lone).zip(self.lone_in) {
            for step in steps {
                coverage.add_lone_step(side, step);
            }
            if let Some(metric) = metric {
                coverage.name_lone_steps(side, &metric);
            }
        }
        self.gaps
    }

    /// Where only one side repeats a step, it was restarted, and its last value counts.
    fn pair_step(&mut self, pair: &Pair, [old, new]: [&[Point]; 2], visit: &mut impl FnMut([Point; 2])) {
        let (step, sides) = (old[0].step, pair.sides);
        self.compared.insert(step);
        self.with_subject.extend(pair.is_subject.then_some(step));
        let has_several =
            |points: &[Point]| points.iter().any(|point| point.value.to_bits() != points[0].value.to_bits());
        if old.len() == new.len() {
            old.iter().zip(new).for_each(|(&old, &new)| visit([old, new]));
        } else if (sides[0].is_interleaved && has_several(old))
            || (sides[1].is_interleaved && has_several(new))
        {
            self.add_gap(Gap::AmbiguousRows {
                metric: sides[0].name.clone(),
                step,
                counts: [old.len(), new.len()],
            });
        } else {
            self.add_gap(Gap::Restart);
            visit([old[old.len() - 1], new[new.len() - 1]]);
        }
    }

    /// Passes over a step that the other side had no reason to log, unless the run broke down in it.
    fn skip_step(&mut self, side: Side, series: &Series, point: Point) {
        self.add_gap(Gap::StepsBetweenLogs);
        if breaks_down(series, &point) {
            self.add_gap(Gap::NonFiniteOnlyIn { side, metric: series.name.clone(), step: point.step });
        }
    }

    /// Keeps the first gap of each kind.
    fn add_gap(&mut self, gap: Gap) {
        if self.gaps.iter().all(|known| std::mem::discriminant(known) != std::mem::discriminant(&gap)) {
            self.gaps.push(gap);
        }
    }
}

/// Whether a log that writes every `interval` steps has no reason to hold `step`, given its steps on either side.
fn is_between_logs(step: u64, neighbours: [Option<u64>; 2], interval: u64) -> bool {
    neighbours.into_iter().flatten().all(|logged| logged.abs_diff(step) < interval)
}

/// Whether a progress bar may have passed over `step`, given the steps that it shows on either side.
fn was_not_drawn(step: u64, [before, after]: [Option<u64>; 2], interval: u64) -> bool {
    after.is_some_and(|after| before.is_some() || after - step <= interval.saturating_mul(2))
}
