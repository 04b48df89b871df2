//! The command line: one file per command.

mod advice;
mod bisect;
mod check;
mod compare;
mod flags;
#[cfg(feature = "train")]
mod models;
mod record;
#[cfg(feature = "train")]
mod selftest;
mod show;
#[cfg(feature = "train")]
mod train;

use std::ffi::OsString;
use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};

use anyhow::{Result, anyhow};
use clap::{Parser, Subcommand};

use crate::report::{Format, Report};

const NO_VERDICT: u8 = 2;

#[derive(Parser)]
#[command(
    name = "samerun",
    version,
    about = "Finds the step and the tensor at which a training run first differed from a reference",
    after_help = "Exit codes: 0 passed, 1 a difference or fault was found, 2 no verdict.",
    max_term_width = 110
)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// How to write the report
    #[arg(long, global = true, value_enum, default_value_t, help_heading = "Output")]
    format: Format,
}

#[derive(Subcommand)]
enum Command {
    /// Train a built-in model strictly, to make a reference log or to check against one
    #[cfg(feature = "train")]
    Train(Box<train::Arguments>),
    #[cfg(not(feature = "train"))]
    #[command(hide = true, aliases = ["models", "selftest"])]
    Train {
        #[arg(allow_hyphen_values = true)]
        ignored: Vec<OsString>,
    },
    /// Do the same for your own PyTorch script, unmodified
    Record(Box<record::Arguments>),
    /// Compare two logs, or two checkpoints
    Compare(compare::Arguments),
    /// Rerun as needed to find the cause: a microbatch split, a setting or an operator
    Bisect(Box<bisect::Arguments>),
    /// Check one log or checkpoint with no reference: when and where did it go wrong
    Check(check::Arguments),
    /// Summarise a log, or list one step tensor by tensor
    Show(show::Arguments),
    /// Check this machine, with no files at hand
    #[cfg(feature = "train")]
    Selftest(selftest::Arguments),
    /// List the built-in models
    #[cfg(feature = "train")]
    #[command(after_help = "Example:\n  samerun models --format json")]
    Models,
}

/// What a command prints, and its exit code.
struct Output {
    text: String,
    exit_code: u8,
}

impl Output {
    fn of(report: &Report, format: Format) -> Self {
        Self { text: report.render(format), exit_code: report.exit_code() }
    }
}

/// Runs the `samerun` command line, program name first, and returns its exit code.
pub fn run_cli(arguments: impl IntoIterator<Item = impl Into<OsString>>) -> u8 {
    let arguments: Vec<OsString> = with_hyphens(arguments.into_iter().map(Into::into).collect());
    let (format, outcome) = match Arguments::try_parse_from(&arguments) {
        Ok(parsed) => (
            parsed.format,
            catch_unwind(AssertUnwindSafe(|| run(parsed, &arguments[1..])))
                .unwrap_or_else(|panic| Err(from_panic(&*panic))),
        ),
        Err(usage) if usage.use_stderr() && wants_json(&arguments) => {
            let message = usage.to_string();
            (Format::Json, Err(anyhow!("{}", message.trim().trim_start_matches("error: "))))
        }
        Err(usage) => return if usage.print().is_ok() && !usage.use_stderr() { 0 } else { NO_VERDICT },
    };
    match outcome {
        Ok(output) => print(&output),
        Err(error) => {
            say(&format!("error: {error:#}"));
            if format == Format::Json {
                print(&Output::of(&Report::failed(&error), format))
            } else {
                NO_VERDICT
            }
        }
    }
}

fn run(Arguments { command, format }: Arguments, typed: &[OsString]) -> Result<Output> {
    // By default, a file that outgrows `ulimit -f` kills the process without a word.
    signal_hook::flag::register(signal_hook::consts::SIGXFSZ, std::sync::Arc::default())?;
    anyhow::ensure!(
        format != Format::Csv || matches!(command, Command::Show(_)),
        "only samerun show has --format csv"
    );
    match command {
        #[cfg(feature = "train")]
        Command::Train(arguments) => Ok(Output::of(&train::run(*arguments, typed)?, format)),
        #[cfg(not(feature = "train"))]
        Command::Train { .. } => Err(anyhow!(
            "this samerun was built without libtorch, so it has no train, selftest or models; the README says how to build one that has"
        )),
        Command::Compare(arguments) => Ok(Output::of(&compare::run(arguments, typed)?, format)),
        Command::Record(arguments) => Ok(Output::of(&record::run(*arguments, typed)?, format)),
        Command::Bisect(arguments) => Ok(Output::of(&bisect::run(*arguments, typed)?, format)),
        Command::Check(arguments) => Ok(Output::of(&check::run(&arguments)?, format)),
        Command::Show(arguments) => show::run(&arguments, format),
        #[cfg(feature = "train")]
        Command::Selftest(arguments) => selftest::run(&arguments, format),
        #[cfg(feature = "train")]
        Command::Models => models::run(format),
    }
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

/// A report that nobody received is no pass.
fn print(output: &Output) -> u8 {
    let mut stdout = std::io::stdout().lock();
    match stdout.write_all(output.text.as_bytes()).and_then(|()| stdout.flush()) {
        Ok(()) => output.exit_code,
        Err(error) => {
            if error.kind() != std::io::ErrorKind::BrokenPipe {
                say(&format!("error: cannot write the report: {error}"));
            }
            if output.exit_code == 0 { NO_VERDICT } else { output.exit_code }
        }
    }
}

/// Writes to standard error. Unlike `eprintln!`, it does not panic when that is closed.
fn say(message: &str) {
    _ = std::io::stderr()
        .write_all(crate::report::lines_to_text(message.lines().map(String::from)).as_bytes());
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
