//! Trains a built-in model on libtorch, strictly. No other module sees `tch`.

mod config;
mod data;
mod ddp;
mod faults;
mod judges;
mod libtorch;
mod losses;
mod memory;
mod models;
mod optimizer;
mod probe;
mod random;
mod resume;
mod runtime;
mod steps;
mod trainer;

use std::cell::Cell;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};

pub use config::{Action, Config, OptimizerKind, Precision, Weighting};
pub use data::export_batch;
pub use ddp::{Backend, Ddp};
pub use faults::Fault;
pub use judges::excuse_steps_after_duration;
pub use libtorch::cuda::expected_gpus;
pub use libtorch::group::Seat;
pub use models::{Description, preset_names, set_model_option};
pub use resume::{Resume, Saving};
pub use runtime::{DeviceName, can_be_portable};

use crate::log::{Header, Settings, Step, to_settings};
use crate::record::precision::Operator;
use crate::session::{Plan, Run, Twin};
use ddp::Team;
use judges::Judges;
use libtorch::cuda::Gpu;
use memory::Estimate;
use models::Architecture;
use trainer::Trainer;

/// A run's settings, and what is done to it and with it that no replay repeats.
pub struct Job {
    pub config: Config,
    pub faults: Vec<Fault>,
    pub resume: Option<Resume>,
    pub saving: Option<Saving>,
    /// Leave the host's name and the timings out of the log.
    pub anonymous: bool,
    /// Off only to measure what recording costs.
    pub records: bool,
    pub twin: Option<Twin>,
    /// It is there if the configuration asks for DDP.
    pub seat: Option<Seat>,
}

/// What a process knows when its training has ended.
pub enum Ended {
    Judged(Box<Run>),
    /// Rank 0 has the result, and has told this rank only the exit code.
    Told(u8),
}

/// Trains, and hands each step to the plan. An error from `after_step` ends the run.
///
/// libtorch's settings hold for a whole process, so a process trains once.
pub fn train(mut job: Job, plan: &Plan, after_step: impl FnMut(&Step) -> Result<()>) -> Result<Ended> {
    let (config, taken) = (&mut job.config, job.resume.as_ref().map_or(0, |resume| resume.step));
    ensure!(
        taken < config.num_steps.get(),
        "the checkpoint has taken {taken} steps already; ask for more with --num-steps"
    );
    ensure!(
        job.saving.is_none() || config.model_action == Action::Train,
        "inference changes nothing, so there is no checkpoint to save"
    );
    let architecture;
    (architecture, config.model_config) = models::architecture(&config.model_config)?;
    let machine = runtime::start(config, architecture.operators())?;
    let team =
        job.seat.as_ref().zip(config.ddp).map(|(seat, ddp)| Team::join(seat, ddp.backend)).transpose()?;

    let outcome = take_steps(job, &*architecture, machine, team.as_ref(), plan, after_step);
    let run = outcome.map_err(|error| match &team {
        Some(team) => team.settle(Some(error)).unwrap_or_else(|| anyhow!("another rank has failed")),
        None => error,
    })?;
    let exit_code = run.as_ref().map(|run| run.judgement.outcome().exit_code());
    let told = team.context("no rank has a result").and_then(|team| team.part(exit_code.unwrap_or_default()));
    run.map_or_else(|| told.map(Ended::Told), |run| Ok(Ended::Judged(run.into())))
}

/// A rank above 0 returns no run.
fn take_steps(
    Job { config, faults, resume, saving, anonymous, records, twin, .. }: Job,
    architecture: &dyn Architecture,
    (environment, gpu): (Settings, Option<Gpu>),
    team: Option<&Team>,
    plan: &Plan,
    mut after_step: impl FnMut(&Step) -> Result<()>,
) -> Result<Option<Run>> {
    let (first, last) = (resume.as_ref().map_or(1, |resume| resume.step + 1), config.num_steps.get());
    Estimate::new(&config, architecture)?.require(&config.model, gpu.as_ref())?;

    let injected = faults.iter().map(Fault::to_string).collect();
    let last_compared = last.min(plan.options.steps.last.unwrap_or(last));
    let started = Trainer::new(config, architecture, resume.as_ref(), faults, last_compared, records);
    let (mut trainer, initial) = started.map_err(without_backtrace)?;
    team.map(|team| team.require_same(&trainer.config, first)).transpose()?;
    trainer.team = team;
    twin.map(|twin| trainer.perturb(twin)).transpose().map_err(without_backtrace)?;
    // The log is created only once a step has worked, so that a failed start leaves nothing behind.
    let first_step = trainer.first_step(first).map_err(without_backtrace)?;

    let config = &trainer.config;
    let mut header = Header::new("train", to_settings(config)?, environment);
    header.repeatable = config.determinism || gpu.is_none();
    (header.has_discrete_choices, header.injected) = (architecture.has_discrete_choices(), injected);
    header.has_routers = architecture.has_routers();
    header.recurrent = architecture.operators().contains(&Operator::Rnn);
    header.host.take_if(|_| anonymous);
    let mut judges = Judges::start(team, plan, header, &config.recording)?;

    let may_stop = plan.may_stop() || team.is_some();
    let (began, duration) =
        (Instant::now(), config.duration.map(|seconds| Duration::from_secs(seconds.get())));
    // The step that begins once the time is up is the last.
    let last = Cell::new(last);
    let is_saved = |number: u64| {
        let is_due =
            |saving: &Saving| number == last.get() || saving.every.is_some_and(|every| number % every == 0);
        saving.as_ref().is_some_and(is_due)
    };
    let mut hand_over = |trainer: &Trainer, mut step: Step| -> Result<bool> {
        let (number, milliseconds) = (step.number, step.milliseconds);
        step.milliseconds.take_if(|_| anonymous);
        let goes_on = judges.push(&step)?;
        // A state that has diverged must not replace a good checkpoint.
        if let Some(Saving { path, .. }) = saving.as_ref().filter(|_| number > 0 && !judges.has_diverged())
            && (is_saved(number) || !goes_on)
        {
            trainer.save(path, number)?;
        }
        after_step(&Step { milliseconds, ..step })?;
        Ok(goes_on)
    };
    let run = || {
        for step in resume.is_none().then_some(initial).into_iter().chain([first_step]) {
            if !hand_over(&trainer, step)? {
                return Ok(());
            }
        }
        for number in (first..).skip(1).take_while(|&number| number <= last.get()) {
            if duration.map(|duration| is_time_up(began.elapsed() >= duration, team)).transpose()?
                == Some(true)
            {
                last.set(number);
            }
            let taken = trainer.step(number);
            // Otherwise the next step begins while a GPU is still working on this one.
            let must_wait = may_stop || number == last.get() || is_saved(number) || taken.is_err();
            while let Some(step) = trainer.next_arrived(must_wait).map_err(without_backtrace)? {
                if !hand_over(&trainer, step)? {
                    return Ok(());
                }
            }
            taken.map_err(without_backtrace)?;
        }
        trainer.check_all_struck()
    };
    let mut failure = run().err();
    if let Some(team) = team {
        failure = team.settle(failure);
        // Rank 0 reports a failure for all that it can still reach.
        if let Some(error) = failure.take_if(|_| team.rank > 0 && team.is_broken()) {
            return Err(error);
        }
    }
    let mut run = judges.finish(failure.map(Into::into));
    if let Some(run) = &mut run {
        run.facts.warnings = trainer.warnings();
        excuse_steps_after_duration(run, &trainer.config, plan);
    }
    Ok(run)
}

/// The clock of rank 0 decides for all.
fn is_time_up(by_own_clock: bool, team: Option<&Team>) -> Result<bool> {
    team.map_or(Ok(by_own_clock), |team| Ok(team.meet(by_own_clock.into())?[0] != 0))
}

/// Roughly how many bytes of memory a run on the CPU needs.
pub fn memory_needed(config: &Config) -> Result<f64> {
    let estimate = Estimate::new(config, &*models::architecture(&config.model_config)?.0)?;
    Ok(estimate.device + estimate.host)
}

/// libtorch appends dozens of C++ frames to its messages.
fn without_backtrace(error: anyhow::Error) -> anyhow::Error {
    let message = format!("{error:#}");
    let message = message.split("\nException raised from").next().unwrap_or_default();
    let is_out_of_memory = message.contains("out of memory") || message.contains("can't allocate memory");
    anyhow!("{message}{}", if is_out_of_memory { "; lower --batch-size or --seq-len" } else { "" })
}
