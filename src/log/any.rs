//! Tells our own logs from other tools' by their content.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result};

use super::import::{self, Scalars, tensorboard};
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
    /// Opens a file, or a folder of TensorBoard events.
    pub fn open(path: &Path) -> Result<Self> {
        let name = path.display().to_string();
        if path.is_dir() {
            let scalars = tensorboard::read_folder(path).with_context(|| format!("cannot read {name}"))?;
            return Ok(Self::Foreign(vec![scalars]));
        }
        Self::from_plain(compression::open(path)?, name)
    }

    /// Reads a log from anywhere. Messages call it `name`.
    pub fn new(input: impl Read + Send + 'static, name: String) -> Result<Self> {
        Self::from_plain(compression::decompress(input).with_context(|| format!("cannot read {name}"))?, name)
    }

    fn from_plain(input: compression::Input, name: String) -> Result<Self> {
        let cannot_read = || format!("cannot read {name}");
        let (start, input) = compression::peek(input, SNIFFED).with_context(cannot_read)?;
        if Reader::recognises(&start) {
            return Ok(Self::Own(Box::new(Reader::new(input, name)?)));
        }
        Ok(Self::Foreign(import::read(&start, input, &name).with_context(cannot_read)?))
    }
}
