//! Splits a file into lines, and hands out only those whose seal holds.

use std::io::{BufRead, BufReader, ErrorKind, Read};

use anyhow::{Context, Result, bail, ensure};

use super::compression::Input;
use super::seal::Chain;
use super::wire::MAGIC;
use super::{FORMAT_VERSION, Header, LogError};

const LONGEST_LINE: u64 = 256 << 20;
const LONGEST_HEADER: u64 = 16 << 20;
/// Parsed, an item can take forty times the room of its text.
const MOST_ITEMS: usize = 1 << 24;

pub struct SealedLines {
    input: Input,
    chain: Chain,
    line: Vec<u8>,
    pub name: String,
    pub number: u64,
    pub format: u64,
}

impl SealedLines {
    /// Reads as far as the end of the header.
    pub fn start(input: Input, name: String) -> Result<(Self, Header)> {
        let input = Box::new(BufReader::with_capacity(1 << 16, crate::text::as_utf8(input)));
        let mut lines = Self { input, chain: Chain::default(), line: Vec::new(), name, number: 0, format: 0 };
        // A short look first: an unrelated file may be huge, and a newer one may be sealed otherwise.
        lines.read_up_to(64)?;
        lines.format = lines.read_version()?;
        ensure!(lines.complete_line()?, LogError::CutOffInHeader { name: lines.name });
        let header = serde_json::from_slice(&lines.line);
        let header = header.with_context(|| format!("{} has a malformed header", lines.name))?;
        Ok((lines, header))
    }

    /// Moves to the next line. False if the file ends before that line does.
    pub fn advance(&mut self) -> Result<bool> {
        self.line.clear();
        self.complete_line()
    }

    pub fn line(&self) -> &[u8] {
        &self.line
    }

    /// Refuses anything but white space from here on.
    pub fn expect_end(&mut self) -> Result<()> {
        loop {
            self.line.clear();
            self.read_up_to(4096)?;
            ensure!(
                self.line.trim_ascii().is_empty(),
                LogError::GoesOnAfterEnd { name: self.name.clone(), line: self.number }
            );
            if self.line.is_empty() {
                return Ok(());
            }
        }
    }

    fn read_version(&self) -> Result<u64> {
        let name = self.name.clone();
        ensure!(!self.line.is_empty(), LogError::Empty { name });
        let Some(rest) = self.line.strip_prefix(MAGIC) else {
            ensure!(!MAGIC.starts_with(&self.line), LogError::CutOffInHeader { name });
            bail!(LogError::NotALog { name });
        };
        let digits = &rest[..rest.iter().take_while(|byte| byte.is_ascii_digit()).count()];
        // A version that is no number breaks the header's seal, which is checked next.
        let version = String::from_utf8_lossy(digits).parse().unwrap_or(0);
        ensure!(version <= FORMAT_VERSION, LogError::TooNew { name, version });
        Ok(version)
    }

    fn complete_line(&mut self) -> Result<bool> {
        let limit = if self.number == 0 { LONGEST_HEADER } else { LONGEST_LINE };
        if !self.line.ends_with(b"\n") {
            self.read_up_to(limit)?;
        }
        let (name, number) = (&self.name, self.number + 1);
        if self.line.pop_if(|last| *last == b'\n').is_none() {
            ensure!(
                (self.line.len() as u64) < limit,
                "line {number} of {name} is longer than the limit of {} MiB",
                limit >> 20
            );
            return Ok(false);
        }
        ensure!(
            self.line.len() <= MOST_ITEMS || memchr::memchr_iter(b',', &self.line).count() <= MOST_ITEMS,
            "line {number} of {name} has more items than the limit of {MOST_ITEMS}"
        );
        // Git may have converted the line ends.
        self.line.pop_if(|last| *last == b'\r');
        ensure!(self.chain.verify(&self.line), LogError::BrokenSeal { name: name.clone(), line: number });
        self.number = number;
        Ok(true)
    }

    /// As `read_until`, with a search that is several times as fast.
    fn read_up_to(&mut self, limit: u64) -> Result<()> {
        let mut input = self.input.by_ref().take(limit);
        loop {
            let available = match input.fill_buf() {
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                other => other.with_context(|| format!("cannot read {}", self.name))?,
            };
            let end = memchr::memchr(b'\n', available);
            let count = end.map_or(available.len(), |end| end + 1);
            self.line.extend_from_slice(&available[..count]);
            input.consume(count);
            if end.is_some() || count == 0 {
                return Ok(());
            }
        }
    }
}
