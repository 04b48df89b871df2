//! Joins the steps of a run, as they come, with those of a reference log.

mod causes;
mod sampled;
mod step;
mod widened;

use std::collections::VecDeque;

use super::across::Adapter;
use super::align::Alignment;
use super::explain::Explainer;
use super::judge::Judge;
use super::lone::LoneTensors;
use super::setup::Setup;
use super::tracer::Tracer;
use super::widened::Widened;
use super::{Comparison, Logs, Options};
use crate::failure::Failure;
use crate::log::{Header, Reader, Step, Unseen};
use crate::verdict::{Coverage, Gap, Observed, Outcome, Side, Spans, Warnings};
use sampled::Sampled;

/// Whether a comparison wants another step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    /// It does.
    Continue,
    /// It found a divergence and was not asked to keep going.
    Diverged,
    /// The reference, or the range of steps asked for, is at its end.
    Exhausted,
}

/// A comparison that is under way.
pub struct LiveComparison {
    reference: Logs,
    /// Each side's, until the first step in common has shown whether it needs an adapter.
    headers: Option<[Vec<Header>; 2]>,
    adapter: Option<Adapter>,
    is_live: bool,
    /// A step of the reference that the run has not reached.
    ahead: Option<Vec<Step>>,
    reference_failure: Option<Failure>,
    options: Options,
    alignments: VecDeque<Alignment>,
    judge: Judge,
    /// Follows the steps before `--steps`, since their drift is no fault of the steps after them.
    judge_before_range: Option<Judge>,
    explainer: Explainer,
    coverage: Coverage,
    sampled: Sampled,
    lone: LoneTensors,
    /// The run's models after its last step.
    final_state: Option<Vec<Step>>,
    /// Whether the run has kinds of tensors that the reference's version did not record.
    has_newer_kinds: bool,
    /// Each side's microbatches in the first step that they cut differently.
    splits: Option<[u32; 2]>,
    splits_without_gradients: Spans,
    /// A last step of the run that the reference's version could not have recorded.
    newer_step: Option<u64>,
    /// The run's latest step, and the furthest that it has reached. A restart makes them differ.
    latest_step: Option<u64>,
    furthest_step: Option<u64>,
    ranks: u32,
    steps_compared: u64,
    steps_differing: u64,
    identical_steps: Option<[u64; 2]>,
    may_be_other_masks: bool,
    warnings: Warnings,
    progress: Progress,
    tracer: Option<Tracer>,
}

/// Compares two logs.
pub fn compare_logs(reference: Reader, run: Reader, options: Options) -> Comparison {
    compare_all(reference.into(), run.into(), options, false)
}

/// With `is_across_layouts`, each side has all its ranks.
pub fn compare_all(reference: Logs, mut run: Logs, options: Options, is_across_layouts: bool) -> Comparison {
    let needs_metrics = needs_metrics(&options, &reference) || run.format() == 1;
    if !needs_metrics {
        run.skip_metrics();
    }
    let mut comparison =
        LiveComparison::reading(reference, run.headers(), options, needs_metrics, is_across_layouts);
    comparison.is_live = false;
    let failure = loop {
        let steps = run.next_steps();
        run.unseen().iter().for_each(|unseen| comparison.see_unseen(unseen));
        match steps {
            Ok(Some(steps)) if comparison.push_ranks(&steps) == Progress::Continue => {}
            other => break other.err().map(Failure::from),
        }
    };
    let unseen = run.unseen();
    comparison.final_state = run.final_states();
    if comparison.progress == Progress::Diverged && comparison.tracer.is_some() {
        comparison.trace_the_rest(run);
    }
    comparison.finish(failure, &unseen)
}

/// Between check steps, the metrics are all the norms that a log of format 1 has. The norm before clipping is one too.
fn needs_metrics(options: &Options, reference: &Logs) -> bool {
    options.trace || options.allow_rounding || options.tolerance.is_some() || reference.format() == 1
}

impl LiveComparison {
    /// Starts a comparison with a run that has this header.
    pub fn new(reference: Reader, run: &Header, options: Options) -> Self {
        let reference = reference.into();
        let needs_metrics = needs_metrics(&options, &reference);
        Self::reading(reference, vec![run.clone()], options, needs_metrics, false)
    }

    /// The same for a run that is sharded otherwise, with the headers of all its ranks.
    pub fn across_layouts(reference: Logs, run: Vec<Header>, options: Options) -> Self {
        let needs_metrics = needs_metrics(&options, &reference);
        Self::reading(reference, run, options, needs_metrics, true)
    }

    fn reading(
        mut reference: Logs,
        headers: Vec<Header>,
        options: Options,
        needs_metrics: bool,
        is_across_layouts: bool,
    ) -> Self {
        if !needs_metrics {
            reference.skip_metrics();
        }
        let run = &headers[0].clone();
        let mismatch = reference.header().widening().require(run.widening()).err();
        let setup = Setup::new(reference.header(), run, is_across_layouts);
        let sampled = Sampled::new([reference.header().sampling(), run.sampling()]);
        let mut coverage = Coverage::new(options.steps, &options.ignore);
        coverage.set_interval(sampled.interval());
        Self {
            judge_before_range: Some(Judge::new(setup.clone(), options.tolerance)),
            judge: Judge::new(setup, options.tolerance),
            tracer: options.trace.then(Tracer::new),
            explainer: Explainer::default(),
            coverage,
            sampled,
            lone: LoneTensors::new(options.allow_rounding, [reference.header(), run]),
            final_state: None,
            has_newer_kinds: false,
            headers: Some([reference.headers(), headers]),
            adapter: None,
            is_live: true,
            reference,
            ahead: None,
            progress: if mismatch.is_some() { Progress::Exhausted } else { Progress::Continue },
            reference_failure: mismatch.map(|mismatch| anyhow::Error::from(mismatch).into()),
            may_be_other_masks: false,
            options,
            alignments: VecDeque::new(),
            splits: None,
            splits_without_gradients: Spans::default(),
            newer_step: None,
            latest_step: None,
            furthest_step: None,
            ranks: run.world_size,
            steps_compared: 0,
            steps_differing: 0,
            identical_steps: None,
            warnings: Warnings::default(),
        }
    }

    /// Takes what a recorder has noted, before the step in which it has.
    pub fn see_unseen(&mut self, unseen: &Unseen) {
        let step = self.latest_step.map_or(1, |latest| latest.saturating_add(1));
        for judge in self.judge_before_range.iter_mut().chain([&mut self.judge]) {
            judge.see_unseen(step, unseen);
        }
    }

    /// Takes the run's next step.
    pub fn push(&mut self, run: &Step) -> Progress {
        self.push_ranks(std::slice::from_ref(run))
    }

    /// The same with the step of each rank.
    pub fn push_ranks(&mut self, ranks: &[Step]) -> Progress {
        let (steps, run) = (self.options.steps, &ranks[0]);
        if self.progress != Progress::Continue {
            return self.progress;
        }
        if steps.last.is_none_or(|last| run.number <= last) {
            self.skip_reference_before(run.number, run.number);
            match self.ahead.take_if(|reference| reference[0].number == run.number) {
                Some(reference) => {
                    self.compare_ranks(&reference, ranks);
                    self.leave_behind(reference);
                }
                None if self.is_repeat(run.number) => {}
                None => self.take_lone_step(run),
            }
        }
        self.latest_step = Some(run.number);
        self.furthest_step = self.furthest_step.max(self.latest_step);
        let has_answer =
            self.judge.divergence.is_some() || (self.options.stop_at_rounding && self.steps_differing > 0);
        if has_answer && !self.options.keep_going {
            self.progress = Progress::Diverged;
        } else if steps.last.is_some_and(|last| run.number >= last) {
            self.progress = Progress::Exhausted;
        }
        self.progress
    }

    /// Takes the run's models as they are after its last step.
    pub fn push_final(&mut self, state: Vec<Step>) {
        self.final_state = Some(state);
    }

    /// Prepares for a restart that repeats steps. `reference` is the same log, opened again. Findings stay.
    pub fn go_back(&mut self, mut reference: Logs) {
        if !needs_metrics(&self.options, &reference) {
            reference.skip_metrics();
        }
        (self.reference, self.ahead) = (reference, None);
        if self.progress == Progress::Exhausted {
            self.progress = Progress::Continue;
        }
    }

    fn is_repeat(&self, step: u64) -> bool {
        Some(step) <= self.furthest_step
    }

    /// Ends the comparison because something else has found a fault, which then speaks for the run.
    pub fn stop(&mut self) {
        self.progress = Progress::Diverged;
    }

    /// Gives the verdict. `run_failure` is what kept the run from its proper end.
    pub fn finish(mut self, run_failure: Option<Failure>, run_unseen: &[Unseen]) -> Comparison {
        let steps = self.options.steps;
        let was_stopped = self.progress == Progress::Diverged;
        let reached_the_end = steps.last.is_some() && steps.last == self.coverage.last_step();
        // Steps that a restart undid and did not take again are missing from the run.
        self.furthest_step = self.latest_step;
        if !was_stopped && !reached_the_end && self.reference_failure.is_none() {
            let end = steps.last.map_or(u64::MAX, |last| last.saturating_add(1));
            self.skip_reference_before(end, self.latest_step.unwrap_or(0));
        }
        self.reference.unseen().iter().chain(run_unseen).for_each(|unseen| self.see_unseen(unseen));
        self.explain_start();
        let is_to_the_end = !was_stopped && steps.last.is_none() && !self.options.only_parameters;
        let lone_final_state = is_to_the_end.then(|| self.compare_final_states()).flatten();
        let has_result = self.coverage.has_result() || was_stopped;
        let drift = self.judge.drift();
        let mut evidence = self.coverage.of_steps();
        evidence.failure = self.reference_failure.or(run_failure);
        evidence.observed = self.judge.observed(self.options.allow_rounding);
        if was_stopped {
            // The steps after the stop are missing by design, so one gap stands for all that follow from it.
            evidence.gaps.retain(|gap| !matches!(gap, Gap::RangeNotCovered { .. } | Gap::OnlyInitialState));
            if !matches!(evidence.observed, Observed::Fault(_)) {
                evidence.gaps.push(Gap::StoppedForAnother);
            }
        }

        self.sampled.finish(&mut evidence, self.options.allow_rounding || self.options.tolerance.is_some());

        let (pairing, mut gaps, has_same_samples) = self.adapter.map(Adapter::finish).unwrap_or_default();
        gaps.extend(self.splits.map(Gap::Microbatches));
        if !self.splits_without_gradients.is_empty() {
            evidence.gaps.insert(0, Gap::SplitWithoutGradients(self.splits_without_gradients));
        }
        evidence
            .gaps
            .splice(0..0, self.judge.widened.iter().flat_map(|judge| judge.gaps(self.options.allow_drift)));
        gaps.extend(self.judge.unsized_change.clone());
        gaps.extend(self.newer_step.map(|step| Gap::NewerThanReference { step }));
        gaps.extend(self.has_newer_kinds.then_some(Gap::NewerKinds));
        gaps.extend(lone_final_state.map(Gap::FinalStateOnlyIn));
        gaps.extend(self.reference.unseen().iter().chain(run_unseen).cloned().map(Gap::Unseen));
        let blind_from = drift.as_ref().and_then(|drift| drift.too_large_from);
        if self.options.allow_rounding && !self.options.allow_drift {
            gaps.extend(blind_from.map(|from_step| Gap::Unverified { from_step }));
        }
        gaps.extend(blind_from.map(|from_step| Gap::DriftTooLarge { from_step }));
        gaps.extend(
            (drift.is_some() && self.options.allow_rounding && self.reference.format() == 1)
                .then_some(Gap::NoNorms),
        );
        let mut outcome = Outcome::of(evidence);
        outcome.add_gaps(gaps);
        outcome.name_class(&self.reference.header().code);
        Comparison {
            outcome,
            ranks: Some(self.ranks),
            steps_compared: self.steps_compared,
            steps_differing: self.steps_differing,
            identical_steps: self.identical_steps.filter(|&[_, last]| has_result || last == 0),
            metrics: Vec::new(),
            pairing,
            has_same_samples,
            drift,
            agreement: self.judge.widened.as_ref().map(Widened::agreement),
            may_be_other_masks: self.may_be_other_masks,
            differences: self.judge.setup.differences,
            warnings: self.warnings,
            trace: self.tracer.map(|tracer| Box::new(tracer.finish())),
        }
    }

    /// Returns the side that alone has one. The other was then stopped, or has another length, which is a gap itself.
    fn compare_final_states(&mut self) -> Option<Side> {
        match (self.reference.final_states(), self.final_state.take()) {
            (Some(reference), Some(run)) if reference[0].number == run[0].number => {
                self.compare_ranks(&reference, &run)
            }
            (None, Some(_)) if self.reference.format() == 1 => self.has_newer_kinds = true,
            (None, Some(_)) => return Some(Side::Run),
            (Some(_), None) => return Some(Side::Reference),
            _ => {}
        }
        None
    }

    /// Takes a step of the run that the reference lacks.
    fn take_lone_step(&mut self, run: &Step) {
        let reference_has_ended = self.ahead.is_none();
        if reference_has_ended && self.reference_failure.is_some() {
            self.progress = Progress::Exhausted;
        } else if !self.options.steps.contains(run.number) {
            // The user has left this step out.
        } else if !reference_has_ended {
            if !self.sampled.leaves_out(Side::Reference, run.number) {
                self.coverage.add_lone_step(Side::Run, run.number);
            }
        } else if self.reference.format() == 1 && run.is_closing() && self.newer_step.is_none() {
            // The recorder of format 1 lost what a script added just before `os._exit`.
            self.newer_step = Some(run.number);
        } else {
            self.coverage.add_lone_step(Side::Run, run.number);
            self.coverage.lone_steps_go_on(Side::Run);
            self.progress = Progress::Exhausted;
        }
    }

    /// Reads on until `ahead` holds step `number` or a later one, or the reference ends.
    ///
    /// A step that the run has left out on purpose is not missing, up to the step that it has `reached`.
    fn skip_reference_before(&mut self, number: u64, reached: u64) {
        while self.ahead.as_ref().is_none_or(|step| step[0].number < number) {
            if let Some(ranks) = self.ahead.take() {
                let skipped = &ranks[0];
                let is_on_purpose =
                    skipped.number <= reached && self.sampled.leaves_out(Side::Run, skipped.number);
                if self.options.steps.contains(skipped.number)
                    && !self.is_repeat(skipped.number)
                    && !is_on_purpose
                {
                    self.coverage.add_lone_step(Side::Reference, skipped.number);
                }
                self.leave_behind(ranks);
            }
            match self.reference.next_steps() {
                Ok(Some(step)) => {
                    self.reference.unseen().iter().for_each(|unseen| self.see_unseen(unseen));
                    self.ahead = Some(step);
                }
                Ok(None) => return,
                Err(error) => return self.reference_failure = Some(error.into()),
            }
        }
    }
}
