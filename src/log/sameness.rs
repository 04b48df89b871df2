//! Whether two logs say the same, apart from when and where they were made.

use std::path::Path;

use anyhow::Result;
use serde_json::Value;

use super::compression;
use super::lines::SealedLines;

/// Two equal runs may differ in these. The files of `code` tell whether another commit has changed what ran.
const INCIDENTAL: [&str; 8] =
    ["/seal", "/producer", "/host", "/run", "/job", "/code/git_commit", "/ms", "/context/generators"];

pub fn holds_the_same(old: &Path, new: &Path) -> Result<bool> {
    let open = |path: &Path| SealedLines::start(compression::open(path)?, path.display().to_string());
    let (mut old, mut new) = (open(old)?.0, open(new)?.0);
    while essence(old.line())? == essence(new.line())? {
        match (old.advance()?, new.advance()?) {
            (true, true) => {}
            (old_goes_on, new_goes_on) => return Ok(old_goes_on == new_goes_on),
        }
    }
    Ok(false)
}

fn essence(line: &[u8]) -> Result<Value> {
    let mut record: Value = serde_json::from_slice(line)?;
    for pointer in INCIDENTAL {
        // That a log has no host is a difference, since the user has asked for it.
        if let Some(value) = record.pointer_mut(pointer) {
            *value = value.is_null().into();
        }
    }
    Ok(record)
}
