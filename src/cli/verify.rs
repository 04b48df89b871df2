//! `samerun verify`

use std::ffi::OsString;
use std::num::NonZeroU64;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::flags::at_least_one;
use super::say;
use crate::compare::Options;
use crate::launch::{Config, StepOn, Strict};
use crate::log::{Reader, check_access, check_path, ranks};
use crate::pattern::{Pattern, Rename};
use crate::report::Report;
use crate::verdict::Gap;
use crate::verify::{Checkout, Command, Runs};

#[derive(Clone, Copy, clap::ValueEnum)]
enum Allowance {
    /// A move to a lower dtype, and an answer that is unknown if the real runs differ only by rounding
    Rounding,
}

#[derive(clap::Args)]
#[command(after_help = "Examples:
  samerun verify 'python train.py' 'python train.py --fused-attention'
  samerun verify --commit HEAD 'python train.py'
  samerun verify 'python train.py --bfloat16'

A command is split into words but not run by a shell. It may begin with NAME=VALUE.")]
pub struct Arguments {
    /// The old command and the new one, or one command to measure its precision
    #[arg(required = true, num_args = 1..=2, value_name = "COMMAND")]
    commands: Vec<String>,
    /// Hold the command in the working tree to the same command at this commit
    #[arg(long, value_name = "REV")]
    commit: Option<String>,
    /// Stop each run after this many steps
    #[arg(long, value_name = "N", default_value = "5", value_parser = at_least_one::<NonZeroU64>)]
    num_steps: NonZeroU64,
    /// Compare the mathematics without dropout's masks, since another kernel or split draws other ones
    #[arg(long)]
    fixed_dropout: bool,
    /// Let this kind of difference pass
    #[arg(long, value_name = "WHAT")]
    allow: Option<Allowance>,
    /// What ends a step, as for record
    #[arg(long, value_name = "WHAT")]
    step_on: Option<StepOn>,
    /// Leave out what has this name or lies under it; * stands for any text
    #[arg(long, value_name = "PATTERN")]
    ignore: Vec<Pattern>,
    /// Pair the old command's tensors under OLD with the new one's under NEW
    #[arg(long, value_name = "OLD=NEW")]
    rename: Vec<Rename>,
    /// Keep the runs' logs in a new folder inside this one
    #[arg(long, value_name = "DIR")]
    logs: Option<PathBuf>,
    /// After a pass, keep the new command's log here, for record --compare-log
    #[arg(long, value_name = "FILE")]
    generate_log: Option<PathBuf>,
}

pub fn run(arguments: Arguments) -> Result<Report> {
    let split = |text: &String| {
        shlex::split(text)
            .filter(|words| !words.is_empty())
            .context("a command is empty, or has an open quote")
    };
    let commands = arguments.commands.iter().map(split).collect::<Result<Vec<_>>>()?;
    let is_alone = commands.len() == 1;
    ensure!(
        is_alone || arguments.commit.is_none(),
        "--commit runs one command at two commits; give only that command"
    );
    if let Some(golden) = &arguments.generate_log {
        ensure!(!golden.exists(), "{} exists; remove it, or choose another name", golden.display());
        check_path(golden, false).and_then(|()| check_access(golden))?;
    }
    let checkout = arguments.commit.as_deref().map(Checkout::new).transpose()?;
    let parent = std::path::absolute(arguments.logs.clone().unwrap_or_else(std::env::temp_dir))?;
    let mut builder = tempfile::Builder::new();
    builder.prefix("samerun-verify-").disable_cleanup(arguments.logs.is_some());
    let folder = std::fs::create_dir_all(&parent).and_then(|()| builder.tempdir_in(&parent));
    let folder = folder.with_context(|| {
        format!("cannot make a folder in {}; choose another with --logs", parent.display())
    })?;
    if arguments.logs.is_some() {
        say(&format!("The logs go to {}", folder.path().display()));
    }

    let config = Config {
        num_steps: Some(arguments.num_steps),
        determinism: Some(Strict { only_seeds: true, ..Strict::default() }),
        step_on: arguments.step_on.unwrap_or_default(),
        ..Config::default()
    };
    let allow_rounding = arguments.allow.is_some();
    let options =
        Options { ignore: arguments.ignore, renames: arguments.rename, allow_rounding, ..Options::default() };
    let mut runs = Runs::new(config, options, arguments.fixed_dropout, folder.path(), &say);
    // `env` takes the leading words that set variables, as a shell does.
    let here = |label, words: &[String]| Command {
        label,
        words: ["env".into()].into_iter().chain(words.iter().map(OsString::from)).collect(),
        checkout: None,
    };
    let new = here("the new command", &commands[commands.len() - 1]);
    let mut verification = match &checkout {
        Some(checkout) => {
            let old = Command {
                label: "the old command",
                words: checkout.command(&commands[0])?,
                checkout: Some(checkout),
            };
            let mut verification = runs.verify_two([&old, &new])?;
            verification.outcome.add_gaps(checkout.new_files.clone().into_gap(Gap::SharedFiles));
            verification
        }
        None if is_alone => runs.verify_one(&Command { label: "the command", ..new })?,
        None => runs.verify_two([&here("the old command", &commands[0]), &new])?,
    };
    verification.is_inference = runs.is_inference();
    if let Some((golden, log)) =
        arguments.generate_log.zip(runs.golden).filter(|_| verification.outcome.passed())
    {
        copy_set(&log, &golden).with_context(|| format!("cannot write {}", golden.display()))?;
        say(&format!("Wrote {}", golden.display()));
    }
    Ok(Report::of_verification(&verification))
}

fn copy_set(from: &Path, to: &Path) -> Result<()> {
    for rank in 0..Reader::open(from)?.header().world_size {
        let mut copy = std::fs::File::create_new(ranks::path(to, rank))?;
        std::io::copy(&mut std::fs::File::open(ranks::path(from, rank))?, &mut copy)?;
    }
    Ok(())
}
