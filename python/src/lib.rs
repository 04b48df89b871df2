//! `samerun._native`: the recorder, the log and the comparator, for the hooks in `python/samerun`.

mod entry;
mod exit;
mod forward;
mod hooks;
mod memory;
mod recorder;
mod request;
mod route;
mod sink;
mod tape;
mod tensor;
mod tokens;
mod twins;

use std::sync::{Mutex, MutexGuard, PoisonError};

use pyo3::prelude::*;

pyo3::create_exception!(
    samerun,
    Error,
    pyo3::exceptions::PyException,
    "samerun could not do what was asked."
);

fn to_python(error: anyhow::Error) -> PyErr {
    Error::new_err(with_arguments(&format!("{error:#}")))
}

/// Does for a native hook what `Tracker.safely` does. `fail` may raise an exception of its own.
fn report_failure(fail: &Bound<PyAny>, error: PyErr) -> PyResult<()> {
    match error.is_instance_of::<pyo3::exceptions::PyException>(fail.py()) {
        true => fail.call1((error,)).map(drop),
        false => Err(error),
    }
}

/// A panic in a native hook must not reach the script either.
fn without_panic<T>(action: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(action))
        .unwrap_or_else(|_| Err(Error::new_err("internal error, please report it: a hook has panicked")))
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A report's exit code, its JSON, its text, all its details and its page.
type Rendered = (u8, String, String, String, String);

fn render(report: samerun::report::Report) -> Rendered {
    use samerun::report::{Document, Format, html};
    let document = Document::from(report);
    let [text, details] =
        [document.brief_text(), document.render(Format::Text)].map(|own| with_arguments(&own));
    (document.exit_code(), document.render(Format::Json), text, details, html::render(&document, "in Python"))
}

/// Each flag that a message may advise, and what a Python program writes for it.
const ARGUMENTS: [(&str, &str); 13] = [
    ("--verbose", "report.details"),
    ("--force", "force=True"),
    ("--allow rounding", "allow_rounding=True"),
    ("--allow drift", "allow_drift=True"),
    ("--widen=float32", "widen='float32'"),
    ("--widen", "widen=True"),
    ("--fixed-dropout", "fixed_dropout=True"),
    ("--by-token", "by_token=True"),
    ("--check-sampler", "check_sampler=True"),
    ("--max-lag ", "max_lag="),
    ("--check-frequency ", "check_frequency="),
    ("--ignore", "ignore"),
    ("--steps", "steps"),
];

/// A line that spells a command, or quotes the user's, stays as it is.
fn with_arguments(text: &str) -> String {
    let reworded = |line: &str| match line.contains("samerun ") || line.contains('→') {
        true => line.to_owned(),
        false => {
            ARGUMENTS.iter().fold(line.to_owned(), |line, (flag, argument)| line.replace(flag, argument))
        }
    };
    text.split_inclusive('\n').map(reworded).collect()
}

#[pymodule]
mod _native {
    use std::ffi::OsString;
    use std::path::PathBuf;

    use pyo3::prelude::*;
    use samerun::compare::compare_files;
    use samerun::report::Report;

    #[pymodule_export]
    use super::{
        Error,
        entry::Entry,
        forward::{Plan, PlannedPass},
        hooks::ParameterHook,
        recorder::{EndedStep, Recorder},
        sink::Sink,
        tape::Tape,
        tensor::{Observation, Part, Placed, Places, Rows},
        tokens::{TokenCall, Tokens},
        twins::Twins,
    };
    use super::{Rendered, render, request::Comparing, to_python};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_export]
    const AUDIT_EVERY: u64 = samerun::launch::Guard::AUDIT_EVERY;

    #[pyfunction]
    fn run_cli(py: Python, arguments: Vec<OsString>) -> u8 {
        py.detach(|| samerun::run_cli(arguments))
    }

    #[pyfunction]
    fn mask_command(words: Vec<String>) -> String {
        samerun::secret::mask_command(&words)
    }

    #[pyfunction]
    fn scrub(message: &str, arguments: Vec<String>) -> String {
        samerun::secret::scrub(message, &arguments)
    }

    /// Whether a pattern of `--ignore` covers this name.
    #[pyfunction]
    fn matches(pattern: &str, name: &str) -> PyResult<bool> {
        Ok(pattern.parse::<samerun::pattern::Pattern>().map_err(to_python)?.matches(name))
    }

    #[pyfunction]
    fn compile_kernel(py: Python, capability: u32) -> PyResult<Vec<u8>> {
        py.detach(|| samerun::record::compile_kernel(capability)).map_err(to_python)
    }

    /// Judges runs that are recorded already, for tests and benchmarks. Each side has its real log and its widened one.
    #[pyfunction]
    fn verify_logs(old: Option<[PathBuf; 2]>, new: [PathBuf; 2], options: &str) -> PyResult<Rendered> {
        use samerun::verify::{Logs, Verification};
        let options = Comparing::parse(options).map_err(to_python)?;
        let logs = |[real, wide]: [PathBuf; 2]| Logs { real, widened: Ok(wide.clone()), truth: Ok(wide) };
        let verification = match old.map(logs) {
            Some(old) => Verification::of_two([&old, &logs(new)], &options).map_err(to_python)?,
            None => Verification::of_one(&logs(new), &options),
        };
        Ok(render(Report::of_verification(&verification)))
    }

    #[pyfunction]
    fn compare(py: Python, reference: PathBuf, run: PathBuf, options: &str) -> PyResult<Rendered> {
        let options = Comparing::parse(options).map_err(to_python)?;
        Ok(render(match py.detach(|| compare_files(&reference, &run, &options)) {
            Ok((comparison, _)) => Report::of_comparison(&comparison),
            Err(error) => Report::of_error(error),
        }))
    }
}
