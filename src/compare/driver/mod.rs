//! The one loop over steps, for finished logs and live runs alike: pair, rule, explain.

mod by_token;
mod reference;
mod tally;

use super::explain::{Explainer, settings};
use super::judge::Court;
use super::pair::Pairer;
use super::setup::Setup;
use super::tracer::Tracer;
use super::{Comparison, Logs, Options};
use crate::failure::Failure;
use crate::log::{Code, Header, Reader, Step, Unseen};
use crate::verdict::{Concern, Coverage, Finding, Gap, Observed, Outcome, Side, Spans, Verdict, Warnings};
use by_token::ByToken;
use reference::Reference;
use tally::Tally;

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
    options: Options,
    reference: Reference,
    pairer: Pairer,
    court: Court,
    explainer: Explainer,
    by_token: Option<ByToken>,
    tracer: Option<Tracer>,
    coverage: Coverage,
    tally: Tally,
    progress: Progress,
    /// Steps before `--steps` are judged too, since their drift is no fault of the later ones. This is their fault.
    before_range: Option<Finding>,
    is_in_range: bool,
    /// The run's models after its last step.
    final_state: Option<Vec<Step>>,
    /// Each side's microbatches in the first step that they cut differently.
    splits: Option<[u32; 2]>,
    splits_without_gradients: Spans,
    ranks: u32,
    code_of_run: Code,
    warnings: Warnings,
}

/// Compares two logs.
pub fn compare_logs(reference: Reader, run: Reader, options: Options) -> Comparison {
    compare_all(reference.into(), run.into(), options, false)
}

/// With `is_across_layouts`, each side has all its ranks.
pub fn compare_all(reference: Logs, mut run: Logs, options: Options, is_across_layouts: bool) -> Comparison {
    skip_unneeded(&mut run, &options);
    let mut comparison = LiveComparison::reading(reference, run.headers(), options, is_across_layouts);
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

/// The page draws metrics, and the norm before clipping is one.
fn skip_unneeded(logs: &mut Logs, options: &Options) {
    if !(options.trace
        || options.allow_rounding
        || options.tolerance.is_some()
        || logs.header().widening().is_float64())
    {
        logs.skip_metrics();
    }
}

impl LiveComparison {
    /// Starts a comparison with a run that has this header.
    pub fn new(reference: Reader, run: &Header, options: Options) -> Self {
        Self::reading(reference.into(), vec![run.clone()], options, false)
    }

    /// The same for a run that is sharded otherwise, with the headers of all its ranks.
    pub fn across_layouts(reference: Logs, run: Vec<Header>, options: Options) -> Self {
        Self::reading(reference, run, options, true)
    }

    fn reading(mut reference: Logs, headers: Vec<Header>, options: Options, is_across_layouts: bool) -> Self {
        skip_unneeded(&mut reference, &options);
        let (old, new) = (reference.header(), &headers[0]);
        let mismatch = old.widening().require(new.widening()).err().map(anyhow::Error::from);
        let tally = Tally::new([old.sampling(), new.sampling()]);
        let mut coverage = Coverage::new(options.steps, &options.ignore);
        coverage.set_interval(tally.interval());
        Self {
            court: Court::new(Setup::new(old, new, is_across_layouts), &options),
            by_token: ByToken::new([old, new]),
            ranks: new.world_size,
            code_of_run: new.code.clone(),
            pairer: Pairer::new([reference.headers(), headers], &options, is_across_layouts),
            progress: if mismatch.is_some() { Progress::Exhausted } else { Progress::Continue },
            reference: Reference::new(reference, mismatch.map(Failure::from)),
            explainer: Explainer::default(),
            tracer: options.trace.then(Tracer::new),
            coverage,
            tally,
            options,
            before_range: None,
            is_in_range: false,
            final_state: None,
            splits: None,
            splits_without_gradients: Spans::default(),
            warnings: Warnings::default(),
        }
    }

    /// Takes what a recorder has noted, before the step in which it has.
    pub fn see_unseen(&mut self, unseen: &Unseen) {
        self.court.see_unseen(self.tally.latest.map_or(1, |latest| latest.saturating_add(1)), unseen);
    }

    /// Takes the run's next step.
    pub fn push(&mut self, run: &Step) -> Progress {
        self.push_ranks(std::slice::from_ref(run))
    }

    /// The same with the step of each rank.
    pub fn push_ranks(&mut self, ranks: &[Step]) -> Progress {
        let (steps, number) = (self.options.steps, ranks[0].number);
        if self.progress != Progress::Continue {
            return self.progress;
        } else if let Some(by_token) = &mut self.by_token {
            let reference = self.reference.peek();
            if by_token.pool_run(ranks, reference) {
                return self.progress;
            } else if by_token.is_cut_short && reference.is_none() {
                self.progress = Progress::Exhausted;
                return self.progress;
            }
        }
        if steps.last.is_none_or(|last| number <= last) {
            self.skip_reference_before(number, number);
            match self.reference.take_if(|next| next == number) {
                Some(reference) => {
                    self.compare([&reference, ranks]);
                    self.leave_behind(reference);
                }
                None if self.tally.is_repeat(number) => {}
                None => self.take_lone_step(number),
            }
        }
        (self.tally.latest, self.tally.furthest) = (Some(number), self.tally.furthest.max(Some(number)));
        let has_answer = self.is_in_range
            && (self.court.fault().is_some()
                || self.court.has_given_up()
                || (self.options.stop_at_rounding && self.tally.differing > 0));
        if has_answer && !self.options.keep_going {
            self.progress = Progress::Diverged;
        } else if steps.last.is_some_and(|last| number >= last) {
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
        skip_unneeded(&mut reference, &self.options);
        self.reference = Reference::new(reference, self.reference.failure.take());
        if self.progress == Progress::Exhausted && self.reference.failure.is_none() {
            self.progress = Progress::Continue;
        }
    }

    /// Whether the run has taken every training step that is to be compared.
    pub fn is_complete(&mut self) -> bool {
        self.progress == Progress::Exhausted || self.reference.peek().is_none_or(|next| next[0].is_closing())
    }

    /// The divergence so far, within the steps that the user has asked for.
    pub fn fault(&self) -> Option<&Finding> {
        self.court.fault().filter(|_| self.is_in_range)
    }

    /// Ends the comparison because something else has found a fault, which then speaks for the run.
    pub fn stop(&mut self) {
        self.progress = Progress::Diverged;
    }

    /// Gives the verdict. `run_failure` is what kept the run from its proper end.
    pub fn finish(mut self, run_failure: Option<Failure>, run_unseen: &[Unseen]) -> Comparison {
        let (steps, was_stopped) = (self.options.steps, self.progress == Progress::Diverged);
        run_unseen.iter().for_each(|unseen| self.see_unseen(unseen));
        self.judge_pool();
        let has_reached_the_end = steps.last.is_some() && steps.last == self.coverage.last_step();
        // Steps that a restart undid and did not take again are missing from the run.
        self.tally.furthest = self.tally.latest;
        if !was_stopped && !has_reached_the_end {
            let end = steps.last.map_or(u64::MAX, |last| last.saturating_add(1));
            self.skip_reference_before(end, self.tally.latest.unwrap_or(0));
        }
        let unseen: Vec<_> =
            self.reference.logs.unseen().into_iter().chain(run_unseen.iter().cloned()).collect();
        unseen.iter().for_each(|unseen| self.see_unseen(unseen));
        self.enter_range();
        self.explain_start();
        let is_to_the_end = !was_stopped && steps.last.is_none() && !self.options.only_parameters;
        let lone_final_state = is_to_the_end.then(|| self.compare_final_states()).flatten();

        let remarks = self.pairer.finish();
        let mut comparison = Comparison {
            ranks: Some(self.ranks),
            pairing: remarks.pairs,
            has_same_samples: remarks.has_same_samples,
            may_be_other_masks: self.explainer.may_be_other_masks,
            warnings: self.warnings,
            trace: self.tracer.map(|tracer| Box::new(tracer.finish())),
            ..Comparison::empty()
        };
        self.tally.report(&mut comparison, self.coverage.has_result() || was_stopped);
        let mut evidence = self.coverage.of_steps();
        evidence.failure = self.reference.failure.or(run_failure);
        if !self.splits_without_gradients.is_empty() {
            evidence.gaps.insert(0, Gap::SplitWithoutGradients(self.splits_without_gradients));
        }
        evidence.gaps.extend(self.by_token.into_iter().flat_map(|own| own.report(&mut comparison)));
        let has_given_up = self.court.has_given_up();
        self.court.conclude(&mut evidence, &mut comparison);
        if was_stopped {
            // The steps after the stop are missing by design, so one gap stands for all that follow from it.
            evidence.gaps.retain(|gap| !matches!(gap, Gap::RangeNotCovered { .. } | Gap::OnlyInitialState));
            if !matches!(evidence.observed, Observed::Fault(_)) && !has_given_up {
                evidence.gaps.push(Gap::StoppedForAnother);
            }
        }
        evidence.gaps.extend(self.tally.gaps());
        comparison.outcome = Outcome::of(evidence);
        let splits = self.splits.filter(|_| comparison.tokens.is_none());
        let of_steps = splits.map(Gap::Microbatches).into_iter().chain(lone_final_state);
        comparison
            .outcome
            .add_gaps(remarks.gaps.into_iter().chain(of_steps).chain(unseen.into_iter().map(Gap::Unseen)));
        let (code, is_fault) = (&self.reference.logs.header().code, comparison.outcome.is(Verdict::Diverged));
        if let Some(finding) = comparison.outcome.finding_mut().filter(|_| is_fault) {
            settings::explain(finding, [code, &self.code_of_run]);
        }
        comparison.outcome.name_class(&self.code_of_run);
        comparison
    }

    /// Takes one step that both sides have, from each of their ranks.
    fn compare(&mut self, steps: [&[Step]; 2]) {
        let firsts @ [_, run] = steps.map(|ranks| &ranks[0]);
        let is_in_range = self.options.steps.contains(run.number);
        if firsts.iter().any(|step| step.is_left_out()) || (self.is_in_range && !is_in_range) {
            return;
        } else if is_in_range {
            self.enter_range();
        }
        self.reference.logs.unseen().iter().for_each(|unseen| self.see_unseen(unseen));
        let mut unlisted = (!is_in_range).then(|| Coverage::new(self.options.steps, &self.options.ignore));
        let mut step = match self.pairer.pair(steps, unlisted.as_mut().unwrap_or(&mut self.coverage)) {
            Ok(step) => step,
            Err(error) => {
                (self.reference.failure, self.progress) =
                    (Some(anyhow::Error::from(error).into()), Progress::Exhausted);
                return;
            }
        };
        let (was_sound, first_left_out) = (self.court.fault().is_none(), self.tally.advance(run.number));
        self.explainer.see_both(firsts);
        self.court.setup.see_flags(firsts);
        if let Some(by_token) = self.by_token.as_mut().filter(|_| was_sound) {
            by_token.examine(&mut step, &self.court, &self.options);
        }
        self.court.rule(&step, first_left_out);
        if !is_in_range {
            return;
        }
        if was_sound
            && !self.tally.is_light()
            && let Some(finding) = self.explainer.explain(&self.court, &step, &mut self.warnings)
        {
            self.court.restate(finding);
        }
        if run.is_final() {
            return;
        }

        self.splits = self.splits.or(step.splits);
        if step.splits.is_some() && !step.has_result {
            self.splits_without_gradients.add(run.number);
        }
        if !self.tally.is_repeat(run.number) {
            // The initial state alone says nothing about training, unless it is all that the user asked for.
            self.coverage.add_step(
                run.number,
                step.has_result && (run.number > 0 || self.options.steps.last == Some(0)),
            );
            if firsts.iter().all(|step| step.loss.is_some_and(|loss| !loss.0.is_finite())) {
                self.warnings.add(run.number, Concern::NonFiniteOnBothSides { metric: None });
            }
            if let Some(tracer) = self.tracer.as_mut().filter(|_| !self.tally.is_light()) {
                let is_named = self.court.fault().is_some_and(|first| first.location.step == run.number);
                tracer.step(&step, is_named, self.court.gradient_limit().filter(|_| was_sound));
            }
        }
        self.tally.count(run.number, step.differs() || step.splits.is_some());
    }

    /// Reads the rest of the reference, if the calls of an inference have ceased to line up.
    fn judge_pool(&mut self) {
        let Some(mut by_token) = self.by_token.take_if(|own| own.is_pooled()) else { return };
        self.enter_range();
        let mut count = 0;
        while let Some(ranks) = self.reference.take_if(|_| true) {
            let number = ranks[0].number;
            if self.options.steps.contains(number) {
                by_token.pool(Side::Reference, &ranks);
                ByToken::list_added(&ranks[0], &mut self.coverage);
                self.coverage.add_step(number, true);
                self.tally.count(number, true);
                count += 1;
            }
        }
        self.reference.logs.unseen().iter().for_each(|unseen| self.see_unseen(unseen));
        by_token.judge_pool(count, &mut self.court, &self.options);
        self.by_token = Some(by_token);
    }

    fn enter_range(&mut self) {
        if !std::mem::replace(&mut self.is_in_range, true) {
            self.before_range = self.court.fault().cloned();
            self.court.begin_range();
            self.pairer.look_anew();
        }
    }

    /// If only one side has one, the other was stopped or has another length, which is a gap itself.
    fn compare_final_states(&mut self) -> Option<Gap> {
        match (self.reference.logs.final_states(), self.final_state.take()) {
            (Some(reference), Some(run)) if reference[0].number == run[0].number => {
                self.compare([&reference, &run])
            }
            (None, Some(_)) => return Some(Gap::FinalStateOnlyIn(Side::Run)),
            (Some(_), None) => return Some(Gap::FinalStateOnlyIn(Side::Reference)),
            _ => {}
        }
        None
    }

    /// Takes a step of the run that the reference lacks.
    fn take_lone_step(&mut self, number: u64) {
        let has_reference_ended = self.reference.next_number().is_none();
        if has_reference_ended && self.reference.failure.is_some() {
            self.progress = Progress::Exhausted;
        } else if self.options.steps.contains(number)
            && (has_reference_ended || !self.tally.leaves_out(Side::Reference, number))
        {
            self.coverage.add_lone_step(Side::Run, number);
            if has_reference_ended {
                self.coverage.lone_steps_go_on(Side::Run);
                self.progress = Progress::Exhausted;
            }
        }
    }

    /// A step that the run has left out on purpose is not missing, up to the step that it has `reached`.
    fn skip_reference_before(&mut self, number: u64, reached: u64) {
        while let Some(ranks) = self.reference.take_if(|next| next < number) {
            let skipped = ranks[0].number;
            let is_on_purpose = skipped <= reached && self.tally.leaves_out(Side::Run, skipped);
            if self.options.steps.contains(skipped) && !self.tally.is_repeat(skipped) && !is_on_purpose {
                self.coverage.add_lone_step(Side::Reference, skipped);
            }
            self.leave_behind(ranks);
        }
    }

    /// Only tensors that are paired by name can be held to a resume.
    fn leave_behind(&mut self, mut ranks: Vec<Step>) {
        self.by_token.iter_mut().for_each(|own| own.pool(Side::Reference, &ranks));
        if self.pairer.goes_by_names() {
            ranks.pop().into_iter().for_each(|step| self.explainer.see_reference(step));
        }
    }

    /// A run whose step 0 differs may be a resume that has lost its count, and so does not even reach `--steps`.
    fn explain_start(&mut self) {
        let Some(first) = self.court.fault().cloned().or(self.before_range.clone()) else { return };
        let failure = self.reference.failure.clone();
        while self.explainer.wants_reference()
            && let Some(ranks) = self.reference.take_if(|_| true)
        {
            self.leave_behind(ranks);
        }
        self.reference.failure = failure;
        self.explainer.explain_start(&first).into_iter().for_each(|finding| self.court.restate(finding));
    }

    /// Draws the steps after the divergence, which change no finding.
    fn trace_the_rest(&mut self, mut run: Logs) {
        self.explain_start();
        let (steps, failure) = (self.options.steps, self.reference.failure.clone());
        let mut unlisted = Coverage::new(steps, &self.options.ignore);
        while let Some(ranks) = run
            .next_steps()
            .ok()
            .flatten()
            .filter(|ranks| steps.contains(ranks[0].number) && !self.tally.is_light())
        {
            while self.reference.take_if(|next| next < ranks[0].number).is_some() {}
            if let Some(reference) = self.reference.take_if(|next| next == ranks[0].number)
                && let Some((tracer, step)) =
                    self.tracer.as_mut().zip(self.pairer.pair([&reference, &ranks], &mut unlisted).ok())
            {
                tracer.step(&step, false, None);
            }
        }
        self.reference.failure = failure;
    }
}
