//! The command line: one file per command.

mod advice;
mod bisect;
mod check;
mod compare;
mod flags;
mod invocation;
#[cfg_attr(not(feature = "train"), allow(dead_code))]
mod launcher;
#[cfg(feature = "train")]
mod models;
mod output;
mod record;
#[cfg(feature = "train")]
mod selftest;
mod show;
#[cfg(feature = "train")]
mod train;
mod unused;
mod verify;
mod vote;

use std::ffi::OsString;
use std::panic::{AssertUnwindSafe, catch_unwind};

use anyhow::{Result, anyhow};
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::report::{Document, Format, Report, csv};
use invocation::Invocation;
use output::{OutputFlags, say};

const NO_VERDICT: u8 = 2;

#[derive(Parser)]
#[command(
    name = "samerun",
    version,
    about = "Finds the step and the tensor at which a training run first differed from a reference",
    after_help = "Examples:\n  samerun verify 'python train.py' 'python train.py --fused-attention'\n  samerun record --generate-log ref.jsonl -- python train.py\n  samerun record --compare-log ref.jsonl -- python train.py\n  samerun compare yesterday.log today.log\n\nExit codes: 0 passed, 1 a difference or fault was found, 2 no verdict.",
    max_term_width = 110
)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    output: OutputFlags,
}

#[derive(Subcommand)]
enum Command {
    /// Say whether a change is safe: the same bits, the same mathematics, and as accurate
    Verify(verify::Arguments),
    /// Train a built-in model, to write a reference log or to check this machine against one
    #[cfg(feature = "train")]
    Train(Box<train::Arguments>),
    #[cfg(not(feature = "train"))]
    #[command(hide = true, aliases = ["models", "selftest"])]
    Train {
        #[arg(allow_hyphen_values = true)]
        ignored: Vec<OsString>,
    },
    /// Run your own PyTorch script, unmodified, to write a reference log or to check it against one
    Record(Box<record::Arguments>),
    /// Compare two logs or two checkpoints; a log may be samerun's, another tool's, or console output
    Compare(compare::Arguments),
    /// Find the machines that disagree with the majority, from their logs of the same training
    Vote(vote::Arguments),
    /// Rerun a training to find out why it differs: a microbatch split, an operator or a setting
    Bisect(Box<bisect::Arguments>),
    /// Find where a run went wrong, from one log or checkpoint and with no reference
    Check(check::Arguments),
    /// Summarise a log, or list one step tensor by tensor
    Show(show::Arguments),
    /// Check that this machine computes correctly, against references that are built in
    #[cfg(feature = "train")]
    Selftest(selftest::Arguments),
    /// List the built-in models
    #[cfg(feature = "train")]
    #[command(after_help = "Example:\n  samerun models --format json")]
    Models,
    /// Print the script that completes samerun's commands and flags in a shell
    #[command(
        after_help = "Example:\n  samerun completions bash > ~/.local/share/bash-completion/completions/samerun"
    )]
    Completions { shell: clap_complete::Shell },
}

/// Runs the `samerun` command line, program name first, and returns its exit code.
pub fn run_cli(arguments: impl IntoIterator<Item = impl Into<OsString>>) -> u8 {
    let arguments: Vec<OsString> = with_hyphens(arguments.into_iter().map(Into::into).collect());
    let typed = arguments.get(1..).unwrap_or_default();
    let (mut output, mut name) = (OutputFlags::default(), String::new());
    let outcome = match Arguments::command().try_get_matches_from(&arguments) {
        Ok(matches) => {
            name = matches.subcommand_name().unwrap_or_default().into();
            let invocation = Invocation::typed(&Arguments::command(), &matches);
            let run = || run(Arguments::from_arg_matches(&matches)?, &invocation, &mut output);
            catch_unwind(AssertUnwindSafe(run)).unwrap_or_else(|panic| Err(from_panic(&*panic)))
        }
        Err(usage) if usage.use_stderr() && wants_json(&arguments) => {
            output.format = Format::Json;
            Err(anyhow!("{}", usage.to_string().trim().trim_start_matches("error: ")))
        }
        Err(usage) => return if usage.print().is_ok() && !usage.use_stderr() { 0 } else { NO_VERDICT },
    };
    let is_only_an_error = outcome.is_err();
    let document = outcome.unwrap_or_else(|error| {
        // A pipe that was closed, as by `| head`, is no pass but needs no words.
        if output.format != Format::Csv || !csv::is_broken_pipe(&error) {
            say(&format!("error: {error:#}"));
        }
        Report::of_error(error).into()
    });
    // The words after `verify` are commands, which may hold secrets.
    let subject = if name == "verify" { name.clone() } else { subject(typed) };
    output.deliver(&document, is_only_an_error, &name, &subject)
}

/// Sets `output` as soon as it is known to be usable, so that a later error goes there too.
fn run(
    Arguments { command, output: mut wanted }: Arguments,
    typed: &Invocation,
    output: &mut OutputFlags,
) -> Result<Document> {
    output.format = wanted.format;
    // By default, a file that outgrows `ulimit -f` kills the process without a word.
    signal_hook::flag::register(signal_hook::consts::SIGXFSZ, std::sync::Arc::default())?;
    anyhow::ensure!(
        wanted.format != Format::Csv || matches!(command, Command::Show(_)),
        "only samerun show has --format csv"
    );
    if let (Command::Train { .. }, Some(task)) = (&command, launcher::Task::find()) {
        wanted.html.iter_mut().chain(&mut wanted.junit).for_each(|path| *path = task.own(path));
    }
    wanted.check()?;
    wanted.typed = typed.script.iter().map(|word| word.to_string_lossy().into()).collect();
    *output = wanted;
    let report = match command {
        #[cfg(feature = "train")]
        Command::Train(arguments) => return train::run(*arguments, typed, output),
        #[cfg(not(feature = "train"))]
        Command::Train { .. } => Err(anyhow!(
            "this samerun was built without libtorch, so it has no train, selftest or models; the README says how to build one that has"
        )),
        Command::Compare(arguments) => compare::run(arguments, typed),
        Command::Verify(arguments) => verify::run(arguments),
        Command::Vote(arguments) => vote::run(&arguments),
        Command::Record(arguments) => record::run(*arguments, typed),
        Command::Bisect(arguments) => bisect::run(*arguments, typed),
        Command::Check(arguments) => check::run(&arguments, typed),
        Command::Show(arguments) => return show::run(&arguments, output.format),
        #[cfg(feature = "train")]
        Command::Selftest(arguments) => return selftest::run(&arguments),
        #[cfg(feature = "train")]
        Command::Models => return models::run(),
        Command::Completions { shell } => return Ok(completions(shell)),
    };
    report.map(Document::from)
}

fn completions(shell: clap_complete::Shell) -> Document {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "samerun", &mut script);
    Document::script(String::from_utf8_lossy(&script).into())
}

/// What the user typed, without the flags that only say where the report goes, and without wrapped
/// commands, whose arguments may hold secrets.
fn subject(typed: &[OsString]) -> String {
    let is_left_out = |word: &str| {
        ["--format", "--html", "--junit", "--against"].contains(&word.split('=').next().unwrap_or(word))
    };
    let (mut words, mut kept) =
        (typed.iter().take_while(|word| *word != "--").map(|word| word.to_string_lossy()), Vec::new());
    while let Some(word) = words.next() {
        match is_left_out(&word) {
            true if word.contains('=') => {}
            true => _ = words.next(),
            false => kept.push(word),
        }
    }
    let rest = kept.split_off(kept.len().min(24));
    kept.join(" ") + if rest.is_empty() { "" } else { " …" }
}

/// Rewrites `--batch_size=2` as `--batch-size=2`, up to the `--` before a wrapped command.
fn with_hyphens(mut arguments: Vec<OsString>) -> Vec<OsString> {
    for argument in arguments.iter_mut().take_while(|argument| *argument != "--") {
        if let Some(flag) = argument.to_str().filter(|flag| flag.starts_with("--")) {
            let (name, value) = flag.split_at(flag.find('=').unwrap_or(flag.len()));
            *argument = (name.replace('_', "-") + value).into();
        }
    }
    arguments
}

/// For arguments that clap refused, and so did not interpret.
fn wants_json(arguments: &[OsString]) -> bool {
    let own = arguments.split(|argument| argument == "--").next().unwrap_or_default();
    own.iter().any(|argument| argument == "--format=json")
        || own.windows(2).any(|pair| pair == ["--format", "json"])
}

fn from_panic(panic: &(dyn std::any::Any + Send)) -> anyhow::Error {
    let message =
        panic.downcast_ref::<String>().map(String::as_str).or_else(|| panic.downcast_ref::<&str>().copied());
    anyhow!("internal error, please report it: {}", message.unwrap_or("a panic without a message"))
}
