//! Starts the user's command, passes signals on to it, and says how it ended.

use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, kill_process};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithOrigin;
use signal_hook::low_level::signal_name;

use super::{LaunchError, link};
use crate::machine::CUBLAS_WORKSPACE;

/// Returns what was wrong with the way the command ended, if anything was.
pub fn run(words: &[OsString], invitation: &link::Invitation) -> Result<Option<LaunchError>> {
    let link::Invitation { folder, config, .. } = invitation;
    let (program, arguments) = words.split_first().context("there is no command after --")?;
    std::fs::write(folder.join("sitecustomize.py"), include_str!("sitecustomize.py"))
        .with_context(|| format!("cannot write to {}", folder.display()))?;
    let mut python_path = OsString::from(folder);
    if let Some(existing) = std::env::var_os("PYTHONPATH").filter(|existing| !existing.is_empty()) {
        python_path.extend([":".into(), existing]);
    }
    let mut command = Command::new(program);
    command.args(arguments).env("PYTHONPATH", python_path).stdout(std::io::stderr());
    command.env(link::VARIABLE, serde_json::to_string(invitation)?);
    if config.determinism.is_some() {
        command.env(CUBLAS_WORKSPACE.0, CUBLAS_WORKSPACE.1).env("PYTHONHASHSEED", "0");
    }

    let mut signals = SignalsInfo::<WithOrigin>::new([SIGINT, SIGTERM, SIGHUP, SIGCHLD])?;
    let mut child = command.spawn().with_context(|| format!("cannot run {}", program.display()))?;
    let mut interruption = None;
    let status = loop {
        for origin in signals.wait().filter(|origin| origin.signal != SIGCHLD) {
            interruption = Some(origin.signal);
            // The terminal's Ctrl-C has reached the child already, and a second would cut its clean-up short.
            if let (Some(_), Some(signal)) = (origin.process, Signal::from_named_raw(origin.signal)) {
                _ = kill_process(Pid::from_child(&child), signal);
            }
        }
        if let Some(status) = child.try_wait()? {
            break status;
        }
    };
    let name = |signal| signal_name(signal).unwrap_or("a signal");
    Ok(match (interruption, status.code(), status.signal()) {
        // A script may catch the signal and leave early with exit code 0.
        (Some(signal), ..) => Some(LaunchError::Interrupted(name(signal))),
        (_, Some(0), _) => None,
        (_, Some(code), _) => Some(LaunchError::ExitCode(code)),
        (_, _, signal) => Some(LaunchError::Killed(name(signal.unwrap_or_default()))),
    })
}
