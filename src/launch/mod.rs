//! Runs a user's command with the Python recorder attached, and receives its steps.
//!
//! Each training process streams a log to a socket, and waits for the reply to a step that may stop it.
//! Files and verdicts stay on this side, since only this side learns how the command ended.

mod child;
mod error;
mod exchange;
mod finish;
mod history;
mod hub;
pub mod link;
mod messages;
mod nodes;
mod outline;
mod rank_log;
mod requeue;
mod scratch;
mod socket;
#[cfg(test)]
mod tests;
mod topology;
mod witness;

use std::ffi::OsString;
use std::hash::{BuildHasher, RandomState};
use std::num::NonZeroU64;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, anyhow, ensure};
use serde::{Deserialize, Serialize};

pub use error::LaunchError;
pub use messages::{Hello, Welcome, Wish};
pub use outline::Outline;
pub use rank_log::{Arrival, RankLog};

use crate::bisect::Traced;
use crate::log::{Header, Sampling, Widening, ranks};
use crate::record::Recording;
use crate::session::{Plan, Run, Twin, TwinLogs, run_twins};
use exchange::Server;
use messages::Message;
use scratch::Scratch;

/// The settings of `samerun record`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Config {
    /// Stop the script after this many steps.
    pub num_steps: Option<NonZeroU64>,
    /// The number of the first step, if the user gave it.
    pub first_step: Option<NonZeroU64>,
    /// Strict mode, if it is on.
    pub determinism: Option<Strict>,
    /// Whether to keep a copy of the previous step, for all metrics.
    pub health: bool,
    /// What ends a step.
    #[serde(default, skip_serializing_if = "StepOn::is_default")]
    pub step_on: StepOn,
    /// Which steps are recorded, and how much of each.
    #[serde(default, skip_serializing_if = "Sampling::is_full")]
    pub sampling: Sampling,
    /// The settings of `--guard`, if it is on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub guard: Option<Guard>,
    /// Whether to keep the rows of single tokens.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub by_token: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub check_sampler: Option<CheckSampler>,
    #[serde(flatten)]
    pub widening: Widening,
    /// What is kept.
    #[serde(flatten)]
    pub recording: Recording,
}

/// What is computed twice.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Guard {
    /// The multiples of this are audited, and with 0 no step is.
    pub audit_every: u64,
}

impl Guard {
    /// It keeps audits below 1% of a job's time.
    pub const AUDIT_EVERY: u64 = 250;
}

/// What `--check-sampler` lets pass.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CheckSampler {
    /// How many steps old the sampler's weights may be, all alike.
    pub max_lag: u64,
    /// The patterns of `--ignore`.
    pub ignore: Vec<String>,
}

/// What ends a step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum StepOn {
    /// An optimizer's step
    #[default]
    Optimizer,
    /// Each backward pass, for a loop that updates its weights by hand
    Backward,
    /// Each call of an outermost module, for inference and evaluation
    Forward,
}

impl StepOn {
    fn is_default(&self) -> bool {
        *self == Self::default()
    }

    /// Why a run has taken no step, and what to try.
    pub fn why_none(self) -> &'static str {
        match self {
            Self::Optimizer => {
                "never took an optimizer step, so there is nothing to record; try --step-on backward if it updates \
                 its weights by hand, or --step-on forward if it only evaluates"
            }
            Self::Backward => {
                "never ran a backward pass, so there is nothing to record; try --step-on forward"
            }
            Self::Forward => "never called an nn.Module outside torch.compile, so there is nothing to record",
        }
    }
}

/// What strict mode sets, until the script sets its own.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Strict {
    /// The seed of every global generator.
    pub seed: u32,
    /// CPU threads.
    pub threads: u16,
    /// Whether the threads and torch's flags stay as they are, so that the script's own kernels run.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub only_seeds: bool,
}

/// What `bisect` and `--calibrate` want beyond the usual. No log's settings hold it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Probing {
    /// Which layers draw random numbers, and each microbatch's weight.
    pub splits: bool,
    /// What is to be written down of this step, and in which file.
    pub trace: Option<(Traced, u64, PathBuf)>,
    /// Perturb the initial weights.
    pub twin: Option<Twin>,
}

impl Default for Strict {
    fn default() -> Self {
        Self { seed: 42, threads: 1, only_seeds: false }
    }
}

impl Config {
    /// The reference's settings, or the defaults.
    pub fn from_reference(reference: Option<&Header>) -> Result<Self> {
        let config = reference.map_or(Ok(Self::default()), |header| header.config_of("record"))?;
        // Another run of an inference may need any number of calls for the same tokens.
        let num_steps = config.num_steps.filter(|_| !reference.is_some_and(Header::is_inference_by_token));
        Ok(Self { guard: None, check_sampler: None, num_steps, ..config })
    }

    /// Takes what the user has `asked` for, once all other settings are made.
    pub fn settle(&mut self, asked: Widening, by_token: bool, has_reference: bool) -> Result<()> {
        ensure!(
            self.by_token || !(by_token && has_reference),
            "the reference was recorded without --by-token, so it has no tokens to pair; record it anew with that"
        );
        self.by_token |= by_token;
        ensure!(
            self.sampling.is_full() || !(self.by_token || self.check_sampler.is_some()),
            "tokens are kept only in a full log; use --num-steps for a short one"
        );
        ensure!(
            self.check_sampler.is_none() || self.step_on != StepOn::Forward,
            "--check-sampler needs a job that trains; to hold one inference to another, use --by-token"
        );
        self.widening = if has_reference { self.widening.confirm(asked)? } else { asked };
        let Widening { widen, fixed_dropout } = self.widening;
        ensure!(
            widen.is_some() || !fixed_dropout,
            "--fixed-dropout changes the training, so it needs --widen"
        );
        ensure!(
            widen.is_none() || self.guard.is_none(),
            "--guard watches a job's own arithmetic, which --widen replaces; use them in two runs"
        );
        if self.widening.is_float64() {
            ensure!(
                self.sampling.is_full(),
                "a widened run is held to every tensor of every step, so it needs a full log; use --num-steps for a short one"
            );
            self.recording.check_frequency = NonZeroU64::MIN;
        }
        Ok(())
    }
}

/// A name that no other run has.
pub fn new_run_name() -> String {
    format!("{:016x}", RandomState::new().hash_one(std::time::SystemTime::now()))
}

/// Runs the twins of `command`, unless the `plan` of its real run is bound to fail.
pub fn record_twins(
    command: &[OsString],
    config: &Config,
    plan: &Plan,
    progress: &dyn Fn(&str),
) -> Result<TwinLogs> {
    requeue::check(plan, &requeue::job_of(command))?;
    run_twins(None, progress, &mut |log, twin| {
        let num_steps = if twin.is_some() { config.num_steps } else { Some(NonZeroU64::MIN) };
        let config = Config { num_steps, health: false, guard: None, check_sampler: None, ..config.clone() };
        let plan = Plan { generate: Some(log.into()), ..Plan::default() };
        let run = record(command, &config, &Probing { twin, ..Probing::default() }, &plan)?;
        run.judgement
            .outcome()
            .evidence()
            .failure
            .as_ref()
            .map_or(Ok(()), |failure| Err(anyhow!("{failure}")))
    })
}

/// Runs `command` to its end, or until the plan has its answer.
pub fn record(command: &[OsString], config: &Config, probing: &Probing, plan: &Plan) -> Result<Run> {
    let job = requeue::job_of(command);
    let continues = requeue::check(plan, &job)?;
    plan.compare.as_deref().map(ranks::check_visible).transpose()?;
    let scratch = Scratch::new()?;
    let reference = plan.compare.as_deref().map(std::path::absolute).transpose()?;
    let invitation = link::Invitation {
        version: env!("CARGO_PKG_VERSION").into(),
        folder: scratch.path().into(),
        config: config.clone(),
        probing: probing.clone(),
        reference: reference.map(|path| path.to_string_lossy().into()),
        keeps_log: plan.generate.is_some(),
        may_stop: plan.may_stop(),
        run: new_run_name(),
        shares_verdict: plan.shares_verdict(),
        is_task: topology::task(|name| std::env::var(name).ok()).is_some(),
    };
    let socket = scratch.path().join(scratch::SOCKET);
    let listener =
        UnixListener::bind(&socket).with_context(|| format!("cannot listen on {}", socket.display()))?;
    let (events, received) = std::sync::mpsc::channel();
    let server = Arc::new(Server {
        plan: plan.clone(),
        config: config.clone(),
        folder: scratch.path().into(),
        job,
        command: crate::secret::harmless(command),
        continues,
        run: Default::default(),
        trainer: Default::default(),
        nodes: Default::default(),
        events,
    });
    let folder = server.folder.clone();
    let hub = std::thread::spawn(move || exchange::run_hub(received, &folder));
    let is_closed = Arc::new(AtomicBool::new(false));
    let accepting = std::thread::spawn({
        let (server, is_closed) = (server.clone(), is_closed.clone());
        move || {
            let streams = listener.incoming().flatten().take_while(|_| !is_closed.load(Ordering::Relaxed));
            for (process, stream) in (0..).zip(streams) {
                let server = server.clone();
                std::thread::spawn(move || server.serve(process, stream));
            }
        }
    });

    let ended = child::run(command, &invitation);
    server.tell(Message::CommandEnded(ended.as_ref().ok().and_then(|ended| ended.error.clone())));
    let closed = hub.join().map_err(|_| anyhow!("internal error, please report it: the hub has panicked"));
    // The connection wakes the thread, which then finds the run closed.
    is_closed.store(true, Ordering::Relaxed);
    if UnixStream::connect(&socket).is_ok() {
        _ = accepting.join();
    }
    let (ended, (mut conclusion, logs)) = (ended?, closed??);

    let has_seen_all = conclusion.was_stopped || *exchange::locked(&server.trainer) == Some(ended.pid);
    let cleaned = (scratch.was_cleaned() && !has_seen_all).then_some(LaunchError::ScratchWasCleaned);
    let unrecorded = scratch::problem(scratch.path()).or(cleaned);
    conclusion.failure = unrecorded.map(Into::into).or(conclusion.failure);
    let mut run = finish::finish(logs, plan, config, &conclusion, ended.was_warned);
    if let Some((run, of_nodes)) = run.as_mut().zip(server.nodes.finish()) {
        of_nodes.apply(&mut run.judgement);
    }
    run.ok_or_else(|| match conclusion.failure {
        Some(failure) if failure.downcast_ref() != ended.error.as_ref() || ended.error.is_none() => {
            anyhow!("{failure}")
        }
        _ => match scratch.why_nothing_was_recorded(ended.error, config.step_on) {
            LaunchError::NeverStepped(_) if continues => LaunchError::NothingToContinue.into(),
            reason => reason.into(),
        },
    })
}
