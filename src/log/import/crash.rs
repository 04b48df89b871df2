//! The lines with which Python, a shell or a scheduler tells that a process has died.

use std::sync::LazyLock;

use regex::Regex;

use super::regex;

static NOTICE: LazyLock<Regex> = LazyLock::new(|| {
    let python = r"Traceback \(most recent call last\)|Fatal Python error: |OutOfMemoryError: |Detected KeyboardInterrupt";
    let native =
        r"terminate called (after|without) | panicked at |Watchdog caught collective|Caught signal [0-9]+ \(";
    // A shell names the signal by itself, or after a time or a process, and never inside a sentence.
    let shell = r"(^|[0-9Z\]:] +)(?i:killed|terminated|aborted|bus error|segmentation fault|illegal instruction)(: [0-9]+)?(\s*$|  )|[0-9] Killed |\(core dumped\)";
    let launcher = r"task [0-9]+: Out Of Memory|Exited with exit code [1-9]|\*\*\* (JOB|STEP) .* CANCELLED AT |Detected [0-9]+ oom.kill event|exited on signal [0-9]|exits with return code = -?[1-9]";
    regex(&[python, native, shell, launcher].join("|"))
});

#[derive(Default)]
pub struct Crashes {
    /// Whether the line before has announced an error after which Python goes on.
    is_ignored_error: bool,
}

impl Crashes {
    /// Takes each line in turn.
    pub fn is_shown_by(&mut self, line: &str) -> bool {
        let is_crash = !self.is_ignored_error && NOTICE.is_match(line);
        self.is_ignored_error = line.contains("Exception ignored") || line.contains("--- Logging error ---");
        is_crash
    }
}

/// The line of the last crash, and the text from there on.
pub fn last(text: &str) -> Option<(usize, &str)> {
    let (mut crashes, mut rest, mut last) = (Crashes::default(), text, None);
    for (number, line) in (1..).zip(text.split_inclusive('\n')) {
        last = crashes.is_shown_by(line).then_some((number, rest)).or(last);
        rest = &rest[line.len()..];
    }
    last
}
