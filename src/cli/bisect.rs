//! `samerun bisect`

#[cfg(feature = "train")]
mod built_in;

use std::ffi::OsString;
use std::num::NonZeroU64;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};

use super::flags::Allowance;
use super::invocation::Invocation;
use super::say;
use super::unused::warn_of_unused;
use crate::bisect::{Bisection, Request, Reruns, Runner, bisect_commands, bisect_microbatches, trace_path};
use crate::compare::Options;
use crate::launch::{self, Probing, Strict};
use crate::pattern::Pattern;
use crate::report::Report;
use crate::session::Judgement;

const SHARED_FLAGS: [&str; 6] = ["--format", "--html", "--junit", "--logs", "--allow", "--ignore"];
const SCRIPT_FLAGS: [&str; 5] =
    ["--microbatch-sizes", "--against", "--num-steps", "--enable-determinism", "--step-on"];

#[derive(clap::Args)]
#[command(after_help = "Examples:
  samerun bisect --microbatch-sizes 8,4,2,1 --model llama-nano --masked-fraction 0.5 --loss-weighting tokens
  samerun bisect --microbatch-sizes 8,2 -- python train.py --micro {}
  samerun bisect -- python train.py
  samerun bisect --against 'python old/train.py' -- python train.py
  samerun bisect a.jsonl b.jsonl

Of the training flags, a script takes only --num-steps and --enable-determinism.")]
pub struct Arguments {
    /// Two train logs: find the smallest set of settings that makes them diverge
    #[arg(num_args = 2, value_name = "LOG", conflicts_with_all = ["microbatch_sizes", "against", "command"])]
    compared: Vec<PathBuf>,
    /// Train with each of these microbatch sizes, and compare with the first; in a command, {} stands for the size
    #[arg(long, value_name = "N,N,…", value_delimiter = ',', value_parser = clap::value_parser!(u32).range(1..))]
    microbatch_sizes: Vec<u32>,
    /// The command to take as the reference, split into words but not run by a shell [default: the same command]
    #[arg(long, value_name = "COMMAND", requires = "command", conflicts_with = "microbatch_sizes")]
    against: Option<String>,
    /// What ends a step of the command, as for record
    #[arg(long, value_name = "WHAT", requires = "command")]
    step_on: Option<launch::StepOn>,
    /// Let differences of rounding pass, as they always do between microbatch sizes
    #[arg(long, value_name = "WHAT")]
    allow: Option<Allowance>,
    /// Leave out the tensors and hyperparameters under this name; * stands for any text
    #[arg(long, value_name = "PATTERN")]
    ignore: Vec<Pattern>,
    /// Keep the runs' logs in a new folder inside this one [default: the system's temporary folder]
    #[arg(long, value_name = "DIR")]
    logs: Option<PathBuf>,
    #[arg(from_global)]
    html: Option<PathBuf>,
    /// The command that trains
    #[arg(last = true)]
    command: Vec<OsString>,
    #[cfg(feature = "train")]
    #[command(flatten)]
    training: super::train::settings::TrainFlags,
    #[cfg(not(feature = "train"))]
    #[command(flatten)]
    training: ScriptFlags,
}

#[cfg(not(feature = "train"))]
#[derive(clap::Args)]
struct ScriptFlags {
    /// Look no further than this many steps
    #[arg(long, value_name = "N", value_parser = super::flags::at_least_one::<NonZeroU64>)]
    num_steps: Option<NonZeroU64>,
    /// Run the script as record --enable-determinism does
    #[arg(long)]
    enable_determinism: bool,
}

pub fn run(arguments: Arguments, typed: &Invocation) -> Result<Report> {
    let has_work = !(arguments.command.is_empty()
        && arguments.compared.is_empty()
        && arguments.microbatch_sizes.is_empty());
    ensure!(
        has_work,
        "give --microbatch-sizes, a command after --, or two logs; samerun bisect --help has examples"
    );
    if !arguments.command.is_empty() {
        refuse_other_flags(typed, &SCRIPT_FLAGS, "a script")?;
    } else if !arguments.compared.is_empty() {
        refuse_other_flags(typed, &[], "two logs")?;
        if let Some(missing) = arguments.compared.iter().find(|log| !log.exists()) {
            return Err(anyhow!("there is no log {}; a command goes after --", missing.display()));
        }
    }
    if !arguments.microbatch_sizes.is_empty() && arguments.allow == Some(Allowance::Rounding) {
        warn_of_unused(typed, &["--allow"], "with --microbatch-sizes, which always allows rounding");
    }
    let options = Options {
        ignore: arguments.ignore.clone(),
        allow_rounding: arguments.allow.is_some(),
        allow_drift: arguments.allow == Some(Allowance::Drift),
        trace: arguments.html.is_some(),
        ..Options::default()
    };
    let mut reruns = Reruns::new(&arguments.logs.clone().unwrap_or_else(std::env::temp_dir), options, &say)?;
    reruns.most_steps = arguments.training.num_steps.map_or(u64::MAX, NonZeroU64::get);
    let bisection = match arguments.command.is_empty() {
        false => bisect_script(&mut reruns, &arguments)?,
        #[cfg(feature = "train")]
        true => built_in::bisect(&mut reruns, arguments)?,
        #[cfg(not(feature = "train"))]
        true => {
            return Err(anyhow!(
                "this samerun was built without libtorch, so it can bisect only a command after --"
            ));
        }
    };
    Ok(Report::of_bisection(&bisection))
}

/// A flag that did nothing would make the verdict one about another question.
fn refuse_other_flags(typed: &Invocation, own: &[&str], subject: &str) -> Result<()> {
    for flag in typed.flag_names().map(|flag| format!("--{flag}")) {
        ensure!(
            SHARED_FLAGS.iter().chain(own).any(|known| *known == flag),
            "{flag} is for built-in models and does not apply to {subject}"
        );
    }
    Ok(())
}

fn bisect_script(reruns: &mut Reruns, arguments: &Arguments) -> Result<Bisection> {
    let script = |command| Script {
        command,
        is_strict: arguments.training.enable_determinism,
        probes_splits: !arguments.microbatch_sizes.is_empty(),
        step_on: arguments.step_on.unwrap_or_default(),
    };
    if arguments.microbatch_sizes.is_empty() {
        let words = |text: &String| {
            shlex::split(text)
                .filter(|words| !words.is_empty())
                .context("--against is no command: check its quotes")
        };
        let against = arguments.against.as_ref().map(words).transpose()?;
        // Leading NAME=VALUE words set variables, as in a shell.
        let against = against
            .map(|words| script(["env".into()].into_iter().chain(words).map(OsString::from).collect()));
        return bisect_commands(
            reruns,
            against.as_ref().map(|script| script as &dyn Runner),
            &script(arguments.command.clone()),
        );
    }
    let with_size = |size: u32| -> Vec<OsString> {
        let fill = |word: &OsString| {
            word.to_str().map_or(word.clone(), |word| word.replace("{}", &size.to_string()).into())
        };
        arguments.command.iter().map(fill).collect()
    };
    ensure!(
        with_size(0) != arguments.command,
        "the command has no {{}} for the microbatch size; write it as in: python train.py --micro {{}}"
    );
    bisect_microbatches(reruns, &arguments.microbatch_sizes, &|size| Box::new(script(with_size(size))))
}

struct Script {
    command: Vec<OsString>,
    is_strict: bool,
    probes_splits: bool,
    step_on: launch::StepOn,
}

impl Runner for Script {
    fn run(&self, request: &Request) -> Result<()> {
        let config = launch::Config {
            num_steps: Some(request.most_steps),
            determinism: self.is_strict.then(Strict::default),
            recording: request.recording.clone(),
            step_on: self.step_on,
            ..launch::Config::default()
        };
        let trace = request.trace.zip(request.plan.generate.as_deref());
        let trace = trace.map(|((what, step), log)| (what, step, trace_path(log)));
        let run = launch::record(
            &self.command,
            &config,
            &Probing { splits: self.probes_splits, trace, twin: None },
            &request.plan,
        )?;
        // With a reference, a failure shows when the logs are compared, after any divergence before it.
        match &run.judgement {
            Judgement::Recorded(outcome) => {
                outcome.evidence().failure.as_ref().map_or(Ok(()), |failure| Err(anyhow!("{failure}")))
            }
            _ => Ok(()),
        }
    }
}
