//! The files of an earlier commit, in a folder of their own. The user's repository is only read.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha256};
use tempfile::TempDir;
use walkdir::WalkDir;

use crate::log::Header;
use crate::verdict::Names;

/// What is not in git is copied up to this size and count, so that the old command does not write into it.
const MOST_COPIED_BYTES: u64 = 256 << 20;
const MOST_COPIED_FILES: usize = 2000;

pub struct Checkout {
    /// It is removed when this is dropped.
    _scratch: TempDir,
    /// The top of the earlier files, and that of the working tree.
    old: PathBuf,
    top: PathBuf,
    /// The files that differ between the two, as seen from the top.
    changed: Vec<PathBuf>,
    /// The files that git neither knows nor ignores. They may be part of the change, and both commands see them.
    pub new_files: Names,
}

impl Checkout {
    pub fn new(revision: &str) -> Result<Self> {
        let top = git(Path::new("."), None, &["rev-parse", "--show-toplevel"])
            .context("--commit needs a git checkout")?;
        let top = PathBuf::from(OsStr::from_bytes(top.trim_ascii_end()));
        let scratch = tempfile::Builder::new().prefix("samerun-commit-").tempdir()?;
        let (old, index) = (scratch.path().join("tree"), scratch.path().join("index"));
        let commit = git(
            &top,
            None,
            &["rev-parse", "--verify", "--end-of-options", &format!("{revision}^{{commit}}")],
        );
        let commit = String::from_utf8(
            commit.with_context(|| format!("{revision} is no commit; git log lists them"))?,
        )?;
        git(&top, Some(&index), &["read-tree", commit.trim()])?;
        git(&top, Some(&index), &["checkout-index", "--all", &format!("--prefix={}/", old.display())])?;
        let listed = |index, words: &[&str]| -> Result<Vec<PathBuf>> {
            let names = git(&top, index, words)?;
            let names = names.split(|&byte| byte == 0).filter(|name| !name.is_empty());
            Ok(names.map(|name| Path::new(OsStr::from_bytes(name)).components().collect()).collect())
        };

        // A submodule is left as an empty folder.
        let mut submodules = listed(Some(&index), &["ls-files", "-z"])?;
        submodules.retain(|name| std::fs::remove_dir(old.join(name)).is_ok());
        let changed = listed(Some(&index), &["ls-files", "-z", "--modified"])?;
        for name in &submodules {
            let status = git(
                &top,
                Some(&index),
                &["diff-files", "--ignore-submodules=untracked", "--", &name.to_string_lossy()],
            )?;
            ensure!(
                status.is_empty(),
                "the submodule {} has changed since {revision}; check that out elsewhere, and give two commands",
                name.display()
            );
        }
        // Data sets and environments are not in git.
        for name in
            listed(None, &["ls-files", "-z", "--others", "--directory"])?.into_iter().chain(submodules)
        {
            if !name.ends_with("__pycache__") && old.join(&name).symlink_metadata().is_err() {
                bring(&top.join(&name), &old.join(&name))
                    .with_context(|| format!("cannot copy {}", name.display()))?;
            }
        }
        let mut new_files = Names::default();
        for name in listed(None, &["ls-files", "-z", "--others", "--directory", "--exclude-standard"])? {
            new_files.add(&name.to_string_lossy());
        }
        Ok(Self { _scratch: scratch, old, top, changed, new_files })
    }

    /// The same command, run in the same place of the earlier files. Those come first on Python's path.
    pub fn command(&self, words: &[String]) -> Result<Vec<OsString>> {
        let here = self.moved(&std::env::current_dir()?.canonicalize()?);
        let given = std::env::var_os("PYTHONPATH").unwrap_or_default();
        let given = std::env::split_paths(&given).filter(|path| !path.as_os_str().is_empty());
        let paths = given.map(|path| self.moved(&path)).chain([self.old.join("src"), self.old.clone()]);
        // The launcher puts its own folder on the path, which must stay first.
        let script = r#"cd "$1" && export PYTHONPATH="${PYTHONPATH%%:*}:$2" && shift 2 && exec env "$@""#;
        let start =
            ["sh".into(), "-c".into(), script.into(), "sh".into(), here.into(), std::env::join_paths(paths)?];
        let [top, old] = [&self.top, &self.old].map(|folder| format!("{}/", folder.display()));
        Ok(start.into_iter().chain(words.iter().map(|word| word.replace(&top, &old).into())).collect())
    }

    /// An installed package may lead back to the working tree, which would then be held to itself.
    pub(super) fn check_imports(&self, header: &Header) -> Result<()> {
        for (name, imported) in &header.code.files {
            for changed in self.changed.iter().filter(|path| path.ends_with(name)) {
                let [old, new] = [&self.old, &self.top].map(|top| digest(&top.join(changed)));
                ensure!(
                    old == new || new.as_ref() != Some(imported),
                    "the earlier commit's run has imported {} from the working tree; put the folder that holds its \
                     package on PYTHONPATH",
                    changed.display()
                );
            }
        }
        Ok(())
    }

    fn moved(&self, path: &Path) -> PathBuf {
        path.strip_prefix(&self.top).map_or(path.into(), |inside| self.old.join(inside))
    }
}

/// Copies a file or a folder if it is small, and else links to it.
fn bring(from: &Path, to: &Path) -> Result<()> {
    let entries: Vec<_> =
        WalkDir::new(from).follow_root_links(false).into_iter().take(MOST_COPIED_FILES).flatten().collect();
    let bytes: u64 = entries.iter().filter_map(|entry| Some(entry.metadata().ok()?.len())).sum();
    to.parent().map(std::fs::create_dir_all).transpose()?;
    if entries.len() == MOST_COPIED_FILES || bytes > MOST_COPIED_BYTES {
        return Ok(symlink(from, to)?);
    }
    for entry in entries {
        let copy: PathBuf = to.join(entry.path().strip_prefix(from)?).components().collect();
        match entry.file_type() {
            kind if kind.is_dir() => std::fs::create_dir(copy)?,
            kind if kind.is_file() => _ = std::fs::copy(entry.path(), copy)?,
            _ => symlink(entry.path(), copy)?,
        }
    }
    Ok(())
}

/// As a log's header has it.
fn digest(file: &Path) -> Option<String> {
    let source = std::fs::read_to_string(file).ok()?.replace("\r\n", "\n");
    Some(Sha256::digest(source)[..8].iter().map(|byte| format!("{byte:02x}")).collect())
}

fn git(folder: &Path, index: Option<&Path>, words: &[&str]) -> Result<Vec<u8>> {
    let mut git = std::process::Command::new("git");
    let done =
        git.current_dir(folder).args(words).envs(index.map(|index| ("GIT_INDEX_FILE", index))).output();
    let done = done.context("cannot run git")?;
    ensure!(done.status.success(), "{}", String::from_utf8_lossy(&done.stderr).trim());
    Ok(done.stdout)
}
