//! Keeps track of what was not compared, so that nothing is ever skipped in silence.

use std::collections::BTreeSet;

use super::align::{Alignment, Item};
use super::differences::is_essential;
use super::{Options, StepRange};
use crate::log::{Role, Step};

/// Keeps memory and the report bounded.
const MOST_LISTED: usize = 8;

#[derive(Default)]
pub struct Coverage {
    /// The first and last step that both sides have.
    pub compared: Option<[u64; 2]>,
    pub missing_steps: Spans,
    pub extra_steps: Spans,
    missing_tensors: Names,
    extra_tensors: Names,
    patterns_used: BTreeSet<usize>,
    splits: Option<[u32; 2]>,
    /// Something that training computed, rather than was given.
    pub compared_a_result: bool,
}

impl Coverage {
    pub fn add_alignment(&mut self, alignment: &Alignment, reference: &Step, run: &Step) {
        for &item in &alignment.items {
            let (names, slot) = match item {
                Item::Missing(slot) => (&mut self.missing_tensors, &reference.layout.slots[slot]),
                Item::Extra(slot) => (&mut self.extra_tensors, &run.layout.slots[slot]),
                Item::Both(slot, _) => {
                    self.compared_a_result |=
                        !matches!(reference.layout.slots[slot].role, Role::Input | Role::Generator);
                    continue;
                }
                Item::Setting(..) => continue,
            };
            if !is_essential(slot) {
                names.add(&slot.name);
            }
        }
        self.patterns_used
            .extend((0..).zip(&alignment.patterns_used).filter(|(_, used)| **used).map(|(index, _)| index));
        self.splits = self.splits.or(alignment.splits);
    }

    /// Why this comparison cannot pass, if it cannot.
    pub fn gap(&self, steps: StepRange) -> Option<String> {
        let Some([first, last]) = self.compared else {
            let range =
                if steps == StepRange::default() { String::new() } else { format!(" in --steps {steps}") };
            return Some(format!("nothing was compared: the two sides have no step in common{range}"));
        };
        let remedy = format!("to compare only what both have, pass --steps {first}..{last}");
        if let Some(missing) = self.missing_steps.describe() {
            Some(format!("the run lacks {missing} of the reference; {remedy}"))
        } else if let Some(extra) = self.extra_steps.describe() {
            Some(format!("the reference lacks {extra} of the run; {remedy}"))
        } else if steps.last.is_some_and(|asked| asked > last)
            || steps.first.is_some_and(|asked| asked < first)
        {
            Some(format!("--steps {steps} asks for steps that neither side has; {remedy}"))
        } else if let Some(missing) = self.missing_tensors.describe() {
            Some(format!(
                "the run lacks tensors that the reference has ({missing}); leave them out with --ignore PATTERN"
            ))
        } else if !self.compared_a_result {
            Some("nothing was compared: --ignore leaves no tensor that training computed".into())
        } else if last == 0 && steps.last != Some(0) {
            Some("no training step was compared: both sides end at step 0".into())
        } else {
            None
        }
    }

    pub fn not_compared(&self, options: &Options) -> Vec<String> {
        let mut lines = Vec::new();
        if options.steps != StepRange::default() {
            lines.push(format!("steps outside --steps {}", options.steps));
        }
        lines.extend(options.ignored(|index, _| self.patterns_used.contains(&index)));
        lines.extend(self.missing_steps.describe().map(|steps| format!("{steps}: only in the reference")));
        lines.extend(self.extra_steps.describe().map(|steps| format!("{steps}: only in the run")));
        lines.extend(self.missing_tensors.describe().map(|names| format!("{names}: only in the reference")));
        lines.extend(self.extra_tensors.describe().map(|names| format!("{names}: only in the run")));
        lines.extend(self.splits.map(|[reference, run]| {
            format!("inputs, activations and losses of single microbatches: the reference has {reference} per step, the run {run}")
        }));
        lines
    }
}

/// Runs of consecutive steps.
#[derive(Default)]
pub struct Spans {
    spans: Vec<[u64; 2]>,
    /// There are, or may be, more.
    pub goes_on: bool,
}

impl Spans {
    pub fn add(&mut self, step: u64) {
        let is_full = self.spans.len() == MOST_LISTED;
        match self.spans.last_mut() {
            Some([_, last]) if step.checked_sub(1) == Some(*last) => *last = step,
            _ if is_full => self.goes_on = true,
            _ => self.spans.push([step, step]),
        }
    }

    pub fn describe(&self) -> Option<String> {
        let span = |&[first, last]: &[u64; 2]| {
            if first == last { format!("{first}") } else { format!("{first}-{last}") }
        };
        let noun = if matches!(self.spans[..], [[first, last]] if first == last) { "step" } else { "steps" };
        let more = if self.goes_on { " and any later ones" } else { "" };
        (!self.spans.is_empty())
            .then(|| format!("{noun} {}{more}", self.spans.iter().map(span).collect::<Vec<_>>().join(", ")))
    }
}

#[derive(Default)]
struct Names {
    names: Vec<String>,
    has_more: bool,
}

impl Names {
    fn add(&mut self, name: &str) {
        if !self.names.iter().any(|known| known == name) {
            self.has_more |= self.names.len() == MOST_LISTED;
            self.names.extend((!self.has_more).then(|| name.to_owned()));
        }
    }

    fn describe(&self) -> Option<String> {
        let more = if self.has_more { " and more" } else { "" };
        (!self.names.is_empty()).then(|| format!("{}{more}", self.names.join(", ")))
    }
}
