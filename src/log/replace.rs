//! Lets new logs take the places of old ones: all of them or none.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::compression::Compression;
use super::destination::{cannot_write, folder_of};

/// As many as Linux follows.
const MOST_LINKS: usize = 40;

/// The file that a link leads to, which need not exist yet.
pub fn resolved(path: &Path) -> PathBuf {
    let follow = |link: &PathBuf| Some(link.parent()?.join(link.read_link().ok()?));
    std::iter::successors(Some(path.to_owned()), follow).take(MOST_LINKS).last().unwrap_or_default()
}

/// Where the log that is to replace `path` is written.
pub fn partial(path: &Path) -> PathBuf {
    resolved(path).with_added_extension("partial")
}

/// Makes the partial log of `path` as private as `model`, and leaves it open to its writer.
pub fn protect_partial(path: &Path, model: &Path) {
    if let Ok(metadata) = model.metadata() {
        _ = fs::set_permissions(partial(path), Permissions::from_mode(metadata.mode() | 0o600));
    }
}

/// Replaces each file by its partial log, and keeps its compression, permissions and owner.
///
/// A file that is new takes those of the first. After an error, all is as it was.
pub fn replace_all(paths: &[PathBuf]) -> Result<()> {
    let mut swaps = Vec::new();
    let outcome = paths.iter().try_for_each(|path| {
        let swap = Swap::new(path, if path.exists() { path } else { &paths[0] });
        let prepared = swap.prepare().map_err(|error| cannot_write(&swap.new, error));
        swaps.push(swap);
        prepared
    });
    let outcome = outcome.and_then(|()| swaps.iter_mut().try_for_each(Swap::carry_out));
    for swap in &swaps {
        match outcome {
            Ok(()) => swap.clean_up(),
            Err(_) => swap.undo(),
        }
    }
    outcome
}

struct Swap {
    target: PathBuf,
    partial: PathBuf,
    /// The file that is renamed: the partial log, or a compressed copy of it.
    new: PathBuf,
    /// It holds the old file until all have been replaced.
    backup: PathBuf,
    model: PathBuf,
    compression: Option<Compression>,
    has_backup: bool,
    is_done: bool,
}

impl Swap {
    fn new(path: &Path, model: &Path) -> Self {
        let (partial, compression) = (partial(path), Compression::of_file(model));
        Self {
            target: resolved(path),
            new: if compression.is_some() { partial.with_added_extension("new") } else { partial.clone() },
            backup: partial.with_added_extension("old"),
            model: model.into(),
            partial,
            compression,
            has_backup: false,
            is_done: false,
        }
    }

    fn prepare(&self) -> std::io::Result<()> {
        if let Some(compression) = self.compression {
            let compressed = File::create(&self.new)?;
            _ = compressed.set_permissions(self.partial.metadata()?.permissions());
            compression.compress(File::open(&self.partial)?, &compressed)?;
            compressed.sync_all()?;
        }
        // Only root can give a file away, and some file systems have neither owners nor permissions.
        if let Ok(old) = self.model.metadata() {
            _ = std::os::unix::fs::chown(&self.new, None, Some(old.gid()));
            _ = std::os::unix::fs::chown(&self.new, Some(old.uid()), None);
            _ = fs::set_permissions(&self.new, old.permissions());
        }
        Ok(())
    }

    fn carry_out(&mut self) -> Result<()> {
        let mut swap = || {
            if self.target.exists() {
                _ = fs::remove_file(&self.backup);
                // A link leaves the old file in place until the rename, but not every file system has them.
                fs::hard_link(&self.target, &self.backup)
                    .or_else(|_| fs::copy(&self.target, &self.backup).map(drop))?;
                self.has_backup = true;
            }
            fs::rename(&self.new, &self.target)
        };
        swap().with_context(|| {
            format!("cannot replace {}; the new log is {}", self.target.display(), self.partial.display())
        })?;
        self.is_done = true;
        Ok(())
    }

    fn clean_up(&self) {
        _ = fs::remove_file(&self.backup);
        _ = fs::remove_file(&self.partial);
        _ = File::open(folder_of(&self.target)).and_then(|folder| folder.sync_all());
    }

    fn undo(&self) {
        if self.is_done {
            _ = fs::rename(&self.target, &self.new);
        }
        if self.has_backup {
            _ = if self.is_done {
                fs::rename(&self.backup, &self.target)
            } else {
                fs::remove_file(&self.backup)
            };
        }
        if self.compression.is_some() {
            _ = fs::remove_file(&self.new);
        }
    }
}
