//! The frame of a `.wandb` file: a header, and then LevelDB's log format with plain CRC-32.

use std::io::Read;

use anyhow::{Result, ensure};

use crate::log::compression::Input;
use crate::log::import::LARGEST_RECORD;

pub const MAGIC: &[u8] = b":W&B\xe1\xbe";
/// A file with typed values has version 1, and any other has 0.
const NEWEST_VERSION: u8 = 1;
/// No fragment crosses the end of a block. The file's header is part of the first.
const BLOCK: usize = 32 << 10;
/// A checksum, a length and a kind.
const HEAD: usize = 7;
const WHOLE: u8 = 1;
const FIRST: u8 = 2;
const MIDDLE: u8 = 3;
const LAST: u8 = 4;

pub struct Records {
    input: Input,
    block: Vec<u8>,
    position: usize,
    record: Vec<u8>,
    /// Of the latest record, from 1.
    pub number: usize,
    /// The file ends inside a record.
    pub is_cut_off: bool,
}

pub fn damaged(number: usize) -> String {
    format!("record {number} is damaged; copy the file again")
}

impl Records {
    pub fn new(input: Input) -> Result<Self> {
        let mut records =
            Self { input, block: Vec::new(), position: 0, record: Vec::new(), number: 0, is_cut_off: false };
        records.read_block()?;
        ensure!(
            records.block.starts_with(MAGIC),
            "it has no header of Weights & Biases; copy the file again"
        );
        let version = records.block.get(MAGIC.len()).copied().unwrap_or(0);
        ensure!(
            version <= NEWEST_VERSION,
            "it has version {version} of the format of Weights & Biases, which is too new; update samerun, \
             or export the history as CSV"
        );
        records.position = records.block.len().min(MAGIC.len() + 1);
        Ok(records)
    }

    fn read_block(&mut self) -> Result<()> {
        self.block.clear();
        self.position = 0;
        self.input.by_ref().take(BLOCK as u64).read_to_end(&mut self.block)?;
        Ok(())
    }

    pub fn read(&mut self) -> Result<Option<&[u8]>> {
        self.record.clear();
        self.number += 1;
        let mut has_begun = false;
        loop {
            if BLOCK - self.position < HEAD {
                self.read_block()?;
            }
            let rest = &self.block[self.position..];
            let Some((&[sum @ .., low, high, kind], rest)) = rest.split_first_chunk::<HEAD>() else {
                self.is_cut_off = has_begun || !rest.is_empty();
                return Ok(None);
            };
            let length = usize::from(u16::from_le_bytes([low, high]));
            let kinds = if has_begun { [MIDDLE, LAST] } else { [WHOLE, FIRST] };
            let end = self.position + HEAD + length;
            ensure!(kinds.contains(&kind) && end <= BLOCK, damaged(self.number));
            let Some(data) = rest.get(..length) else {
                self.is_cut_off = true;
                return Ok(None);
            };
            // The checksum covers the kind, which is the byte before the data.
            let covered = &self.block[self.position + HEAD - 1..end];
            ensure!(crc32fast::hash(covered) == u32::from_le_bytes(sum), damaged(self.number));
            ensure!(
                (self.record.len() + length) as u64 <= LARGEST_RECORD,
                "record {} is larger than the limit of {} MiB",
                self.number,
                LARGEST_RECORD >> 20
            );
            self.record.extend_from_slice(data);
            (self.position, has_begun) = (end, true);
            if kind == WHOLE || kind == LAST {
                return Ok(Some(&self.record));
            }
        }
    }
}
