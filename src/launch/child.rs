//! Starts the user's command, passes signals on to it, and says how it ended.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, getpgid, getpgrp, kill_process};
use signal_hook::consts::*;
use signal_hook::iterator::Signals;
use signal_hook::low_level::signal_name;

use super::witness::Witness;
use super::{LaunchError, link};
use crate::machine::CUBLAS_WORKSPACE;

/// These ask a job to end, so even with exit code 0 it may not have done all its work.
const INTERRUPTIONS: [i32; 4] = [SIGINT, SIGTERM, SIGHUP, SIGQUIT];
/// Schedulers announce a preemption with these.
const WARNINGS: [i32; 4] = [SIGUSR1, SIGUSR2, SIGXCPU, SIGURG];
const OTHER_SIGNALS: [i32; 5] = [SIGALRM, SIGVTALRM, SIGPROF, SIGWINCH, SIGCONT];
/// A scheduler signals the processes of a job one after another.
const BROADCAST_TIME: Duration = Duration::from_millis(50);

pub struct Ended {
    /// What was wrong with the way the command ended, if anything was.
    pub error: Option<LaunchError>,
    pub was_warned: bool,
    pub pid: u32,
}

pub fn run(words: &[OsString], invitation: &link::Invitation) -> Result<Ended> {
    let (program, arguments) = words.split_first().context("there is no command after --")?;
    let mut python_path = OsString::from(&invitation.folder);
    if let Some(existing) = std::env::var_os("PYTHONPATH").filter(|existing| !existing.is_empty()) {
        python_path.extend([":".into(), existing]);
    }
    let mut command = Command::new(program);
    command.args(arguments).env("PYTHONPATH", python_path).stdout(std::io::stderr());
    command.env(link::VARIABLE, serde_json::to_string(invitation)?);
    if let Some(strict) = invitation.config.determinism {
        command.envs((!strict.only_seeds).then_some(CUBLAS_WORKSPACE)).env("PYTHONHASHSEED", "0");
    }

    let mut passed_on = [&INTERRUPTIONS[..], &WARNINGS, &OTHER_SIGNALS].concat();
    passed_on.retain(|&signal| !is_ignored(signal));
    let mut witnesses = [false, true].map(|stands_apart| Witness::start(&passed_on, stands_apart));
    let mut signals = Signals::new(passed_on.iter().chain(&[SIGCHLD]))?;
    let mut child = command.spawn().with_context(|| format!("cannot run {}", program.display()))?;
    let (pid, mut received, mut due) = (Pid::from_child(&child), BTreeSet::new(), BTreeSet::new());
    let status = loop {
        if let Some(status) = child.try_wait()? {
            break status;
        }
        if due.is_empty() {
            due.extend(signals.wait().filter(|&signal| signal != SIGCHLD));
            received.extend(due.iter().copied());
            continue;
        }
        std::thread::sleep(BROADCAST_TIME);
        let is_in_group = getpgid(Some(pid)) == Ok(getpgrp());
        let [of_group, of_all] =
            witnesses.each_mut().map(|own| own.as_mut().map(Witness::signals).unwrap_or_default());
        let broadcast = if is_in_group { of_group } else { of_all };
        for signal in due.difference(&broadcast).filter_map(|&signal| Signal::from_named_raw(signal)) {
            _ = kill_process(pid, signal);
        }
        let late: BTreeSet<_> = signals.pending().filter(|&signal| signal != SIGCHLD).collect();
        received.extend(late.iter().copied());
        due = &late - &broadcast;
    };
    received.extend(signals.pending());

    let name = |signal| signal_name(signal).unwrap_or("a signal");
    let interruption = INTERRUPTIONS.into_iter().find(|signal| received.contains(signal));
    let error = match (interruption, status.code(), status.signal()) {
        (Some(signal), ..) => Some(LaunchError::Interrupted(name(signal))),
        (_, Some(0), _) => None,
        (_, Some(code), _) => Some(LaunchError::ExitCode(code)),
        (_, _, signal) => Some(LaunchError::Killed(name(signal.unwrap_or_default()))),
    };
    Ok(Ended { error, was_warned: WARNINGS.iter().any(|signal| received.contains(signal)), pid: child.id() })
}

/// A child inherits that a signal is ignored, as `nohup` has it, only if this process sets no handler for it.
fn is_ignored(signal: i32) -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask =
        status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    mask.is_some_and(|mask| mask >> (signal - 1) & 1 == 1)
}
