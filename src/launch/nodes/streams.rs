//! A rank's log on its way to another node, as numbered pieces in the store.

use std::io::{self, BufReader, Cursor, Read, Write};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};

use anyhow::Result;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use super::store::{Request, Store};
use crate::launch::exchange::locked;
use crate::log::{Header, Reader, Writer};

/// torch's store takes values of up to 8 MiB.
const PIECE_BYTES: usize = 1 << 20;
/// Older pieces are deleted, so the store does not grow with the run.
const PIECES_KEPT: u64 = 64;
/// No piece of base64 is like it.
const END: &str = ".";

pub struct Outgoing {
    name: String,
    /// It is gone once the stream has ended.
    pub writer: Option<Writer>,
    unsent: Unsent,
    pub is_wanted: bool,
    pieces: u64,
    has_ended: bool,
}

#[derive(Clone, Default)]
struct Unsent(Arc<Mutex<Vec<u8>>>);

impl Write for Unsent {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        locked(&self.0).write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Outgoing {
    pub fn new(name: String, header: &Header) -> Result<Self> {
        let unsent = Unsent::default();
        let writer = Some(Writer::to_stream(unsent.clone(), &name, header)?);
        Ok(Self { name, writer, unsent, is_wanted: false, pieces: 0, has_ended: false })
    }

    /// Nothing enters the store until another node has asked for it.
    pub fn publish(&mut self, store: &mut dyn Store) -> Result<()> {
        self.is_wanted = self.is_wanted || store.get(&format!("{}/wanted", self.name))?.is_some();
        if !self.is_wanted || self.has_ended {
            return Ok(());
        }
        let bytes = std::mem::take(&mut *locked(&self.unsent.0));
        self.has_ended = self.writer.is_none();
        let pieces = bytes.chunks(PIECE_BYTES).map(|piece| STANDARD.encode(piece));
        for piece in pieces.chain(self.has_ended.then(|| END.into())) {
            store.ask(Request::Set(&format!("{}/{}", self.name, self.pieces), &piece))?;
            if let Some(old) = self.pieces.checked_sub(PIECES_KEPT) {
                store.ask(Request::Delete((&format!("{}/{old}", self.name),)))?;
            }
            self.pieces += 1;
        }
        Ok(())
    }
}

pub struct Incoming {
    name: String,
    pieces: u64,
    sender: Sender<Vec<u8>>,
}

/// The bytes that have been fetched. To read them waits for more.
pub struct Arriving {
    name: String,
    receiver: Receiver<Vec<u8>>,
    piece: Cursor<Vec<u8>>,
}

impl Incoming {
    pub fn new(name: String, store: &mut dyn Store) -> Result<(Self, Arriving)> {
        store.ask(Request::Set(&format!("{name}/wanted"), "yes"))?;
        let (sender, receiver) = channel();
        Ok((
            Self { name: name.clone(), pieces: 0, sender },
            Arriving { name, receiver, piece: Cursor::default() },
        ))
    }

    /// Returns whether more is to come.
    pub fn fetch(&mut self, store: &mut dyn Store) -> Result<bool> {
        while let Some(piece) = store.get(&format!("{}/{}", self.name, self.pieces))? {
            self.pieces += 1;
            if piece == END || self.sender.send(STANDARD.decode(piece)?).is_err() {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

impl Arriving {
    pub fn open(self) -> Result<Reader> {
        let name = format!("the steps of {}", self.name);
        Reader::new(BufReader::new(self), name)
    }
}

impl Read for Arriving {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.piece.position() == self.piece.get_ref().len() as u64 {
            self.piece = Cursor::new(self.receiver.recv().unwrap_or_default());
        }
        self.piece.read(buffer)
    }
}
