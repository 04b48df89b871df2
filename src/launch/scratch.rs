//! The folder through which `record` and the processes under it find each other, and the marks left in it.

use std::fs::{File, Permissions};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::LaunchError;

pub const SOCKET: &str = "socket";
const SITECUSTOMIZE: &str = "sitecustomize.py";
/// It holds the reason why the run is no longer recorded. `sitecustomize.py` may write it too.
const PROBLEM: &str = "problem";
/// It holds what a widened script has raised, since a process that fails before its first step has no link.
const RAISED: &str = "raised";

pub struct Scratch {
    folder: tempfile::TempDir,
    /// systemd's cleaner spares a folder that is locked.
    _lock: Option<File>,
}

impl Scratch {
    pub fn new() -> Result<Self> {
        // A socket's path may have about a hundred bytes, and a colon would split the entry of PYTHONPATH.
        let is_usable = |parent: &PathBuf| {
            parent.is_absolute() && parent.to_str().is_some_and(|text| text.len() < 70 && !text.contains(':'))
        };
        let make = |parent| {
            let mut builder = tempfile::Builder::new();
            let folder = builder
                .prefix("samerun-")
                .permissions(Permissions::from_mode(0o700))
                .tempdir_in(parent)
                .ok()?;
            std::fs::write(folder.path().join(SITECUSTOMIZE), include_str!("sitecustomize.py"))
                .ok()
                .map(|()| folder)
        };
        let folder = [std::env::temp_dir(), "/tmp".into()].into_iter().filter(is_usable).find_map(make);
        let folder = folder.context(LaunchError::NoScratchFolder)?;
        let lock = File::open(folder.path()).ok().filter(|lock| lock.try_lock().is_ok());
        Ok(Self { folder, _lock: lock })
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    /// Whether a process that started late may have found no way to `record`.
    pub fn was_cleaned(&self) -> bool {
        [SITECUSTOMIZE, SOCKET].iter().any(|name| !self.path().join(name).exists())
    }

    /// Goes by the marks that `sitecustomize.py` left. `ended` is what was wrong with the command's end.
    pub fn why_nothing_was_recorded(
        &self,
        ended: Option<LaunchError>,
        step_on: super::StepOn,
    ) -> LaunchError {
        let has = |mark: &str| self.path().join(mark).exists();
        match ended {
            Some(_) if let Ok(reason) = std::fs::read_to_string(self.path().join(RAISED)) => {
                LaunchError::ProcessFailed(reason)
            }
            Some(error) => LaunchError::EndedBeforeTraining(error.into()),
            None if has("imported-torch") => LaunchError::NeverStepped(step_on),
            None if has("started-python") => LaunchError::NeverImportedTorch,
            None => LaunchError::NoPython,
        }
    }
}

/// Leaves word that the run is no longer recorded. Only the first process to do so warns the user.
pub fn give_up(folder: &Path, reason: &str) {
    match File::create_new(folder.join(PROBLEM)) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => return,
        created => _ = created.and_then(|mut mark| mark.write_all(reason.as_bytes())),
    }
    let warning = format!("samerun: warning: {reason}. The job goes on unrecorded, and gets no verdict.\n");
    _ = std::io::stderr().write_all(warning.as_bytes());
}

/// The reason, if any process has given up.
pub fn problem(folder: &Path) -> Option<LaunchError> {
    let reason = std::fs::read(folder.join(PROBLEM)).ok()?;
    Some(LaunchError::NotRecorded(String::from_utf8_lossy(&reason).into()))
}

/// This file holds the step after which the rank's process had done all its work.
pub fn resting_mark(folder: &Path, rank: u32) -> PathBuf {
    folder.join(format!("resting-{rank}"))
}
