//! The reports on one checkpoint, and on two.

use super::wording::Remedies;
use super::{Report, indented, shortened};
use crate::compare::CheckpointComparison;
use crate::health::CheckpointCheck;
use crate::verdict::Outcome;

impl Report {
    pub fn of_checkpoint_comparison(comparison: &CheckpointComparison) -> Self {
        let CheckpointComparison { outcome, tensors, other_values, differing } = comparison;
        let entries = match other_values {
            0 => format!("{tensors} tensors"),
            _ => format!("{tensors} tensors and {other_values} other values"),
        };
        let headlines = [format!(": all {entries} are bit-identical"), ": the checkpoints differ".into()];
        let mut report = Self::of_entries(outcome, headlines, &entries, differing);
        (report.view.tensors_compared, report.view.ranks) = (Some(*tensors), Some(1));
        report.view.steps_differing = u64::from(!differing.is_empty());
        report
    }

    pub fn of_checkpoint_check(CheckpointCheck { outcome, tensors, non_finite }: &CheckpointCheck) -> Self {
        let entries = format!("{tensors} tensors");
        let headlines = [format!(": all {entries} are finite"), ": the checkpoint is not finite".into()];
        let mut report = Self::of_entries(outcome, headlines, &entries, non_finite);
        report.view.tensors_compared = Some(*tensors);
        report
    }

    fn of_entries(
        outcome: &Outcome,
        [if_passed, if_failed]: [String; 2],
        entries: &str,
        affected: &[String],
    ) -> Self {
        let mut report = Self::new(outcome, Remedies { can_choose_steps: false });
        if outcome.passed() {
            report.headline = if_passed;
        } else if outcome.failed() {
            report.headline = if_failed;
            report.body.push(format!("{} of {entries}:", affected.len()));
            report.body.extend(indented(shortened(affected.iter().cloned())));
        }
        report.view.tensors = affected.into();
        report.add_context();
        report
    }
}
