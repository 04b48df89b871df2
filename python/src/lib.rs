//! `samerun._native`: the recorder, the log and the comparator, for the hooks in `python/samerun`.

mod device;
mod memory;
mod recorder;
mod request;
mod sink;
mod tensor;

use pyo3::prelude::*;

pyo3::create_exception!(
    samerun,
    Error,
    pyo3::exceptions::PyException,
    "samerun could not do what was asked."
);

fn to_python(error: anyhow::Error) -> PyErr {
    Error::new_err(format!("{error:#}"))
}

/// A report's exit code, its JSON and its text.
type Rendered = (u8, String, String);

fn render(report: samerun::report::Report) -> Rendered {
    use samerun::report::Format;
    let document = report.into_document();
    (document.exit_code, document.render(Format::Json), document.render(Format::Text))
}

#[pymodule]
mod _native {
    use std::ffi::OsString;
    use std::path::PathBuf;

    use pyo3::prelude::*;
    use samerun::compare::compare_files;
    use samerun::report::Report;

    #[pymodule_export]
    use super::{Error, recorder::Recorder, sink::Sink, tensor::Observation};
    use super::{Rendered, render, request::Comparing, to_python};

    #[pymodule_export]
    use super::device::{bin_ends, column_keys, row_keys, test_device, uses_operators};

    #[pymodule_export]
    const CHUNK_VALUES: usize = samerun::record::device::CHUNK_VALUES;
    #[pymodule_export]
    const TEST_CHUNK_VALUES: usize = samerun::record::device::TEST_CHUNK_VALUES;
    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pyfunction]
    fn run_cli(py: Python, arguments: Vec<OsString>) -> u8 {
        py.detach(|| samerun::run_cli(arguments))
    }

    #[pyfunction]
    fn names_a_secret(name: &str) -> bool {
        samerun::secret::names_a_secret(name)
    }

    #[pyfunction]
    fn use_threads(count: usize) {
        samerun::record::use_threads(count);
    }

    #[pyfunction]
    fn compare(py: Python, reference: PathBuf, run: PathBuf, options: &str) -> PyResult<Rendered> {
        let options = Comparing::parse(options).map_err(to_python)?;
        Ok(render(match py.detach(|| compare_files(&reference, &run, &options)) {
            Ok((findings, _)) => Report { findings: Some(findings), ..Report::default() },
            Err(error) => Report::failed(&error),
        }))
    }
}
