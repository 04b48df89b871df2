//! Where a report goes: standard output, and the files that were asked for.

use std::io::{IsTerminal, Read, Write};
use std::path::{Path, PathBuf};

use anstream::{AutoStream, ColorChoice};
use anyhow::{Context, Result, ensure};
use clap::builder::styling::AnsiColor;

use super::NO_VERDICT;
use crate::report::{Document, Format, html, junit, lines_to_text};

#[derive(Clone, Default, clap::Args)]
#[command(next_help_heading = "Output")]
pub struct OutputFlags {
    /// How to write the report
    #[arg(long, global = true, value_enum, default_value_t)]
    pub format: Format,
    /// Give all of a report that passes, which otherwise takes five lines at most
    #[arg(long, global = true)]
    pub verbose: bool,
    /// Also write it as one page that works offline
    #[arg(long, global = true, value_name = "FILE")]
    pub html: Option<PathBuf>,
    /// Also write it as JUnit XML
    #[arg(long, global = true, value_name = "FILE")]
    pub junit: Option<PathBuf>,
    /// The words of the wrapped command, which the user has just typed.
    #[arg(skip)]
    pub typed: Vec<String>,
}

impl OutputFlags {
    /// Refuses a path before any work is done.
    pub fn check(&self) -> Result<()> {
        ensure!(
            self.html.is_none() || self.html != self.junit,
            "--html and --junit name the same file; give each its own"
        );
        self.html.iter().chain(&self.junit).try_for_each(|path| check_path(path))
    }

    /// Returns the exit code. A report that nobody received is no pass.
    pub fn deliver(&self, document: &Document, is_only_an_error: bool, command: &str, subject: &str) -> u8 {
        let files = [
            self.html.as_ref().map(|path| (path, html::render(document, subject))),
            self.junit.as_ref().map(|path| (path, junit::render(document, command, subject))),
        ];
        let mut is_delivered = self.print(document, is_only_an_error);
        for (path, content) in files.into_iter().flatten() {
            let write =
                || std::fs::write(path, content).with_context(|| format!("cannot write {}", path.display()));
            // Checked again, since the run may have written its log there.
            if let Err(error) = check_path(path).and_then(|()| write()) {
                say(&format!("error: {error:#}"));
                is_delivered = false;
            }
        }
        if is_delivered || document.exit_code() != 0 { document.exit_code() } else { NO_VERDICT }
    }

    fn unmasked(&self, text: String) -> String {
        let hashed = crate::secret::mask(&self.typed)
            .into_iter()
            .zip(&self.typed)
            .filter(|(masked, _)| masked.contains("***") && !masked.ends_with("***"));
        hashed.fold(text, |text, (masked, word)| {
            text.replace(&masked, lines_to_text([word.clone()]).trim_end())
        })
    }

    fn print(&self, document: &Document, is_only_an_error: bool) -> bool {
        let mut stdout = std::io::stdout().lock();
        let text = match self.format {
            // An error has gone to standard error, and rows of CSV have been written as they came.
            Format::Csv => String::new(),
            Format::Text if is_only_an_error => String::new(),
            Format::Text => {
                let text = if self.verbose { document.render(Format::Text) } else { document.brief_text() };
                // What goes to a file or a pipe may be published, so only a terminal is shown the typed words.
                let text = if stdout.is_terminal() { self.unmasked(text) } else { text };
                if AutoStream::choice(&stdout) == ColorChoice::Never {
                    text
                } else {
                    coloured(document, &text)
                }
            }
            format => document.render(format),
        };
        let written = stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush());
        if let Some(error) =
            written.as_ref().err().filter(|error| error.kind() != std::io::ErrorKind::BrokenPipe)
        {
            say(&format!("error: cannot write the report: {error}"));
        }
        written.is_ok()
    }
}

fn coloured(document: &Document, text: &str) -> String {
    let colour = [AnsiColor::Green, AnsiColor::Red, AnsiColor::Yellow]
        [usize::from(document.exit_code().min(NO_VERDICT))];
    let (style, word) = (colour.on_default().bold(), document.verdict_word());
    text.replacen(word, &format!("{style}{word}{style:#}"), usize::from(!word.is_empty()))
}

/// An earlier report may be replaced, but not a log that was named by mistake.
fn check_path(path: &Path) -> Result<()> {
    let shown = path.display();
    ensure!(!path.is_dir() && path != Path::new("-"), "{shown} is no file; give the report a file name");
    crate::log::check_path(path, true)?;
    let mut start = Vec::new();
    if path.is_file() {
        std::fs::File::open(path)
            .and_then(|file| file.take(512).read_to_end(&mut start))
            .with_context(|| format!("cannot open {shown}"))?;
    }
    let start = String::from_utf8_lossy(&start);
    let is_report =
        start.starts_with('<') && (start.contains("<title>samerun: ") || start.contains(" name=\"samerun."));
    ensure!(start.is_empty() || is_report, "{shown} exists and is no earlier report; choose another name");
    Ok(())
}

/// Writes to standard error. Unlike `eprintln!`, it does not panic when that is closed.
pub fn say(message: &str) {
    _ = std::io::stderr().write_all(lines_to_text(message.lines().map(String::from)).as_bytes());
}
