//! Opens a file that may be compressed, whatever its name, and compresses another as that one is.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result, ensure};

const GZIP: &[u8] = b"\x1f\x8b";
const ZSTD: &[u8] = b"\x28\xb5\x2f\xfd";
/// The frame without content that `pzstd` puts first.
const ZSTD_SKIPPABLE: &[u8] = b"\x50\x2a\x4d\x18";
/// Real logs shrink by 3 to 30.
const MOST_EXPANSION: u64 = 200;
const FREE_BYTES: u64 = 64 << 20;

pub type Input = Box<dyn BufRead + Send>;

#[derive(Clone, Copy)]
pub enum Compression {
    Gzip,
    Zstd,
}

impl Compression {
    fn of(start: &[u8]) -> Option<Self> {
        match start {
            _ if start.starts_with(GZIP) => Some(Self::Gzip),
            ZSTD | ZSTD_SKIPPABLE => Some(Self::Zstd),
            _ => None,
        }
    }

    /// Goes by the file's content.
    pub fn of_file(path: &Path) -> Option<Self> {
        Self::of(&peek(File::open(path).ok()?, 4).ok()?.0)
    }

    pub fn compress(self, mut input: File, output: &File) -> io::Result<()> {
        match self {
            Self::Gzip => {
                let mut encoder = flate2::write::GzEncoder::new(output, flate2::Compression::default());
                io::copy(&mut input, &mut encoder).and_then(|_| encoder.try_finish())
            }
            Self::Zstd => zstd::stream::copy_encode(input, output, zstd::DEFAULT_COMPRESSION_LEVEL),
        }
    }
}

/// By its name.
pub fn is_compressed(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "gz" || extension == "zst")
}

/// The file's content, decompressed.
pub fn open(path: &Path) -> Result<Input> {
    let name = path.display();
    ensure!(!path.is_dir(), "{name} is a folder; name a log inside it");
    let file = File::open(path).with_context(|| format!("cannot open {name}"))?;
    decompress(file).with_context(|| format!("cannot read {name}"))
}

pub fn decompress(input: impl Read + Send + 'static) -> io::Result<Input> {
    let (start, input) = peek(input, 4)?;
    let consumed = Arc::new(AtomicU64::new(0));
    let counted = |input| Counted { input, consumed: consumed.clone() };
    let decoder: Box<dyn Read + Send> = match Compression::of(&start) {
        Some(Compression::Gzip) => Box::new(flate2::read::MultiGzDecoder::new(counted(input))),
        Some(Compression::Zstd) => Box::new(zstd::Decoder::new(counted(input))?),
        None => return Ok(input),
    };
    Ok(Box::new(BufReader::with_capacity(1 << 16, Expansion { decoder, consumed, produced: 0 })))
}

/// The first bytes, and all of the input again. A pipe cannot be opened twice.
pub fn peek(mut input: impl Read + Send + 'static, count: u64) -> io::Result<(Vec<u8>, Input)> {
    let mut start = Vec::new();
    input.by_ref().take(count).read_to_end(&mut start)?;
    Ok((start.clone(), Box::new(BufReader::with_capacity(1 << 16, Cursor::new(start).chain(input)))))
}

struct Counted {
    input: Input,
    consumed: Arc<AtomicU64>,
}

impl Read for Counted {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.input.read(buffer).inspect(|&count| _ = self.consumed.fetch_add(count as u64, Ordering::Relaxed))
    }
}

struct Expansion {
    decoder: Box<dyn Read + Send>,
    consumed: Arc<AtomicU64>,
    produced: u64,
}

impl Read for Expansion {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.decoder.read(buffer).map_err(|error| {
            io::Error::other(format!("its compression is damaged or cut off ({error}); copy the file again"))
        })?;
        self.produced += count as u64;
        if self.produced > FREE_BYTES.max(MOST_EXPANSION * self.consumed.load(Ordering::Relaxed)) {
            return Err(io::Error::other(format!(
                "it expands beyond the limit of {MOST_EXPANSION} times its size; if it is a log, decompress it first"
            )));
        }
        Ok(count)
    }
}
