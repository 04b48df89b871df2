//! Turns users' files into text.

use std::path::Path;

use anyhow::{Context, Result};

/// A byte that is not UTF-8 stands where the exact text matters.
#[derive(Debug, thiserror::Error)]
#[error("line {line} is not UTF-8 text; save the file as UTF-8")]
pub struct NotUtf8 {
    pub line: usize,
}

/// A file's text.
pub struct Decoded {
    pub text: String,
    /// Whether any byte could not be decoded, and became U+FFFD.
    pub has_stray_bytes: bool,
}

/// Reads UTF-8, or the encoding that a byte-order mark names.
pub fn decode(bytes: &[u8]) -> Decoded {
    let (text, _, has_stray_bytes) = encoding_rs::UTF_8.decode(bytes);
    Decoded { text: text.into_owned(), has_stray_bytes }
}

/// Reads a file in which every character matters, so that a stray byte is an error.
pub fn read(path: &Path) -> Result<String> {
    let read = || {
        let Decoded { text, has_stray_bytes } = decode(&std::fs::read(path)?);
        let text = with_unix_line_ends(text);
        let is_stray = |letter| letter == '\0' || (has_stray_bytes && letter == char::REPLACEMENT_CHARACTER);
        match text.lines().position(|line| line.contains(is_stray)) {
            Some(index) => Err(anyhow::Error::new(NotUtf8 { line: index + 1 })),
            None => Ok(text),
        }
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

/// The same text with `\n` for every line end.
pub fn with_unix_line_ends(text: String) -> String {
    if text.contains('\r') { text.replace("\r\n", "\n").replace('\r', "\n") } else { text }
}
