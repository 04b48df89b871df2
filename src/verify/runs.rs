//! Makes the runs that a verification needs, and no more.

use std::ffi::OsString;
use std::num::NonZeroU64;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};

use super::{Checkout, Logs, Verification, compare_real};
use crate::compare::{Comparison, Options};
use crate::failure::Failure;
use crate::launch::{self, Config, LaunchError, Probing, StepOn};
use crate::log::{Phase, Reader, Widening, Width};
use crate::session::Plan;
use crate::verdict::{Detail, Location, Verdict};

pub struct Command<'a> {
    /// Such as "the old command".
    pub label: &'static str,
    pub words: Vec<OsString>,
    /// The earlier commit that it runs in, if it does.
    pub checkout: Option<&'a Checkout>,
}

pub struct Runs<'a> {
    /// The settings of a real run.
    config: Config,
    options: Options,
    fixed_dropout: bool,
    folder: &'a Path,
    progress: &'a dyn Fn(&str),
    count: u32,
    has_tried_tokens: bool,
    /// The step that the first run has begun with.
    start: Option<u64>,
    /// The log of the new command that later runs are best held to.
    pub golden: Option<PathBuf>,
}

/// Why the commands cannot be verified. Each message names the cause, and then the remedy.
#[derive(Debug, thiserror::Error)]
enum RunError {
    #[error(
        "{0} has resumed from the checkpoint of an earlier run; have it start afresh, or save into a new folder each time"
    )]
    Resumed(&'static str),
    #[error(
        "{0} starts from other weights when it runs again; if it loads what an earlier run has saved, have it start afresh, \
         and else seed the generator that it makes for itself"
    )]
    OtherStart(&'static str),
    #[error(
        "{label} is not repeatable: two runs of it part at step {step}, in {tensor}; samerun bisect finds the line"
    )]
    NotRepeatable { label: &'static str, step: u64, tensor: String },
}

impl<'a> Runs<'a> {
    /// The logs go into `folder`.
    pub fn new(
        mut config: Config,
        options: Options,
        fixed_dropout: bool,
        folder: &'a Path,
        progress: &'a dyn Fn(&str),
    ) -> Self {
        config.recording.check_frequency = NonZeroU64::MIN;
        Self {
            config,
            options,
            fixed_dropout,
            folder,
            progress,
            count: 0,
            has_tried_tokens: false,
            start: None,
            golden: None,
        }
    }

    pub fn verify_one(&mut self, command: &Command) -> Result<Verification> {
        (self.progress)("The command runs twice: in float64, and then as it is.");
        let mut truth = self.widened(command, false)?;
        if truth.as_ref().is_err_and(|failure| self.turn_to_inference(failure.downcast_ref())) {
            truth = self.widened(command, false)?;
        }
        let logs = Logs { real: self.run(command, Widening::default())?, widened: truth.clone(), truth };
        self.golden = logs.truth.clone().ok();
        Ok(Verification::of_one(&logs, &self.options))
    }

    /// A widened run may save float64 files, so the real runs come again after them. That also shows whether they repeat.
    pub fn verify_two(&mut self, commands: [&Command; 2]) -> Result<Verification> {
        let more = if self.fixed_dropout { "twice" } else { "once" };
        (self.progress)(&format!(
            "Each command runs once. If their bits differ, each runs {more} in float64, and then unchanged, to leave its true files."
        ));
        let (mut firsts, mut bits) = match self.run_both(commands) {
            Err(error) if self.turn_to_inference(error.downcast_ref()) => self.run_both(commands)?,
            both => both?,
        };
        if bits.first_difference().is_some_and(may_be_rearranged) {
            (firsts, bits) = self.run_by_token(commands)?.unwrap_or((firsts, bits));
        }
        let verification = self.answer(commands, &firsts, bits)?;
        // Other weights in the real runs hide that their inputs differ too.
        let first = verification.mathematics.as_ref().and_then(Comparison::first_difference);
        match first
            .filter(|first| may_be_rearranged(first))
            .map(|_| self.run_by_token(commands))
            .transpose()?
            .flatten()
        {
            Some((firsts, bits)) => self.answer(commands, &firsts, bits),
            None => Ok(verification),
        }
    }

    pub fn is_inference(&self) -> bool {
        self.config.step_on == StepOn::Forward
    }

    /// `None` if the commands have no tokens, or if this has been tried.
    fn run_by_token(&mut self, commands: [&Command; 2]) -> Result<Option<([PathBuf; 2], Comparison)>> {
        if std::mem::replace(&mut self.has_tried_tokens, true) {
            return Ok(None);
        }
        (self.progress)("The inputs differ, so both run again to be compared token by token.");
        let plain = self.config.clone();
        self.config.by_token = true;
        // The two may need other numbers of calls for the same tokens.
        self.config.num_steps = plain.num_steps.filter(|_| plain.step_on != StepOn::Forward);
        match self.run_both(commands) {
            Err(error) if !error.downcast_ref().is_some_and(LaunchError::is_interruption) => {
                (self.progress)(&format!("They cannot be: {error:#}"));
                self.config = plain;
                Ok(None)
            }
            both => both.map(Some),
        }
    }

    /// Takes the first real runs, and their comparison.
    fn answer(
        &mut self,
        commands: [&Command; 2],
        firsts: &[PathBuf; 2],
        bits: Comparison,
    ) -> Result<Verification> {
        if bits.first_difference().is_none() {
            self.golden = Some(firsts[1].clone());
            return Ok(Verification::of_bits(bits));
        }
        let logs = self.widen_and_repeat(commands).map_err(|error| {
            anyhow!("{error:#}. The files that the commands have saved may now hold float64")
        })?;
        for ((command, first), again) in commands.into_iter().zip(firsts).zip(&logs) {
            self.check_repeat(command, first, &again.real)?;
        }
        self.golden = Some(logs[1].widened.clone().unwrap_or_else(|_| logs[1].real.clone()));
        Verification::of_two([&logs[0], &logs[1]], &self.options)
    }

    fn run_both(&mut self, [old, new]: [&Command; 2]) -> Result<([PathBuf; 2], Comparison)> {
        let logs = [self.run(old, Widening::default())?, self.run(new, Widening::default())?];
        let bits = compare_real(&logs[0], &logs[1], &self.options)?;
        Ok((logs, bits))
    }

    /// Returns whether the `error` says that the first command trains nothing, so that it should run again.
    fn turn_to_inference(&mut self, error: Option<&LaunchError>) -> bool {
        let is_inference = self.count == 1 && error == Some(&LaunchError::NeverStepped(StepOn::Optimizer));
        if is_inference {
            (self.progress)(
                "It takes no optimizer step, so each call of its model counts as a step. If it updates its weights by hand, pass --step-on backward.",
            );
            self.config.step_on = StepOn::Forward;
        }
        is_inference
    }

    fn widen_and_repeat(&mut self, commands: [&Command; 2]) -> Result<Vec<Logs>> {
        let mut wide = Vec::new();
        for command in commands {
            let truth = self.widened(command, false)?;
            wide.push((if self.fixed_dropout { self.widened(command, true)? } else { truth.clone() }, truth));
        }
        let repeat = |(command, (widened, truth))| {
            Ok(Logs { real: self.run(command, Widening::default())?, widened, truth })
        };
        commands.into_iter().zip(wide).map(repeat).collect()
    }

    /// The inner error says why the command cannot run widened, which leaves the other questions to be answered.
    fn widened(&mut self, command: &Command, fixed_dropout: bool) -> Result<Result<PathBuf, Failure>> {
        match self.run(command, Widening { widen: Some(Width::Float64), fixed_dropout }) {
            Err(error)
                if error.is::<RunError>()
                    || error.downcast_ref().is_some_and(LaunchError::is_interruption) =>
            {
                Err(error)
            }
            log => Ok(log.map_err(Failure::from)),
        }
    }

    fn run(&mut self, command: &Command, widening: Widening) -> Result<PathBuf> {
        self.count += 1;
        let way = if widening.widen.is_some() { " in float64" } else { "" };
        (self.progress)(&format!("Run {}: {}{way}", self.count, command.label));
        let name = format!("{}-{}{way}.jsonl", self.count, command.label.trim_start_matches("the "));
        let log = self.folder.join(name.replace(' ', "-"));
        let plan = Plan { generate: Some(log.clone()), ..Plan::default() };
        let record = || {
            let run = launch::record(
                &command.words,
                &Config { widening, ..self.config.clone() },
                &Probing::default(),
                &plan,
            )?;
            match &run.judgement.outcome().evidence().failure {
                Some(failure) => Err(failure
                    .downcast_ref::<LaunchError>()
                    .map_or_else(|| anyhow!("{failure}"), |own| own.clone().into())),
                None => Ok(()),
            }
        };
        record().with_context(|| format!("{} has failed{way}", command.label))?;

        let mut reader = Reader::open(&log)?;
        command.checkout.map(|checkout| checkout.check_imports(reader.header())).transpose()?;
        let start = reader.next_step()?.map_or(0, |step| step.number);
        ensure!(*self.start.get_or_insert(start) == start, RunError::Resumed(command.label));
        Ok(log)
    }

    /// A GPU's kernels may round otherwise each time, which the three questions bear.
    fn check_repeat(&self, command: &Command, first: &Path, again: &Path) -> Result<()> {
        let repeat = compare_real(first, again, &self.options)?;
        let (label, is_fault) = (command.label, repeat.outcome.is(Verdict::Diverged));
        match repeat.first_difference() {
            Some(first) if first.phase == Some(Phase::Init) => Err(RunError::OtherStart(label).into()),
            Some(first) if is_fault => {
                let tensor = first.tensor.clone().unwrap_or_default();
                Err(RunError::NotRepeatable { label, step: first.step, tensor }.into())
            }
            _ => Ok(()),
        }
    }
}

/// Whether the first difference is in ids, masks or positions, or in the shape of an input.
fn may_be_rearranged(first: &Location) -> bool {
    first.phase == Some(Phase::Data) && !matches!(&first.detail, Detail::Values(change) if change.is_float)
}
