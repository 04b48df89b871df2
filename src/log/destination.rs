//! The file or the stream that a log is written to.

use std::fs::{self, File, OpenOptions, TryLockError};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};

use super::replace::resolved;

pub struct Destination {
    output: Output,
    path: PathBuf,
}

enum Output {
    /// It is locked for as long as it is open.
    File(File),
    /// Devices, pipes and sockets cannot be synced or cut, and are not ours to remove.
    Stream(Box<dyn Write + Send>),
}

/// Fails if a file of this name cannot be written, or exists and `may_exist` is not set. It changes nothing.
pub fn check_path(path: &Path, may_exist: bool) -> Result<()> {
    let shown = path.display();
    if path == Path::new("-") {
        bail!("a log cannot go to standard output, which has the report; give it a file name");
    }
    if path.is_dir() {
        bail!("{shown} is a folder; give the log a file name");
    }
    if super::compression::is_compressed(path) && !path.is_file() {
        bail!(
            "a log is written uncompressed, so that a killed run loses no step; drop the ending of {shown}, and compress it afterwards"
        );
    }
    if path.is_file() && !may_exist {
        bail!("{shown} already exists; choose another name, or pass --force to replace it");
    }
    let folder = folder_of(path);
    if !path.exists() && !folder.is_dir() {
        bail!("cannot write {shown}: there is no folder {}; create it first", folder.display());
    }
    Ok(())
}

/// Fails if no file can be made beside `path`, or if another process is writing it.
pub fn check_access(path: &Path) -> Result<()> {
    if path.exists() && !path.is_file() {
        return Ok(());
    }
    let folder = folder_of(path);
    tempfile::tempfile_in(&folder).map_err(|error| {
        anyhow!(
            "cannot write in {}: {}; give the log a path in another folder",
            folder.display(),
            error.kind()
        )
    })?;
    if let Err(error) = OpenOptions::new().append(true).open(path)
        && error.kind() == ErrorKind::PermissionDenied
    {
        bail!("{} is read-only; make it writable, or choose another name", path.display());
    }
    // The launchers of several nodes may ask at once, and a shared lock lets them.
    File::open(path).map_or(Ok(()), |file| require_lock(file.try_lock_shared(), path))
}

pub(super) fn folder_of(path: &Path) -> PathBuf {
    resolved(path).parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(".".as_ref()).into()
}

impl Destination {
    /// An existing file is kept as it is, and is refused unless it `may_exist`.
    pub fn open(path: &Path, may_exist: bool) -> Result<Self> {
        check_path(path, may_exist)?;
        let cannot_create = || format!("cannot create {}", path.display());
        if path.exists() && !path.is_file() {
            let device = OpenOptions::new().write(true).open(path).with_context(cannot_create)?;
            return Ok(Self { output: Output::Stream(Box::new(device)), path: path.into() });
        }
        let file = OpenOptions::new().append(true).create(true).create_new(!may_exist).open(resolved(path));
        let file = file.with_context(cannot_create)?;
        require_lock(file.try_lock(), path)?;
        Ok(Self { output: Output::File(file), path: path.into() })
    }

    pub fn stream(stream: impl Write + Send + 'static, name: &str) -> Self {
        Self { output: Output::Stream(Box::new(stream)), path: name.into() }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn is_file(&self) -> bool {
        matches!(self.output, Output::File(_))
    }

    pub fn append(&mut self, bytes: &[u8]) -> Result<()> {
        let written = match &mut self.output {
            Output::File(file) => file.write_all(bytes),
            Output::Stream(stream) => stream.write_all(bytes),
        };
        written.map_err(|error| cannot_write(&self.path, error))
    }

    pub fn truncate(&mut self, length: u64) -> Result<()> {
        self.with_file(|file| file.set_len(length))
    }

    pub fn sync(&self) -> Result<()> {
        self.with_file(File::sync_all)
    }

    /// Removes a file that is of no use, so that it does not block the next attempt.
    pub fn discard(&self) {
        if self.is_file() {
            _ = fs::remove_file(resolved(&self.path));
        }
    }

    fn with_file(&self, action: impl FnOnce(&File) -> std::io::Result<()>) -> Result<()> {
        match &self.output {
            Output::File(file) => action(file).map_err(|error| cannot_write(&self.path, error)),
            Output::Stream(_) => Ok(()),
        }
    }
}

impl Drop for Destination {
    /// A forked child has the file open too, so closing it would not free the lock.
    fn drop(&mut self) {
        _ = self.with_file(File::unlock);
    }
}

pub(super) fn cannot_write(path: &Path, error: std::io::Error) -> anyhow::Error {
    let remedy = match error.kind() {
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge => {
            "; free some space, or write the log to another disk"
        }
        _ => "",
    };
    anyhow!("cannot write {}: {error}{remedy}", path.display())
}

fn require_lock(attempt: Result<(), TryLockError>, path: &Path) -> Result<()> {
    match attempt {
        Err(TryLockError::WouldBlock) => {
            bail!("another process is writing {}; wait for it, or choose another name", path.display())
        }
        // Some network file systems have no locks, and a log is still wanted there.
        Ok(()) | Err(TryLockError::Error(_)) => Ok(()),
    }
}
