//! Compares one step that both sides have.

use super::{LiveComparison, Progress};
use crate::compare::across::Adapter;
use crate::compare::align::Alignment;
use crate::compare::explain::Judged;
use crate::compare::{Logs, differences, locate};
use crate::log::Step;
use crate::verdict::Concern;

const RECENT_ALIGNMENTS: usize = 8;

impl LiveComparison {
    /// Takes each side's ranks.
    pub(super) fn compare_ranks(&mut self, reference: &[Step], run: &[Step]) {
        let was_sound = self.judge.divergence.is_none();
        if let Err(error) = self.adapt_and_compare(reference, run) {
            (self.reference_failure, self.progress) = (Some(error.into()), Progress::Exhausted);
        }
        if was_sound && self.judge.is_widened() {
            self.explain_widened([reference, run]);
        }
    }

    fn adapt_and_compare(&mut self, reference: &[Step], run: &[Step]) -> anyhow::Result<()> {
        if reference[0].is_left_out() || run[0].is_left_out() {
            return Ok(());
        } else if self.sampled.is_light() {
            return self.compare_sums(&reference[0], &run[0]);
        }
        if let Some(headers) = self.headers.take() {
            let is_across_layouts = self.judge.setup.is_across_layouts;
            self.adapter =
                Adapter::new(&headers, [reference, run], &self.options, is_across_layouts, self.is_live)?;
        }
        let Some(adapter) = &mut self.adapter else {
            let relinked =
                (self.reference.format() == 1).then(|| with_keys_of(&reference[0], &run[0])).flatten();
            self.compare(&reference[0], relinked.as_ref().unwrap_or(&run[0]));
            return Ok(());
        };
        let adapted = adapter.adapt([reference, run], &mut self.coverage)?;
        if run[0].number <= 1 {
            self.judge.setup.fused_biases = adapter.fused_biases().collect();
        }
        let was_sound = self.judge.divergence.is_none();
        self.compare(&adapted.steps[0], &adapted.steps[1]);
        if was_sound && self.options.steps.contains(run[0].number) {
            if let Some((finding, adapter)) = self.judge.divergence.as_mut().zip(self.adapter.as_ref()) {
                adapter.explain(finding, &adapted, run);
            }
            if adapted.fault.is_some() {
                self.judge.divergence = adapted.fault;
                self.mark_differing(run[0].number);
            }
        }
        Ok(())
    }

    fn mark_differing(&mut self, step: u64) {
        self.steps_differing = self.steps_differing.max(1);
        let agreed_until = |[first, last]: [u64; 2]| Some([first, last.min(step.checked_sub(1)?)]);
        self.identical_steps =
            self.identical_steps.and_then(agreed_until).filter(|[first, last]| first <= last);
    }

    /// Draws the steps after the divergence, which change no finding.
    pub(super) fn trace_the_rest(&mut self, mut run: Logs) {
        self.explain_start();
        if self.sampled.is_light() {
            return;
        }
        let steps = self.options.steps;
        let mut reference = None::<Vec<Step>>;
        while let Some(run) = run.next_steps().ok().flatten().filter(|run| steps.contains(run[0].number)) {
            while reference.as_ref().is_none_or(|reference| reference[0].number < run[0].number) {
                let Ok(next @ Some(_)) = self.reference.next_steps() else { return };
                reference = next;
            }
            if let Some(reference) =
                reference.as_ref().filter(|reference| reference[0].number == run[0].number)
            {
                let adapted = self
                    .adapter
                    .as_mut()
                    .and_then(|adapter| adapter.adapt([reference, &run], &mut self.coverage).ok());
                let [reference, run] =
                    adapted.as_ref().map_or([&reference[0], &run[0]], |adapted| adapted.steps.each_ref());
                let (known, _) = self.align(reference, run);
                let differences = differences::list(&self.alignments[known], reference, run);
                if let Some(tracer) = &mut self.tracer {
                    tracer.step(reference, run, &differences, false);
                }
            }
        }
    }

    /// The index of these steps' alignment, and whether it is new.
    fn align(&mut self, reference: &Step, run: &Step) -> (usize, bool) {
        let only_parameters = self.options.only_parameters;
        let is_split = !only_parameters && reference.is_split_unlike(run);
        let is_theirs = |alignment: &Alignment| alignment.is_for(&reference.layout, &run.layout, is_split);
        if let Some(known) = self.alignments.iter().position(is_theirs) {
            return (known, false);
        }
        let mut alignment = Alignment::new(&reference.layout, &run.layout, is_split);
        if only_parameters {
            alignment.keep_only_parameters();
        }
        self.has_newer_kinds |= self.reference.format() == 1
            && self.reference.header().source == "record"
            && alignment.leave_out_newer();
        alignment.leave_out(|name| self.coverage.ignores(name));
        self.lone.set_unseen_apart(&mut alignment, [reference, run]);
        self.alignments.push_front(alignment);
        self.alignments.truncate(RECENT_ALIGNMENTS);
        (0, true)
    }

    fn compare(&mut self, reference: &Step, run: &Step) {
        let first_left_out = self.sampled.advance(run.number);
        let is_in_range = self.options.steps.contains(run.number);
        if !is_in_range && self.judge_before_range.is_none() {
            return;
        }
        if is_in_range && let Some(earlier) = self.judge_before_range.take() {
            self.alignments.clear();
            if earlier.divergence.is_none() {
                self.judge.go_on_from(earlier);
            }
        }
        self.explainer.see_both([reference, run]);
        self.judge.setup.see_flags([reference, run]);
        let (known, is_new) = self.align(reference, run);
        let alignment = &self.alignments[known];
        let differences = differences::list(alignment, reference, run);
        if let Some(earlier) = &mut self.judge_before_range {
            return earlier.step(alignment, [reference, run], &differences);
        }
        if let Some(first) = differences.first()
            && first_left_out.is_some()
            && self.options.tolerance.is_none()
        {
            self.note_unsized(
                locate::location(run.number, self.judge.setup.rank, first, false),
                first_left_out,
            );
        }
        let alignment = &self.alignments[known];
        let was_sound = self.judge.divergence.is_none();
        self.judge.step(alignment, [reference, run], &differences);
        if was_sound {
            let judged = Judged {
                steps: [reference, run],
                differs: !differences.is_empty(),
                is_strict: !self.options.allow_rounding && self.options.tolerance.is_none(),
                epsilon: alignment.epsilon,
            };
            self.explainer.explain(&mut self.judge, &judged, &mut self.warnings);
        }

        if is_new {
            self.lone.add(&mut self.coverage, &self.judge.noise, alignment, [reference, run]);
        }
        self.lone.follow(&mut self.coverage, alignment, reference);
        if run.is_final() {
            return;
        }
        self.splits = self.splits.or(alignment.splits);
        if alignment.splits.is_some() && !alignment.has_result {
            self.splits_without_gradients.add(run.number);
        }
        let (has_result, is_split) = (alignment.has_result, alignment.splits.is_some());
        if !self.count_step([reference, run], has_result, !differences.is_empty()) {
            return;
        }
        if let Some(tracer) = &mut self.tracer {
            let is_onset =
                self.judge.divergence.as_ref().is_some_and(|first| first.location.step == run.number);
            tracer.step(reference, run, &differences, is_onset);
            if !differences.is_empty()
                && self.options.tolerance.is_none()
                && (is_onset || self.judge.divergence.is_none())
            {
                tracer.band(run.number, self.judge.noise.gradient_limit());
            }
        }
        self.count_agreement(run.number, !differences.is_empty() || is_split);
    }

    /// Returns whether the step is new, and no repeat after a restart.
    pub(super) fn count_step(&mut self, steps: [&Step; 2], has_result: bool, differs: bool) -> bool {
        let number = steps[1].number;
        if self.is_repeat(number) {
            if differs {
                self.mark_differing(number);
            }
            return false;
        }
        // The initial state alone says nothing about training, unless it is all that the user asked for.
        let counts = number > 0 || self.options.steps.last == Some(0);
        self.coverage.add_step(number, has_result && counts);
        if steps.iter().all(|step| step.loss.is_some_and(|loss| !loss.0.is_finite())) {
            self.warnings.add(number, Concern::NonFiniteOnBothSides { metric: None });
        }
        true
    }

    pub(super) fn count_agreement(&mut self, step: u64, differs: bool) {
        self.steps_compared += u64::from(step > 0);
        self.steps_differing += u64::from(differs);
        if self.steps_differing == 0 {
            self.identical_steps.get_or_insert([step; 2])[1] = step;
        }
    }
}

/// Format 1 keyed a shard by its own indices. Where the sums that need no index agree, the run takes its keys.
fn with_keys_of(reference: &Step, run: &Step) -> Option<Step> {
    let mut run = Some(run).filter(|run| !run.layout.parts.is_empty())?.clone();
    let slots: std::collections::HashMap<_, _> =
        reference.layout.slots.iter().map(|slot| slot.identity()).zip(0..).collect();
    for (role, members) in run.layout.clone().roles.iter().enumerate() {
        let partners: Option<Vec<usize>> =
            members.iter().map(|&slot| slots.get(&run.layout.slots[slot].identity()).copied()).collect();
        let Some(partners) = partners.filter(|_| run.has_shards(role)) else { continue };
        let (old, new) = (
            reference.roles[reference.layout.role_of[partners[0]]].fingerprint,
            &mut run.roles[role].fingerprint,
        );
        if (old.bits.sum, old.bits.squares) == (new.bits.sum, new.bits.squares) {
            *new = old;
            for (&slot, partner) in members.iter().zip(partners) {
                run.tags[slot] = reference.tags[partner];
                if let Some((new, old)) = run.detail.as_mut().zip(reference.detail.as_ref()) {
                    new[slot] = old[partner];
                }
            }
        }
    }
    Some(run)
}
