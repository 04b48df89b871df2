//! Keeps track of what two sides had in common. Tensors, scalars, nodes and checkpoints all use it.

use std::collections::BTreeMap;

use super::{Evidence, Gap, Item, Names, Question, Side, Spans, StepRange};
use crate::pattern::Pattern;

/// What a comparison has covered so far.
pub struct Coverage {
    range: StepRange,
    /// Each `--ignore`, and whether it has left anything out.
    patterns: Vec<(Pattern, bool)>,
    /// The first and the last step that both sides have.
    common: Option<[u64; 2]>,
    /// The same for the training steps in which a result was compared.
    results: Option<[u64; 2]>,
    /// The last result before a stretch of common steps that should have had results, and had none.
    before_hole: Option<u64>,
    examined: u64,
    /// A side that logs every N-th step still covers a range that ends fewer than N steps further out.
    interval: u64,
    lone_steps: [(Spans, Option<String>); 2],
    lone_names: [BTreeMap<Item, Names>; 2],
}

impl Coverage {
    pub fn new(range: StepRange, ignore: &[Pattern]) -> Self {
        Self {
            range,
            patterns: ignore.iter().map(|pattern| (pattern.clone(), false)).collect(),
            common: None,
            results: None,
            before_hole: None,
            examined: 0,
            interval: 1,
            lone_steps: Default::default(),
            lone_names: Default::default(),
        }
    }

    /// Whether the user has left this name out. The patterns that match it count as used.
    pub fn ignores(&mut self, name: &str) -> bool {
        let mut is_ignored = false;
        for (pattern, is_used) in &mut self.patterns {
            if pattern.matches(name) {
                (*is_used, is_ignored) = (true, true);
            }
        }
        is_ignored
    }

    /// The same for a tensor, which `phase:forward` leaves out with all others of its phase.
    pub fn ignores_slot(&mut self, slot: &crate::log::Slot) -> bool {
        let mut is_ignored = self.ignores(&slot.name);
        for (pattern, is_used) in &mut self.patterns {
            if pattern.phase().is_some_and(|phase| phase == slot.phase.to_string()) {
                (*is_used, is_ignored) = (true, true);
            }
        }
        is_ignored
    }

    pub fn set_interval(&mut self, interval: u64) {
        self.interval = interval.max(1);
    }

    /// Counts a step that both sides have, in rising order. A result is something that training computed.
    pub fn add_step(&mut self, step: u64, has_result: bool) {
        let previous = std::mem::replace(&mut self.common.get_or_insert([step; 2])[1], step);
        if has_result {
            let is_overdue = |&last: &u64| previous.saturating_sub(last) / 2 > self.interval;
            self.before_hole = self.before_hole.or(self.results.map(|[_, last]| last).filter(is_overdue));
            self.results.get_or_insert([step; 2])[1] = step;
            self.examined += 1;
        }
    }

    /// Counts something that both sides have and that belongs to no step, such as a checkpoint's tensor.
    pub fn add_entry(&mut self) {
        self.examined += 1;
    }

    /// Notes a step that the other side lacks, in rising order.
    pub fn add_lone_step(&mut self, side: Side, step: u64) {
        self.lone_steps[side as usize].0.add(step);
    }

    /// Says that the side has further lone steps, which were not read.
    pub fn lone_steps_go_on(&mut self, side: Side) {
        self.lone_steps[side as usize].0.goes_on = true;
    }

    /// Names the first metric that has a lone step on this side.
    pub fn name_lone_steps(&mut self, side: Side, metric: &str) {
        self.lone_steps[side as usize].1.get_or_insert_with(|| metric.into());
    }

    /// Notes something named that the other side lacks.
    pub fn add_lone_name(&mut self, side: Side, item: Item, name: &str) {
        self.lone_names[side as usize].entry(item).or_default().add(name);
    }

    pub fn last_step(&self) -> Option<u64> {
        self.common.map(|[_, last]| last)
    }

    pub fn has_result(&self) -> bool {
        self.examined > 0
    }

    /// The evidence of a comparison that goes by steps, before its findings are added.
    pub fn of_steps(self) -> Evidence {
        let (range, common) = (self.range, self.common);
        let mut gaps = Vec::new();
        if common.is_none() {
            gaps.push(Gap::NoCommonStep(range));
        }
        if !range.is_everything() {
            gaps.push(Gap::OutsideRange(range));
        }
        for (side, (steps, metric)) in Side::BOTH.into_iter().zip(self.lone_steps.clone()) {
            if !steps.is_empty() {
                gaps.push(Gap::StepsOnlyIn { side, steps, common, metric });
            }
        }
        let shortfall = self.shortfall();
        let mut evidence = self.of_entries();
        evidence.gaps.splice(0..0, gaps);
        evidence.gaps.extend(shortfall);
        evidence
    }

    /// The evidence of a comparison that has no steps.
    pub fn of_entries(self) -> Evidence {
        let mut gaps = Vec::new();
        for (pattern, is_used) in self.patterns {
            gaps.push(Gap::Ignored { pattern: pattern.to_string(), is_used });
        }
        for (side, names) in Side::BOTH.into_iter().zip(self.lone_names) {
            gaps.extend(names.into_iter().map(|(item, names)| Gap::OnlyIn { side, item, names }));
        }
        Evidence { examined: self.examined, gaps, ..Evidence::none(Question::IsSame) }
    }

    /// Whether the common steps hold results over all of the range.
    fn shortfall(&self) -> Option<Gap> {
        let (range, [common_first, common_last]) = (self.range, self.common?);
        let Some([first, last]) = self.results else {
            return Some(if common_last == 0 && range.last != Some(0) {
                Gap::OnlyInitialState
            } else {
                Gap::NoResult(range)
            });
        };
        let last = self.before_hole.unwrap_or(last);
        // Step 0 is the initial state, and other tools rarely log it.
        let starts_late =
            range.first.is_some_and(|asked| asked.max(1).saturating_add(self.interval) <= first);
        let ends_early = range.last.is_some_and(|asked| last.saturating_add(self.interval) <= asked);
        let common = [if common_first == 0 && first == 1 { 0 } else { first }, last];
        (starts_late || ends_early).then_some(Gap::RangeNotCovered { range, common })
    }
}
