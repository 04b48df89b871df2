//! Tells a signal that was sent to `record` alone from one that the job has had too.
//!
//! A signal does not say whether it went to one process, or to all of a group or of a cgroup. So a shell that
//! nobody would signal by itself idles beside the job, and reports what it gets.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStdout, Command, Stdio};

pub struct Witness {
    shell: Child,
    lines: BufReader<ChildStdout>,
}

impl Witness {
    /// `None` on a system without a shell. One that `stands_apart` has a process group of its own.
    pub fn start(signals: &[i32], stands_apart: bool) -> Option<Self> {
        let traps: String =
            signals.iter().map(|signal| format!("trap 'echo {signal}; had=1' {signal}; ")).collect();
        // A signal makes `read` fail as the end of its input does, which comes when `record` is gone.
        let script =
            format!("{traps}while had=; do if read -r line; then echo; else [ \"$had\" ] || exit; fi; done");
        let mut command = Command::new("/bin/sh");
        command
            .args(["-c", &script])
            .env_clear()
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null());
        if stands_apart {
            command.process_group(0);
        }
        let mut shell = command.spawn().ok()?;
        let mut witness = Self { lines: BufReader::new(shell.stdout.take()?), shell };
        // The first answer shows that the traps are set.
        witness.signals();
        Some(witness)
    }

    /// The signals that it has had since it was last asked.
    pub fn signals(&mut self) -> BTreeSet<i32> {
        if self.shell.stdin.as_mut().is_none_or(|input| input.write_all(b"\n").is_err()) {
            return BTreeSet::new();
        }
        (&mut self.lines).lines().map_while(|line| line.ok()?.parse().ok()).collect()
    }
}

impl Drop for Witness {
    fn drop(&mut self) {
        _ = self.shell.kill().and_then(|()| self.shell.wait());
    }
}
