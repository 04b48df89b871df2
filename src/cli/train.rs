//! `samerun train`

mod distributed_flags;
mod model_flags;
mod reruns;
pub mod settings;
mod superbench;
mod superbench_flags;

use std::num::NonZeroU64;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Result, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use signal_hook::consts::{SIGINT, SIGTERM};

use super::advice::Advisor;
use super::flags::{LogFlags, at_least_one};
use super::invocation::Invocation;
use super::launcher::Task;
use super::output::OutputFlags;
use super::unused;
use crate::log::{Number, Reader, check_path};
use crate::report::{Document, Report};
use crate::session::Timing;
use crate::train::{Config, Ended, Fault, Job, Resume, Saving, excuse_steps_after_duration, train};
use distributed_flags::DistributedFlags;
use settings::TrainFlags;
use superbench_flags::SuperbenchFlags;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  samerun train --model gpt2-nano --num-steps 600 --generate-log ref.jsonl
  samerun train --compare-log ref.jsonl
  samerun train --compare-log ref.jsonl --inject bit-flip@372
  torchrun --nproc-per-node 8 --no-python samerun train --distributed-impl ddp --generate-log ddp.jsonl

Flags may be written with underscores, as SuperBench's are.")]
pub struct Arguments {
    #[command(flatten)]
    settings: TrainFlags,
    /// Corrupt the run on purpose: bit-flip@STEP[,tensor=NAME][,element=FLAT_INDEX][,bit=B], lr-spike@STEP[,factor=60],
    /// lr-drift@STEP[,factor=4], overflow@STEP[,factor=F] or data-poison@STEP[,fraction=0.12].
    /// With ,rank=N it strikes only that task of a launch
    #[arg(long, value_name = "FAULT", help_heading = "Faults")]
    inject: Vec<Fault>,
    /// Write a safetensors checkpoint after the last step
    #[arg(long, value_name = "FILE", help_heading = "Checkpoints")]
    save_checkpoint: Option<PathBuf>,
    /// Write it after every N-th step too, each time in place of the last
    #[arg(long, value_name = "N", requires = "save_checkpoint", value_parser = at_least_one::<NonZeroU64>, help_heading = "Checkpoints")]
    checkpoint_every: Option<NonZeroU64>,
    /// Go on from this checkpoint, with its settings, up to --num-steps
    #[arg(long, value_name = "FILE", help_heading = "Checkpoints")]
    resume: Option<PathBuf>,
    /// Append the run's results to a SuperBench results-summary.jsonl
    #[arg(long, value_name = "FILE", help_heading = "Output")]
    superbench_results: Option<PathBuf>,
    /// Leave the host's name and the timings out of the log, so that the same run gives the same file
    #[arg(long, requires = "generate_log", help_heading = "Logs")]
    anonymous: bool,
    /// All settings as JSON, for reruns by `bisect`
    #[arg(long, hide = true)]
    config_json: Option<String>,
    /// The perturbation as JSON, for the twins of `--calibrate`
    #[arg(long, hide = true)]
    twin_json: Option<String>,
    /// Train with recording off, for the benchmark of its cost
    #[arg(long, hide = true, conflicts_with_all = ["generate_log", "compare_log", "check_health", "inject", "superbench_results"])]
    unrecorded: bool,
    #[command(flatten)]
    logs: LogFlags,
    #[command(flatten)]
    superbench: SuperbenchFlags,
    #[command(flatten)]
    distributed: DistributedFlags,
}

impl Arguments {
    /// Gives a task of `torchrun` or Slurm its own files and faults, and returns the checkpoint to go on from.
    fn narrow_to_task(&mut self, output: &mut OutputFlags) -> Result<Option<Resume>> {
        let task = Task::find();
        let (rank, count) = task.map_or((0, 1), |task| (task.rank, task.count));
        if let Some(fault) = self.inject.iter().find(|fault| fault.rank >= Some(count)) {
            anyhow::bail!(
                "--inject {fault} would never strike: the last rank of this launch is {}",
                count - 1
            );
        }
        self.inject.retain(|fault| fault.rank.is_none_or(|only| only == rank));
        let reference = self.logs.plan()?.check_reference()?;
        let mut is_ddp = self.distributed.asks_for_ddp()
            || reference.as_ref().is_some_and(|own| own.config.contains_key("ddp"));
        if let Some((task, path)) =
            task.zip(self.resume.as_mut()).filter(|(task, path)| !is_ddp && task.own(path).exists())
        {
            *path = task.own(path);
        }
        let resume = self.resume.as_deref().map(Resume::open).transpose()?;
        is_ddp |= reference.is_none() && resume.as_ref().is_some_and(|resume| resume.config.ddp.is_some());
        // Under DDP, rank 0 reports for all.
        if is_ddp && rank > 0 {
            *output = OutputFlags::default();
        }
        if let Some(task) = task.filter(|_| !is_ddp) {
            let written = self.logs.generate_log.iter_mut().chain(&mut self.save_checkpoint);
            written.for_each(|path| *path = task.own(path));
        }
        Ok(resume)
    }
}

pub fn run(mut arguments: Arguments, typed: &Invocation, output: &mut OutputFlags) -> Result<Document> {
    let resume = arguments.narrow_to_task(output)?;
    arguments.superbench.warn(typed);
    let logs = &arguments.logs;
    let mut plan = logs.plan()?;
    let reference = plan.check_reference()?.map(|header| header.config_of::<Config>("train")).transpose()?;
    let reference =
        reference.zip(logs.compare_log.as_deref()).map(|(config, log)| (as_far_as_it_ran(config, log), log));
    let resumed = resume.as_ref().map(|resume| resume.config.clone()).zip(arguments.resume.as_deref());
    let mut config = match &arguments.config_json {
        Some(json) => serde_json::from_str(json)?,
        None => arguments.settings.resolve(reference.or(resumed))?,
    };
    logs.override_recording(&mut config.recording);
    arguments.superbench.apply(&mut config);
    let seat =
        arguments.distributed.apply(&mut config, logs.compare_log.is_some() || resume.is_some(), typed)?;
    let repeats = arguments.superbench.run_count.get() - 1;
    ensure!(
        seat.is_none() || (repeats == 0 && !logs.calibrate),
        "--run-count and --calibrate rerun one process, which DDP cannot; leave them out, and launch again with --compare-log"
    );
    ensure!(
        repeats == 0 || arguments.resume.is_none() || arguments.resume != arguments.save_checkpoint,
        "each of the --run-count runs resumes from the same checkpoint, so save the new one under another name"
    );
    if let Some(resume) = &resume {
        plan.options.steps.first.get_or_insert(resume.step.saturating_add(1));
    }
    // Under DDP, rank 0 writes the files of all.
    let speaks = seat.as_ref().is_none_or(|seat| seat.rank == 0);
    if !speaks {
        (plan.generate, arguments.save_checkpoint, arguments.superbench_results) = (None, None, None);
    }
    plan.check()?;
    if let Some(path) = &arguments.save_checkpoint {
        let is_log = [&logs.generate_log, &logs.compare_log].contains(&&arguments.save_checkpoint);
        ensure!(
            !is_log && (path.is_file() || !path.exists()),
            "{} is a log or no plain file; give the checkpoint another name",
            path.display()
        );
        check_path(path, logs.force || arguments.resume == arguments.save_checkpoint)?;
    }
    arguments.superbench_results.iter().try_for_each(|path| check_path(path, true))?;
    let also_used = [
        (arguments.save_checkpoint.is_some(), "--force"),
        (arguments.superbench_results.is_some(), "--check-frequency"),
    ];
    let also_used: Vec<_> =
        also_used.into_iter().filter_map(|(is_used, flag)| is_used.then_some(flag)).collect();
    if speaks {
        unused::warn_before_run(typed, logs, &also_used);
        unused::warn_of_settings(typed, &config);
    }

    let twins = logs.calibrate.then(|| reruns::twins(&config, arguments.resume.as_deref())).transpose()?;
    plan.twins = twins.as_ref().map(|logs| logs.twins.clone());
    // Later runs need a log to be held to.
    let scratch = (repeats > 0 && plan.generate.is_none() && plan.compare.is_none())
        .then(tempfile::tempdir)
        .transpose()?;
    plan.generate = plan.generate.or(scratch.as_ref().map(|folder| folder.path().join("first.jsonl")));
    // A rank that still waits for the others must die at once when its launcher gives up.
    let mut interrupted = seat.is_none().then(stop_on_signals).transpose()?;
    let style = ProgressStyle::with_template("{bar:30} step {pos}/{len}  {msg}  {eta} left")?;
    let progress = if speaks { ProgressBar::new(config.num_steps.get()) } else { ProgressBar::hidden() };
    let progress = progress.with_style(style).with_finish(ProgressFinish::AndClear);
    let (mut checks, mut timed) = (superbench::Checks::default(), (0, 0.0));
    let last_warmup = config.num_warmup.saturating_add(resume.as_ref().map_or(0, |resume| resume.step));
    let saving = arguments.save_checkpoint.map(|path| Saving { path, every: arguments.checkpoint_every });
    let job = Job {
        config: config.clone(),
        faults: arguments.inject,
        resume,
        saving,
        anonymous: arguments.anonymous,
        records: !arguments.unrecorded,
        twin: arguments.twin_json.as_deref().map(serde_json::from_str).transpose()?,
        seat,
    };
    let ended = train(job, &plan, |step| {
        let interrupted = match &mut interrupted {
            Some(flag) => flag,
            unset => unset.insert(stop_on_signals()?),
        };
        checks.add(step, &config);
        if let Some(milliseconds) = step.milliseconds.filter(|_| step.number > last_warmup) {
            timed = (timed.0 + 1u64, timed.1 + f64::from(milliseconds));
        }
        if let Some(Number(loss)) = step.loss {
            progress.set_message(format!("loss {loss:.4}"));
        }
        progress.set_position(step.number);
        if let Some(line) = arguments.superbench.line(step).filter(|_| speaks) {
            progress.suspend(|| super::say(&line));
        }
        ensure!(!interrupted.load(Ordering::Relaxed), "interrupted by a signal after step {}", step.number);
        Ok(())
    })?;
    let mut run = match ended {
        Ended::Judged(run) => *run,
        Ended::Told(exit_code) => {
            if Task::find().is_some_and(|task| task.local_rank == 0) {
                super::say(&format!("The run has ended with exit code {exit_code}. Rank 0 has the report."));
            }
            return Ok(Document::silent(exit_code));
        }
    };

    if let Some(reference) = plan.compare.as_ref().or(plan.generate.as_ref()).filter(|_| repeats > 0) {
        progress.finish_and_clear();
        run = reruns::repeat(run, repeats, &config, arguments.resume.as_deref(), reference, &plan.options)?;
        excuse_steps_after_duration(&mut run, &config, &plan);
        run.facts.log.take_if(|_| scratch.is_some());
    }

    let step_ms = (timed.0 > 0).then(|| timed.1 / timed.0 as f64);
    let timing = step_ms.map(|step_ms| Timing {
        step_ms,
        samples_per_second: 1e3 * f64::from(config.batch_size.get()) / step_ms,
    });
    (run.facts.timing, run.facts.device) = (timing, Some(config.device.to_string()));
    unused::warn_after_run(logs, &run);
    let exit_code = run.judgement.outcome().exit_code();
    if let Some(path) = &arguments.superbench_results {
        match checks.write(path, &config, timing, exit_code) {
            Err(error) if exit_code != 0 => super::say(&format!("error: {error:#}")),
            written => written?,
        }
    }
    // The advice is for one process, and would not run without the launcher.
    let next = match config.ddp {
        Some(_) => Vec::new(),
        None => Advisor::of_live_run(typed).after_run(&run, logs.compare_log.as_deref()),
    };
    Ok(Report::of_run(&run).with_next(next).into())
}

/// A reference that `--duration` has ended holds fewer steps than its settings name.
fn as_far_as_it_ran(config: Config, log: &Path) -> Config {
    let last_step = || {
        let mut reader = Reader::open(log).ok()?;
        NonZeroU64::new(std::iter::from_fn(|| reader.next_step().ok()?).last()?.number)
    };
    Config { num_steps: config.duration.and_then(|_| last_step()).unwrap_or(config.num_steps), ..config }
}

/// The first signal lets the step and the log end properly; a second does not wait.
fn stop_on_signals() -> Result<Arc<AtomicBool>> {
    let interrupted = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register_conditional_shutdown(
            signal,
            super::NO_VERDICT.into(),
            interrupted.clone(),
        )?;
        signal_hook::flag::register(signal, interrupted.clone())?;
    }
    Ok(interrupted)
}
