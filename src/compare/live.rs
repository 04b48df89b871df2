//! Joins the steps of a run, as they come, with those of a reference log.

use std::collections::VecDeque;

use super::align::Alignment;
use super::differences;
use super::judge::Judge;
use super::lone::LoneTensors;
use super::setup::Setup;
use super::tracer::Tracer;
use super::{Comparison, Options};
use crate::failure::Failure;
use crate::log::{Header, Reader, Step, Unseen};
use crate::verdict::{Concern, Coverage, Gap, Observed, Outcome, Side, Spans, Warnings};

const RECENT_ALIGNMENTS: usize = 8;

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
    reference: Reader,
    /// A step of the reference that the run has not reached.
    ahead: Option<Step>,
    reference_failure: Option<Failure>,
    options: Options,
    alignments: VecDeque<Alignment>,
    judge: Judge,
    /// Follows the steps before `--steps`, since their drift is no fault of the steps after them.
    judge_before_range: Option<Judge>,
    coverage: Coverage,
    lone: LoneTensors,
    /// The run's models after its last step.
    final_state: Option<Step>,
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
    warnings: Warnings,
    progress: Progress,
    tracer: Option<Tracer>,
}

/// Compares two logs.
pub fn compare_logs(reference: Reader, mut run: Reader, options: Options) -> Comparison {
    let needs_metrics = needs_metrics(&options, &reference) || run.format() == 1;
    if !needs_metrics {
        run.skip_metrics();
    }
    let mut comparison = LiveComparison::reading(reference, run.header(), options, needs_metrics);
    let failure = loop {
        match run.next_step() {
            Ok(Some(step)) if comparison.push(&step) == Progress::Continue => {}
            other => break other.err().map(Failure::from),
        }
    };
    let unseen = run.unseen().to_vec();
    comparison.final_state = run.final_state().cloned();
    if comparison.progress == Progress::Diverged && comparison.tracer.is_some() {
        comparison.trace_the_rest(run);
    }
    comparison.finish(failure, &unseen)
}

/// Between check steps, the metrics are all the norms that a log of format 1 has.
fn needs_metrics(options: &Options, reference: &Reader) -> bool {
    options.trace || reference.format() == 1
}

impl LiveComparison {
    /// Starts a comparison with a run that has this header.
    pub fn new(reference: Reader, run: &Header, options: Options) -> Self {
        let needs_metrics = needs_metrics(&options, &reference);
        Self::reading(reference, run, options, needs_metrics)
    }

    fn reading(mut reference: Reader, run: &Header, options: Options, needs_metrics: bool) -> Self {
        if !needs_metrics {
            reference.skip_metrics();
        }
        let setup = Setup::new(reference.header(), run);
        Self {
            judge_before_range: Some(Judge::new(setup.clone(), options.tolerance)),
            judge: Judge::new(setup, options.tolerance),
            tracer: options.trace.then(Tracer::new),
            coverage: Coverage::new(options.steps, &options.ignore),
            lone: LoneTensors::new(options.allow_rounding, [reference.header().compiled, run.compiled]),
            final_state: None,
            has_newer_kinds: false,
            reference,
            ahead: None,
            reference_failure: None,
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
            progress: Progress::Continue,
        }
    }

    /// Takes the run's next step.
    pub fn push(&mut self, run: &Step) -> Progress {
        let steps = self.options.steps;
        if self.progress != Progress::Continue {
            return self.progress;
        }
        if steps.last.is_none_or(|last| run.number <= last) {
            self.skip_reference_before(run.number);
            match self.ahead.take_if(|reference| reference.number == run.number) {
                Some(reference) => self.compare(&reference, run),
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
    pub fn push_final(&mut self, state: Step) {
        self.final_state = Some(state);
    }

    /// Prepares for a restart that repeats steps. `reference` is the same log, opened again. Findings stay.
    pub fn go_back(&mut self, mut reference: Reader) {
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
        if !was_stopped && !reached_the_end {
            self.skip_reference_before(steps.last.map_or(u64::MAX, |last| last.saturating_add(1)));
        }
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

        let mut gaps = Vec::from_iter(self.splits.map(Gap::Microbatches));
        if !self.splits_without_gradients.is_empty() {
            evidence.gaps.insert(0, Gap::SplitWithoutGradients(self.splits_without_gradients));
        }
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
        Comparison {
            outcome,
            ranks: Some(self.ranks),
            steps_compared: self.steps_compared,
            steps_differing: self.steps_differing,
            identical_steps: self.identical_steps.filter(|&[_, last]| has_result || last == 0),
            metrics: Vec::new(),
            drift,
            differences: self.judge.setup.differences,
            warnings: self.warnings,
            trace: self.tracer.map(|tracer| Box::new(tracer.finish())),
        }
    }

    /// Returns the side that alone has one. The other was then stopped, or has another length, which is a gap itself.
    fn compare_final_states(&mut self) -> Option<Side> {
        match (self.reference.final_state().cloned(), self.final_state.take()) {
            (Some(reference), Some(run)) if reference.number == run.number => self.compare(&reference, &run),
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
            self.coverage.add_lone_step(Side::Run, run.number);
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
    fn skip_reference_before(&mut self, number: u64) {
        while self.ahead.as_ref().is_none_or(|step| step.number < number) {
            if let Some(skipped) = self.ahead.take() {
                if self.options.steps.contains(skipped.number) && !self.is_repeat(skipped.number) {
                    self.coverage.add_lone_step(Side::Reference, skipped.number);
                }
            }
            match self.reference.next_step() {
                Ok(Some(step)) => self.ahead = Some(step),
                Ok(None) => return,
                Err(error) => return self.reference_failure = Some(error.into()),
            }
        }
    }

    /// Draws the steps after the divergence, which change no finding.
    fn trace_the_rest(&mut self, mut run: Reader) {
        let steps = self.options.steps;
        let mut reference = None::<Step>;
        while let Some(run) = run.next_step().ok().flatten().filter(|run| steps.contains(run.number)) {
            while reference.as_ref().is_none_or(|reference| reference.number < run.number) {
                let Ok(next @ Some(_)) = self.reference.next_step() else { return };
                reference = next;
            }
            if let Some(reference) = reference.as_ref().filter(|reference| reference.number == run.number) {
                let (known, _) = self.align(reference, &run);
                let differences = differences::list(&self.alignments[known], reference, &run);
                if let Some(tracer) = &mut self.tracer {
                    tracer.step(reference, &run, &differences, false);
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
        let (known, is_new) = self.align(reference, run);
        let alignment = &self.alignments[known];
        let differences = differences::list(alignment, reference, run);
        if let Some(earlier) = &mut self.judge_before_range {
            return earlier.step(alignment, [reference, run], &differences);
        }
        self.judge.step(alignment, [reference, run], &differences);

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
        if self.is_repeat(run.number) {
            if !differences.is_empty() {
                self.steps_differing = self.steps_differing.max(1);
                let agreed_until =
                    |[first, last]: [u64; 2]| Some([first, last.min(run.number.checked_sub(1)?)]);
                self.identical_steps =
                    self.identical_steps.and_then(agreed_until).filter(|[first, last]| first <= last);
            }
            return;
        }
        // The initial state alone says nothing about training, unless it is all that the user asked for.
        let counts = run.number > 0 || self.options.steps.last == Some(0);
        self.coverage.add_step(run.number, alignment.has_result && counts);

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
        if [reference, run].iter().all(|step| step.loss.is_some_and(|loss| !loss.0.is_finite())) {
            self.warnings.add(run.number, Concern::NonFiniteOnBothSides { metric: None });
        }
        self.steps_compared += u64::from(run.number > 0);
        self.steps_differing += u64::from(!differences.is_empty() || alignment.splits.is_some());
        if self.steps_differing == 0 {
            self.identical_steps.get_or_insert([run.number; 2])[1] = run.number;
        }
    }
}
