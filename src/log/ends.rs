//! Finds where a log's steps end, and how the log does, without decoding it.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek, SeekFrom};
use std::path::Path;

use anyhow::{Context, Result};

use super::Ending;
use super::seal::Chain;
use super::wire::MAGIC;

/// An end record has little beside its reason.
const LONGEST_END: u64 = 1 << 20;

/// How far a log has come.
#[derive(Debug, PartialEq)]
pub enum Progress {
    CutOff,
    Ended(Ending),
}

/// `None` unless the file is a log as samerun wrote it, and so could be appended to. No seal is checked.
pub fn progress(path: &Path) -> Option<Progress> {
    let mut file = File::open(Some(path).filter(|path| path.is_file())?).ok()?;
    let (mut start, mut tail) = ([0; MAGIC.len()], Vec::new());
    file.read_exact(&mut start).ok().filter(|()| start == MAGIC)?;
    file.seek(SeekFrom::Start(file.metadata().ok()?.len().saturating_sub(LONGEST_END))).ok()?;
    file.read_to_end(&mut tail).ok()?;
    let last_line = tail.trim_ascii_end().rsplit(|&byte| byte == b'\n').next()?;
    Some(serde_json::from_slice(last_line).map_or(Progress::CutOff, Progress::Ended))
}

/// The length of the log up to and with step `last`, and its chain at that point.
pub(super) fn after_step(path: &Path, last: u64) -> Result<(u64, Chain)> {
    let cannot_read = || format!("cannot read {} again", path.display());
    let mut input = BufReader::with_capacity(1 << 16, File::open(path).with_context(cannot_read)?);
    let (mut line, mut length, mut end) = (Vec::new(), 0, None);
    while input.read_until(b'\n', &mut line).with_context(cannot_read)? > 0 && line.ends_with(b"\n") {
        let step = step_of(&line);
        if step > Some(last) {
            break;
        }
        length += line.len() as u64;
        if step.is_some() || end.is_none() {
            end = Chain::after(line.trim_ascii_end()).map(|chain| (length, chain));
        }
        line.clear();
    }
    end.with_context(cannot_read)
}

/// The number in a line that starts like `{"type":"detail","step":12,`.
fn step_of(line: &[u8]) -> Option<u64> {
    let field = line.split(|&byte| byte == b',').nth(1)?;
    std::str::from_utf8(field.strip_prefix(b"\"step\":")?).ok()?.parse().ok()
}
