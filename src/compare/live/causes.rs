//! Gives the explainer what it needs of the reference.

use super::LiveComparison;
use crate::log::Step;

impl LiveComparison {
    /// Takes the ranks of a step that is done with. Only tensors that are paired by name can be held to a resume.
    pub(super) fn leave_behind(&mut self, mut reference: Vec<Step>) {
        if self.adapter.is_none() && !self.judge.setup.is_across_layouts {
            reference.pop().into_iter().for_each(|step| self.explainer.see_reference(step));
        }
    }

    /// A run whose step 0 differs may be a resume that has lost its count of steps.
    pub(super) fn explain_start(&mut self) {
        // Numbered wrongly, a resume may not even reach the steps that the user has asked for.
        let before_range = self.judge_before_range.as_ref().and_then(|earlier| earlier.divergence.as_ref());
        let Some(first) = self.judge.divergence.as_ref().or(before_range).cloned() else { return };
        while self.explainer.wants_reference()
            && let Some(steps) = self.ahead.take().or_else(|| self.reference.next_steps().ok().flatten())
        {
            self.leave_behind(steps);
        }
        if let Some(finding) = self.explainer.explain_start(&first) {
            self.judge.divergence = Some(finding);
        }
    }
}
