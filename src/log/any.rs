//! Tells our own logs from other tools' by their content.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result};

use super::import::{self, Hints, Scalars};
use super::{Reader, compression};

/// Enough for a byte-order mark and the start of a header, in UTF-16 too.
const SNIFFED: u64 = 64;

/// A log of any tool.
pub enum Log {
    Own(Box<Reader>),
    /// One for each node or run that the file holds, and at least one.
    Foreign(Vec<Scalars>),
}

impl Log {
    /// Opens a file, a folder of TensorBoard events, or a run of Weights & Biases or MLflow.
    pub fn open(path: &Path, hints: &Hints) -> Result<Self> {
        let name = path.display().to_string();
        match import::read_in_place(path, hints).with_context(|| format!("cannot read {name}"))? {
            Some(nodes) => Ok(Self::Foreign(nodes)),
            None => Self::from_plain(compression::open(path)?, name, hints),
        }
    }

    /// Reads a log from anywhere. Messages call it `name`.
    pub fn new(input: impl Read + Send + 'static, name: String, hints: &Hints) -> Result<Self> {
        let input = compression::decompress(input).with_context(|| format!("cannot read {name}"))?;
        Self::from_plain(input, name, hints)
    }

    fn from_plain(input: compression::Input, name: String, hints: &Hints) -> Result<Self> {
        let cannot_read = || format!("cannot read {name}");
        let (start, input) = compression::peek(input, SNIFFED).with_context(cannot_read)?;
        if Reader::recognises(&start) {
            return Ok(Self::Own(Box::new(Reader::new(input, name)?)));
        }
        Ok(Self::Foreign(import::read(&start, input, &name, hints).with_context(cannot_read)?))
    }
}
