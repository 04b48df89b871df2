//! Walks two series step by step, and finds the steps that only one has.

use std::collections::{BTreeMap, BTreeSet};

use super::pairing::{Pair, breaks_down};
use crate::log::import::{Point, Series, UNDATED};
use crate::verdict::{Coverage, Gap, Side, StepRange};

pub struct StepPairing {
    range: StepRange,
    /// Whether logging less often is no excuse for a step that is missing.
    is_strict: bool,
    /// Each step that both sides have, and whether it holds a metric that the comparison is about.
    compared: BTreeMap<u64, bool>,
    /// How often such a metric is logged.
    interval: u64,
    /// The steps that only the reference has, and those that only the run has.
    lone: [BTreeSet<u64>; 2],
    /// The first metric with such a step.
    lone_in: [Option<String>; 2],
    gaps: Vec<Gap>,
}

impl StepPairing {
    pub fn new(range: StepRange, is_strict: bool) -> Self {
        let (lone, lone_in) = Default::default();
        Self {
            range,
            is_strict,
            compared: BTreeMap::new(),
            interval: u64::MAX,
            lone,
            lone_in,
            gaps: Vec::new(),
        }
    }

    pub fn compared(&self) -> impl Iterator<Item = u64> {
        self.compared.keys().copied()
    }

    /// Both values, wherever both sides have one.
    pub fn pair(&mut self, pair: &Pair) -> Vec<[Point; 2]> {
        let by_step = pair.sides.map(|series| series.by_step().collect::<Vec<_>>());
        let intervals = pair.sides.map(|series| if self.is_strict { 0 } else { series.interval() });
        if pair.is_subject {
            let first_gap = |points: &Vec<&[Point]>| Some(points.get(1)?[0].step - points[0][0].step);
            let usual = intervals[0].max(intervals[1]);
            let fallback = by_step.iter().filter_map(first_gap).max().unwrap_or(1);
            self.interval = self.interval.min(if usual > 0 { usual } else { fallback });
        }
        let range = self.range;
        let is_wanted = |step| if step == UNDATED { range.is_everything() } else { range.contains(step) };
        let mut pairs = Vec::new();
        for side in Side::BOTH {
            let (own, other) = (side as usize, side.other() as usize);
            for &points in by_step[own].iter().filter(|points| is_wanted(points[0].step)) {
                let step = points[0].step;
                match by_step[other].binary_search_by_key(&step, |points| points[0].step) {
                    Ok(found) if side == Side::Reference => {
                        self.pair_step(pair, [points, by_step[other][found]], &mut pairs)
                    }
                    Ok(_) => {}
                    Err(after)
                        if (intervals[other] > intervals[own]
                            && is_between_logs(step, &by_step[other], after, intervals[other]))
                            || was_not_drawn(
                                step,
                                pair.sides[other],
                                after,
                                by_step[other].len(),
                                intervals[other],
                            ) =>
                    {
                        self.skip_step(side, pair.sides[own], points[points.len() - 1])
                    }
                    Err(_) => {
                        self.lone[own].insert(step);
                        self.lone_in[own].get_or_insert_with(|| pair.sides[own].name.clone());
                    }
                }
            }
        }
        pairs
    }

    /// Hands the steps to `coverage`, and returns the gaps that only scalars have.
    pub fn finish(self, coverage: &mut Coverage) -> Vec<Gap> {
        coverage.set_interval(if self.interval == u64::MAX { 1 } else { self.interval });
        for (step, is_subject) in self.compared {
            coverage.add_step(step, is_subject);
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
    fn pair_step(&mut self, pair: &Pair, [old, new]: [&[Point]; 2], pairs: &mut Vec<[Point; 2]>) {
        let (step, sides) = (old[0].step, pair.sides);
        *self.compared.entry(step).or_default() |= pair.is_subject;
        let has_several =
            |points: &[Point]| points.iter().any(|point| point.value.to_bits() != points[0].value.to_bits());
        if old.len() == new.len() {
            pairs.extend(old.iter().zip(new).map(|(&old, &new)| [old, new]));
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
            pairs.push([old[old.len() - 1], new[new.len() - 1]]);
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

/// Whether a log that writes every `interval` steps has no reason to hold `step`, which falls before index `after`.
fn is_between_logs(step: u64, logged: &[&[Point]], after: usize, interval: u64) -> bool {
    let neighbours = &logged[after.saturating_sub(1)..logged.len().min(after + 1)];
    neighbours.iter().all(|points| points[0].step.abs_diff(step) < interval)
}

/// Whether a progress bar may have passed over `step`, which falls before index `after` of the `count` that it shows.
fn was_not_drawn(step: u64, bar: &Series, after: usize, count: usize, interval: u64) -> bool {
    bar.is_sampled && after < count && (after > 0 || bar.points[0].step - step <= 2 * interval)
}
