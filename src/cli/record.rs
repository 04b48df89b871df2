//! `samerun record`

use std::ffi::OsString;
use std::num::NonZeroU64;

use anyhow::{Result, ensure};

use super::advice::Advisor;
use super::flags::{LogFlags, at_least_one};
use super::invocation::Invocation;
use super::{say, unused};
use crate::launch::{self, CheckSampler, Config, Guard, Probing, StepOn, Strict};
use crate::log::{Widening, Width};
use crate::report::Report;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  samerun record --generate-log ref.jsonl -- python train.py
  samerun record --compare-log ref.jsonl -- python train.py
  samerun record --widen --num-steps 10 --generate-log golden.jsonl -- python train.py
  samerun record --by-token --generate-log padded.jsonl -- python train.py
  samerun record --check-sampler -- python grpo.py
  samerun record --guard -- python train.py
  samerun record --generate-log ddp.jsonl --num-steps 50 -- torchrun --nproc-per-node 2 train.py")]
pub struct Arguments {
    /// Stop the script after this many steps
    #[arg(long, value_name = "N", value_parser = at_least_one::<NonZeroU64>)]
    num_steps: Option<NonZeroU64>,
    /// The number of the script's first step, for a resume whose optimizer does not count its steps
    #[arg(long, value_name = "N", value_parser = at_least_one::<NonZeroU64>)]
    first_step: Option<NonZeroU64>,
    /// What ends a step [default: optimizer, or the reference's]
    #[arg(long, value_name = "WHAT")]
    step_on: Option<StepOn>,
    /// Seed every generator, and use deterministic algorithms and full precision
    #[arg(long, conflicts_with = "no_determinism")]
    enable_determinism: bool,
    /// Only observe (the default), even if the reference was made with --enable-determinism
    #[arg(long)]
    no_determinism: bool,
    /// The seed until the script sets its own [default: 42]
    #[arg(long, value_name = "N", requires = "enable_determinism")]
    seed: Option<u32>,
    /// The CPU threads until the script sets its own [default: 1]
    #[arg(long, value_name = "N", requires = "enable_determinism", value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,
    /// Run the script with every float widened, to compare its mathematics and not its rounding [default: float64]
    #[arg(long, value_name = "DTYPE", num_args = 0..=1, require_equals = true, default_missing_value = "float64")]
    widen: Option<Width>,
    /// With --widen: let dropout scale by a factor and draw no mask, since another kernel or split draws other masks
    #[arg(long)]
    fixed_dropout: bool,
    /// Keep the rows of single tokens, so that padding, packing and caches are no difference
    #[arg(long)]
    by_token: bool,
    /// With no reference, hold the tokens and weights of the job's sampler to those of its trainer
    #[arg(long, conflicts_with = "compare_log")]
    check_sampler: bool,
    /// Let the sampler's weights be up to N steps old, if all are equally so [default: 0]
    #[arg(long, value_name = "N", requires = "check_sampler")]
    max_lag: Option<u64>,
    /// Record every metric that samerun check uses, which takes a float32 copy of parameters and gradients
    #[arg(long)]
    health: bool,
    /// Watch for silent corruption, with no reference, by computing a part of the work twice
    #[arg(long)]
    guard: bool,
    /// Run each operator of every N-th step twice; 0 for never [default: 250]
    #[arg(long, value_name = "N", requires = "guard")]
    audit_every: Option<u64>,
    /// Keep only a few sums a step, which tell the step of a difference but not its tensor
    #[arg(long, conflicts_with = "calibrate")]
    light: bool,
    /// Record only every N-th step
    #[arg(long, value_name = "N", value_parser = at_least_one::<NonZeroU64>, conflicts_with = "calibrate")]
    every: Option<NonZeroU64>,
    /// The command that trains
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
    #[command(flatten)]
    logs: LogFlags,
}

pub fn run(mut arguments: Arguments, typed: &Invocation) -> Result<Report> {
    let LogFlags { compare_log, generate_log, comparison, .. } = &mut arguments.logs;
    let window = comparison.steps.take_if(|_| compare_log.is_none() && generate_log.is_some());
    let outlasts_faults = arguments.guard && comparison.keep_going;
    comparison.keep_going &= !arguments.guard || compare_log.is_some();
    let check_sampler = arguments.check_sampler.then(|| CheckSampler {
        max_lag: arguments.max_lag.unwrap_or(0),
        ignore: comparison.ignore.drain(..).map(|pattern| pattern.to_string()).collect(),
    });
    let logs = &arguments.logs;
    let mut plan = logs.plan()?;
    plan.report_as_json = Some(Report::outcome_as_json);
    let mut config = Config::from_reference(plan.check_reference()?.as_ref())?;
    config.num_steps = arguments.num_steps.or(config.num_steps);
    ensure!(
        plan.compare.is_none() || arguments.step_on.is_none_or(|asked| asked == config.step_on),
        "the reference counts its steps otherwise; leave out --step-on, or make a new reference with it"
    );
    config.step_on = arguments.step_on.unwrap_or(config.step_on);
    config.health = arguments.health || logs.check_health;
    config.first_step = arguments.first_step;
    let sampling = &mut config.sampling;
    sampling.light |= arguments.light;
    sampling.every = arguments.every.or(sampling.every).filter(|every| every.get() > 1);
    if let Some(window) = window {
        (sampling.first, sampling.last) = (window.first, window.last);
    }
    ensure!(
        !logs.calibrate || sampling.is_full(),
        "--calibrate follows the noise of every tensor from step to step, so it needs a full log; use --num-steps for a short one"
    );
    if arguments.guard {
        config.guard = Some(Guard { audit_every: arguments.audit_every.unwrap_or(Guard::AUDIT_EVERY) });
        plan.guards = Some(logs.guards);
        plan.announce = outlasts_faults.then_some(|fault| say(&Report::notice(fault)));
    }
    plan.guards = plan.guards.or(arguments.check_sampler.then_some(logs.guards));
    config.check_sampler = check_sampler;
    if arguments.no_determinism {
        config.determinism = None;
    } else if arguments.enable_determinism {
        let Strict { seed, threads, .. } = config.determinism.unwrap_or_default();
        config.determinism = Some(Strict {
            seed: arguments.seed.unwrap_or(seed),
            threads: arguments.threads.unwrap_or(threads),
            only_seeds: false,
        });
    }
    logs.override_recording(&mut config.recording);
    let asked = Widening { widen: arguments.widen, fixed_dropout: arguments.fixed_dropout };
    config.settle(asked, arguments.by_token, plan.compare.is_some())?;
    ensure!(
        !logs.calibrate || !config.widening.is_float64(),
        "a widened run is judged by one fixed limit, so it needs no --calibrate; leave that out"
    );
    if let Some(width) = config.widening.widen {
        say(&Report::widening_notice(width));
    }
    unused::warn_before_run(typed, logs, if arguments.guard { &unused::GUARD_FLAGS } else { &[] });
    if plan.generate.is_none() && plan.compare.is_none() {
        unused::warn_of_unused(typed, &["--light", "--every"], "without --generate-log or --compare-log");
    }

    let twins =
        logs.calibrate.then(|| launch::record_twins(&arguments.command, &config, &plan, &say)).transpose()?;
    plan.twins = twins.as_ref().map(|logs| logs.twins.clone());
    let run = launch::record(&arguments.command, &config, &Probing::default(), &plan)?;
    unused::warn_after_run(logs, &run);
    let next = Advisor::of_live_run(typed).after_run(&run, logs.compare_log.as_deref());
    Ok(Report::of_run(&run).with_next(next))
}
