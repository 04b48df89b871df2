//! Records in, findings out. A comparison holds one step of each side at a time.

mod align;
mod cause;
mod coverage;
mod describe;
mod differences;
mod element;
mod files;
mod findings;
mod judge;
mod limits;
mod options;
mod ranks;
mod scalars;
mod setup;
#[cfg(test)]
mod tests;
mod tracer;

use std::collections::VecDeque;

use anyhow::{Error, Result};

pub use files::compare_files;
pub use findings::{Cause, CauseKind, Drift, Findings, Location, Scope, SettingDifference, Verdict, Warning};
pub use limits::rounding_limit;
pub use options::{MetricPair, Options, StepRange, Tolerance};
pub use ranks::{check_replicas, compare_sets, merge};
pub use scalars::{SCALARS_ONLY, compare_scalars};
pub use setup::list_differences;

use crate::log::{Header, Reader, Step};
use align::Alignment;
use coverage::Coverage;
use judge::Judge;
use setup::Setup;
use tracer::Tracer;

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

/// Compares the steps of a run, as they come, with a reference log.
pub struct Comparison {
    reference: Reader,
    /// A step of the reference that the run has not reached.
    ahead: Option<Step>,
    reference_error: Option<Error>,
    options: Options,
    alignments: VecDeque<Alignment>,
    judge: Judge,
    /// Follows the steps before `--steps`, whose drift is no fault of the steps after them.
    prelude: Option<Judge>,
    coverage: Coverage,
    findings: Findings,
    progress: Progress,
    tracer: Option<Tracer>,
}

/// Compares two logs.
pub fn compare_logs(reference: Reader, mut run: Reader, options: Options) -> Findings {
    if !options.trace {
        run.skip_metrics();
    }
    let mut comparison = Comparison::new(reference, run.header(), options);
    let ending = loop {
        match run.next_step() {
            Ok(Some(step)) if comparison.push(&step) == Progress::Continue => {}
            other => break other.map(drop),
        }
    };
    let notes = run.notes().to_vec();
    if comparison.progress == Progress::Diverged && comparison.tracer.is_some() {
        comparison.trace_the_rest(run);
    }
    comparison.finish(ending, &notes)
}

impl Comparison {
    /// Starts a comparison with a run that has this header.
    pub fn new(mut reference: Reader, run: &Header, options: Options) -> Self {
        if !options.trace {
            reference.skip_metrics();
        }
        let setup = Setup::new(reference.header(), run);
        Self {
            prelude: Some(Judge::new(setup.clone(), options.tolerance)),
            judge: Judge::new(setup, options.tolerance),
            tracer: options.trace.then(Tracer::new),
            reference,
            ahead: None,
            reference_error: None,
            options,
            alignments: VecDeque::new(),
            coverage: Coverage::default(),
            findings: Findings { ranks: Some(run.world_size), ..Findings::default() },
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
                None if self.ahead.is_none() && self.reference_error.is_some() => {
                    self.progress = Progress::Exhausted
                }
                None if !steps.contains(run.number) => {}
                None if self.ahead.is_some() => self.coverage.extra_steps.add(run.number),
                None => {
                    self.coverage.extra_steps.add(run.number);
                    self.coverage.extra_steps.goes_on = true;
                    self.progress = Progress::Exhausted;
                }
            }
        }
        let has_answer = self.judge.divergence.is_some()
            || (self.options.stop_at_rounding && self.findings.steps_differing > 0);
        if has_answer && !self.options.keep_going {
            self.progress = Progress::Diverged;
        } else if steps.last.is_some_and(|last| run.number >= last) {
            self.progress = Progress::Exhausted;
        }
        self.progress
    }

    /// Ends the comparison because another rank diverged, whose findings then speak for the run.
    pub fn stop(&mut self) {
        self.progress = Progress::Diverged;
    }

    /// Gives the verdict. `run_ending` says whether the run came to its proper end.
    pub fn finish(mut self, run_ending: Result<()>, run_notes: &[String]) -> Findings {
        let steps = self.options.steps;
        let reached_the_end =
            steps.last.is_some() && steps.last == self.coverage.compared.map(|[_, last]| last);
        if self.progress != Progress::Diverged && !reached_the_end {
            self.skip_reference_before(steps.last.map_or(u64::MAX, |last| last.saturating_add(1)));
        }
        let broke_off = self.reference_error.or(run_ending.err()).map(|error| format!("{error:#}"));
        let mut findings = self.findings;
        let unsized_state = self.judge.unsized_state.map(|step| {
            format!(
                "at step {step}, what --ignore leaves out hides how far the rest differs; \
                 make both logs with --check-frequency 1"
            )
        });
        let gap = || {
            self.coverage
                .gap(steps)
                .or(unsized_state)
                .filter(|_| self.judge.divergence.is_none() && self.progress != Progress::Diverged)
        };
        findings.error = broke_off.or_else(gap);
        findings.identical_steps.take_if(|_| !self.coverage.compared_a_result);
        findings.not_compared = self.coverage.not_compared(&self.options);
        for note in self.reference.notes().iter().chain(run_notes) {
            if !findings.not_compared.contains(note) {
                findings.not_compared.push(note.clone());
            }
        }

        let (drift, rounding_cause) = self.judge.rounding().unzip();
        if self.judge.has_unsized_activations {
            findings.not_compared.push("the size of changes to activations between check steps".into());
        }
        findings.not_compared.extend(drift.as_ref().and_then(|drift| drift.too_large_from).map(|step| {
            format!("all but gross faults from step {step} on: the drift is too large to tell a bug from it")
        }));
        findings.verdict = match (&self.judge.divergence, &drift, &findings.error) {
            (Some(_), _, _) => Verdict::Diverged,
            (None, Some(_), None) if self.options.tolerance.is_some() => Verdict::WithinTolerance,
            (None, Some(_), Some(_)) if self.options.tolerance.is_some() => Verdict::Incomplete,
            (None, Some(_), error) if error.is_none() || !self.options.allow_rounding => Verdict::Rounding,
            (None, None, None) => Verdict::Identical,
            _ => Verdict::Incomplete,
        };
        findings.passed = matches!(findings.verdict, Verdict::Identical | Verdict::WithinTolerance)
            || (findings.verdict == Verdict::Rounding && self.options.allow_rounding);
        let onset = drift
            .as_ref()
            .map(|drift| drift.onset.clone())
            .zip(rounding_cause)
            .filter(|_| self.options.tolerance.is_none());
        (findings.first, findings.cause) = self.judge.divergence.or(onset).unzip();
        findings.drift = drift;
        findings.trace = self.tracer.map(|tracer| Box::new(tracer.finish()));
        findings.differences = self.judge.setup.differences;
        findings
    }

    /// Reads on until `ahead` holds step `number` or a later one, or the reference ends.
    fn skip_reference_before(&mut self, number: u64) {
        while self.ahead.as_ref().is_none_or(|step| step.number < number) {
            if let Some(skipped) = self.ahead.take() {
                self.judge.limits.after_step(&skipped);
                if self.options.steps.contains(skipped.number) {
                    self.coverage.missing_steps.add(skipped.number);
                }
            }
            match self.reference.next_step() {
                Ok(Some(step)) => self.ahead = Some(step),
                Ok(None) => return,
                Err(error) => return self.reference_error = Some(error),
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
                self.tracer.iter_mut().for_each(|tracer| tracer.step(reference, &run, &differences, false));
            }
        }
    }

    /// The index of these steps' alignment, and whether it is new.
    fn align(&mut self, reference: &Step, run: &Step) -> (usize, bool) {
        let is_split = !self.options.only_parameters && reference.is_split_unlike(run);
        let is_theirs = |alignment: &Alignment| alignment.is_for(&reference.layout, &run.layout, is_split);
        if let Some(known) = self.alignments.iter().position(is_theirs) {
            return (known, false);
        }
        self.alignments.push_front(Alignment::new(&reference.layout, &run.layout, is_split, &self.options));
        self.alignments.truncate(RECENT_ALIGNMENTS);
        (0, true)
    }

    fn compare(&mut self, reference: &Step, run: &Step) {
        let is_prelude = !self.options.steps.contains(run.number);
        if !is_prelude && let Some(prelude) = self.prelude.take() {
            self.alignments.clear();
            if prelude.divergence.is_none() {
                self.judge.limits.inherit(&prelude.limits);
            }
        }
        let (known, is_new) = self.align(reference, run);
        let alignment = &self.alignments[known];
        if is_new && !is_prelude {
            self.coverage.add_alignment(alignment, reference, run);
        }
        let differences = differences::list(alignment, reference, run);
        self.prelude.as_mut().unwrap_or(&mut self.judge).step(alignment, reference, &differences);
        self.prelude.iter_mut().chain([&mut self.judge]).for_each(|judge| judge.limits.after_step(reference));
        if is_prelude {
            return;
        }

        let is_onset = self.judge.divergence.as_ref().is_some_and(|(first, _)| first.step == run.number);
        self.tracer.iter_mut().for_each(|tracer| tracer.step(reference, run, &differences, is_onset));
        if [reference, run].iter().all(|step| step.loss.is_some_and(|loss| !loss.0.is_finite())) {
            Warning::non_finite_on_both_sides(&mut self.findings.warnings, run.number, "the loss");
        }
        let extend = |span: &mut Option<[u64; 2]>| span.get_or_insert([run.number; 2])[1] = run.number;
        extend(&mut self.coverage.compared);
        self.findings.steps_compared += u64::from(run.number > 0);
        self.findings.steps_differing += u64::from(!differences.is_empty() || alignment.splits.is_some());
        if self.findings.steps_differing == 0 {
            extend(&mut self.findings.identical_steps);
        }
    }
}
