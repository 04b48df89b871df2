//! The file that a new log goes to. An existing log is replaced only by a whole new one.

use std::fs::{self, File, OpenOptions, TryLockError};
use std::io::{ErrorKind, Write};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};

pub struct Destination {
    file: File,
    /// Where the bytes go.
    path: PathBuf,
    /// The existing file that `path` will be renamed to.
    replaces: Option<PathBuf>,
    /// Devices and pipes cannot be synced, and are not ours to remove.
    is_regular: bool,
}

impl Destination {
    /// Fails if [`Destination::open`] would refuse the path, without touching it.
    pub fn check(path: &Path, force: bool) -> Result<()> {
        let shown = path.display();
        if path == Path::new("-") {
            bail!("a log cannot go to standard output, which has the report; give it a file name");
        }
        if path.is_dir() {
            bail!("{shown} is a folder; give the log a file name");
        }
        if super::compression::is_compressed(path) {
            bail!(
                "a log is written uncompressed, so that a killed run loses no step; drop the ending of {shown}, and compress it afterwards"
            );
        }
        if path.is_file() && !force {
            bail!("{shown} already exists; choose another name, or pass --force to replace it");
        }
        match path.parent().filter(|folder| !folder.as_os_str().is_empty()) {
            Some(folder) if !folder.is_dir() => {
                bail!("cannot write {shown}: there is no folder {}; create it first", folder.display())
            }
            _ => Ok(()),
        }
    }

    pub fn open(path: &Path, force: bool) -> Result<Self> {
        Self::check(path, force)?;
        let cannot_create = |path: &Path| format!("cannot create {}", path.display());
        if path.exists() && !path.is_file() {
            let file = OpenOptions::new().write(true).open(path).with_context(|| cannot_create(path))?;
            return Ok(Self { file, path: path.into(), replaces: None, is_regular: false });
        }
        if !path.is_file() {
            let file = File::create_new(path).with_context(|| cannot_create(path))?;
            lock(&file, path)?;
            return Ok(Self { file, path: path.into(), replaces: None, is_regular: true });
        }

        let target = if path.is_symlink() { fs::canonicalize(path)? } else { path.into() };
        lock(&File::open(&target).with_context(|| cannot_create(&target))?, &target)?;
        let partial = target.with_added_extension("partial");
        let file = OpenOptions::new().append(true).create(true).open(&partial);
        let file = file.with_context(|| cannot_create(&partial))?;
        lock(&file, &target)?;
        file.set_len(0).with_context(|| cannot_create(&partial))?;
        Ok(Self { file, path: partial, replaces: Some(target), is_regular: true })
    }

    pub fn stream(stream: OwnedFd, name: &str) -> Self {
        Self { file: stream.into(), path: name.into(), replaces: None, is_regular: false }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.file.write_all(bytes).map_err(|error| self.cannot_write(error))
    }

    /// Makes the log durable and, if `replace`, lets it take the old one's place. Returns its path.
    pub fn close(self, replace: bool) -> Result<PathBuf> {
        if self.is_regular {
            self.file.sync_all().map_err(|error| self.cannot_write(error))?;
        }
        let Some(target) = self.replaces.filter(|_| replace) else { return Ok(self.path) };
        fs::rename(&self.path, &target).with_context(|| {
            format!("cannot replace {}; the new log is {}", target.display(), self.path.display())
        })?;
        Ok(target)
    }

    /// Removes a file that never got a header, so that it does not block the next attempt.
    pub fn discard(self) {
        if self.is_regular {
            _ = fs::remove_file(&self.path);
        }
    }

    fn cannot_write(&self, error: std::io::Error) -> anyhow::Error {
        let remedy = match error.kind() {
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge => {
                "; free some space, or write the log to another disk"
            }
            _ => "",
        };
        anyhow!("cannot write {}: {error}{remedy}", self.path.display())
    }
}

fn lock(file: &File, shown: &Path) -> Result<()> {
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => {
            bail!("another process is writing {}; wait for it, or choose another name", shown.display())
        }
        // Some network file systems have no locks, and a log is still wanted there.
        Ok(()) | Err(TryLockError::Error(_)) => Ok(()),
    }
}
