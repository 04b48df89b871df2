//! Walks two series step by step, and keeps track of the steps that only one has.

use std::collections::BTreeSet;

use crate::compare::StepRange;
use crate::compare::coverage::Spans;
use crate::log::import::{Point, Series, UNDATED};

#[derive(Default)]
pub struct StepCoverage {
    pub compared: BTreeSet<u64>,
    /// By the side that has them: the reference, then the run.
    unmatched: [BTreeSet<u64>; 2],
    /// The first metric with such a step.
    unmatched_in: [Option<String>; 2],
    /// One side logged less often than the other.
    has_coarser_side: bool,
    has_restart: bool,
    /// Whether logging less often is no excuse for a step that is missing.
    pub is_strict: bool,
    ambiguity: Option<String>,
}

impl StepCoverage {
    /// Both values, wherever both sides have one.
    pub fn pair(&mut self, sides: [&Series; 2], range: StepRange) -> Vec<[Point; 2]> {
        let [old, new] = sides.map(|series| series.by_step().collect::<Vec<_>>());
        let intervals = sides.map(|series| if self.is_strict { 0 } else { series.interval() });
        let mut pairs = Vec::new();
        for (side, (own, others)) in [(&old, &new), (&new, &old)].into_iter().enumerate() {
            let is_wanted =
                |step| if step == UNDATED { range == StepRange::default() } else { range.contains(step) };
            for points in own.iter().filter(|points| is_wanted(points[0].step)) {
                let step = points[0].step;
                match others.binary_search_by_key(&step, |points| points[0].step) {
                    Ok(found) if side == 0 => self.pair_step(sides, [points, others[found]], &mut pairs),
                    Ok(_) => {}
                    Err(after)
                        if intervals[1 - side] > intervals[side]
                            && is_between_logs(step, others, after, intervals[1 - side]) =>
                    {
                        self.has_coarser_side = true;
                    }
                    Err(_) => {
                        self.unmatched[side].insert(step);
                        self.unmatched_in[side].get_or_insert_with(|| sides[side].name.clone());
                    }
                }
            }
        }
        pairs
    }

    /// Where only one side repeats a step, it was restarted, and its last value counts.
    fn pair_step(&mut self, sides: [&Series; 2], [old, new]: [&[Point]; 2], pairs: &mut Vec<[Point; 2]>) {
        let step = old[0].step;
        self.compared.insert(step);
        if old.len() == new.len() {
            return pairs.extend(old.iter().zip(new).map(|(&old, &new)| [old, new]));
        }
        let has_several =
            |points: &[Point]| points.iter().any(|point| point.value.to_bits() != points[0].value.to_bits());
        if (sides[0].is_interleaved && has_several(old)) || (sides[1].is_interleaved && has_several(new)) {
            let counts = format!(
                "{} values of {} at step {step}, and the run {}",
                old.len(),
                sides[0].name,
                new.len()
            );
            self.ambiguity
                .get_or_insert(format!("the reference has {counts}; tell the rows apart by a rank column"));
            return;
        }
        self.has_restart = true;
        pairs.push([old[old.len() - 1], new[new.len() - 1]]);
    }

    /// Why this comparison cannot pass, if it cannot.
    pub fn gap(&self, range: StepRange) -> Option<String> {
        let Some((&first, &last)) = self.compared.first().zip(self.compared.last()) else {
            let within =
                if range == StepRange::default() { String::new() } else { format!(" in --steps {range}") };
            return Some(format!("nothing was compared: the two sides have no step in common{within}"));
        };
        let has_hole = self.unmatched.iter().any(|steps| steps.range(first..=last).next().is_some());
        let remedy = match has_hole {
            true => {
                "compare the steps on either side with --steps, or leave the metric out with --ignore".into()
            }
            false => format!("to compare only what both have, pass --steps {first}..{last}"),
        };
        let lacks = |side: usize, who: &str| {
            Some(format!(
                "the {who} lacks {} of {}; {remedy}",
                self.describe(side)?,
                self.unmatched_in[side].as_ref()?
            ))
        };
        let spacing = self.compared.iter().rev().nth(1).map_or(1, |before| last - before);
        let asks_too_much = range.last.is_some_and(|asked| asked >= last.saturating_add(spacing));
        let too_much = || {
            asks_too_much.then(|| format!("--steps {range} asks for steps that neither side has; {remedy}"))
        };
        lacks(0, "run").or_else(|| lacks(1, "reference")).or_else(too_much).or(self.ambiguity.clone())
    }

    pub fn not_compared(&self, range: StepRange) -> impl Iterator<Item = String> {
        [
            (range != StepRange::default()).then(|| format!("steps outside --steps {range}")),
            self.describe(0).map(|steps| format!("{steps}: only in the reference")),
            self.describe(1).map(|steps| format!("{steps}: only in the run")),
            self.has_coarser_side.then(|| "the steps between those of the side that logs less often".into()),
            self.has_restart
                .then(|| "values that were logged again after a restart: the last one counts".into()),
        ]
        .into_iter()
        .flatten()
    }

    fn describe(&self, side: usize) -> Option<String> {
        let mut spans = Spans::default();
        self.unmatched[side].range(..UNDATED).for_each(|&step| spans.add(step));
        spans.describe().or_else(|| self.unmatched[side].contains(&UNDATED).then(|| "the mean".into()))
    }
}

/// Whether a log that writes every `interval` steps has no reason to hold `step`, which falls before index `after`.
fn is_between_logs(step: u64, logged: &[&[Point]], after: usize, interval: u64) -> bool {
    let neighbours = &logged[after.saturating_sub(1)..logged.len().min(after + 1)];
    neighbours.iter().all(|points| points[0].step.abs_diff(step) < interval)
}
