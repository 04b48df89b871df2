//! Turns users' files into text.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;

/// A byte that is not UTF-8 stands where the exact text matters.
#[derive(Debug, thiserror::Error)]
#[error("line {line} is not UTF-8 text; save the file as UTF-8")]
pub struct NotUtf8 {
    pub line: usize,
}

/// The bytes as UTF-8 without a byte-order mark. Such a mark may name UTF-16, as PowerShell writes it.
pub fn as_utf8(input: impl Read) -> impl Read {
    DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(input)
}

/// A line without the colours and other controls of a terminal.
pub fn without_controls(line: &str) -> String {
    anstream::adapter::strip_str(line).to_string()
}

/// Reads a file in which every character matters, so that a stray byte is an error.
pub fn read(path: &Path) -> Result<String> {
    let read = || {
        let mut bytes = Vec::new();
        as_utf8(File::open(path)?).read_to_end(&mut bytes)?;
        let valid = bytes.utf8_chunks().next().map_or("", |chunk| chunk.valid());
        let text = with_unix_line_ends(valid.split('\0').next().unwrap_or_default().into());
        let is_whole = valid.len() == bytes.len() && !valid.contains('\0');
        ensure!(is_whole, NotUtf8 { line: text.matches('\n').count() + 1 });
        Ok(text)
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

/// The same text with `\n` for every line end.
pub fn with_unix_line_ends(text: String) -> String {
    if text.contains('\r') { text.replace("\r\n", "\n").replace('\r', "\n") } else { text }
}
