//! Lets a second thread read lines and check their seals, which is half the work of reading a log.

use std::ops::Range;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};

use anyhow::{Result, bail};

use super::lines::SealedLines;

const BATCH_BYTES: usize = 1 << 18;
/// Several longer ones are not to be held at once.
const LONGEST_LINE: usize = 1 << 22;
const STOPPED: &str = "internal error, please report it: the thread that reads a log has stopped";

/// Gives the same lines and errors, in the same order, with a second thread and without.
pub struct Lines {
    pub name: String,
    pub number: u64,
    source: Source,
}

enum Source {
    Here(Box<SealedLines>),
    Ahead { messages: Receiver<Message>, batch: Vec<u8>, line: Range<usize> },
}

enum Message {
    /// Whole lines, each with its line feed.
    Batch(Vec<u8>),
    /// The thread has met the end, an error or a long line, and hands the reading back.
    Last(Box<SealedLines>, Result<bool>),
}

impl Lines {
    pub fn new(lines: SealedLines) -> Self {
        Self { name: lines.name.clone(), number: lines.number, source: Source::Here(lines.into()) }
    }

    /// Not for a pipe, whose lines would wait for their batch to fill.
    pub fn read_ahead(&mut self) {
        if std::thread::available_parallelism().is_ok_and(|cores| cores.get() == 1) {
            return;
        }
        let ((start, started), (sender, messages)) = (sync_channel(1), sync_channel(2));
        let work = move || started.recv().map(|lines| send_all(lines, &sender)).is_ok();
        if matches!(self.source, Source::Here(_)) && std::thread::Builder::new().spawn(work).is_ok() {
            let ahead = Source::Ahead { messages, batch: Vec::new(), line: 0..0 };
            if let Source::Here(lines) = std::mem::replace(&mut self.source, ahead) {
                _ = start.send(lines);
            }
        }
    }

    /// Moves to the next line. False if the file ends before that line does.
    pub fn advance(&mut self) -> Result<bool> {
        self.number += 1;
        let (messages, batch, line) = match &mut self.source {
            Source::Here(lines) => return lines.advance(),
            Source::Ahead { messages, batch, line } => (messages, batch, line),
        };
        while line.end == batch.len() {
            match messages.recv() {
                Ok(Message::Batch(next)) => (*batch, *line) = (next, 0..0),
                Ok(Message::Last(lines, outcome)) => {
                    self.source = Source::Here(lines);
                    return outcome;
                }
                Err(_) => bail!(STOPPED),
            }
        }
        *line =
            line.end..memchr::memchr(b'\n', &batch[line.end..]).map_or(batch.len(), |end| line.end + end + 1);
        Ok(true)
    }

    pub fn line(&self) -> &[u8] {
        match &self.source {
            Source::Here(lines) => lines.line(),
            Source::Ahead { batch, line, .. } => batch[line.clone()].trim_ascii_end(),
        }
    }

    /// Refuses anything but white space after the end record.
    pub fn expect_end(&mut self) -> Result<()> {
        match &mut self.source {
            Source::Here(lines) => lines.expect_end(),
            Source::Ahead { .. } => bail!(STOPPED),
        }
    }
}

fn send_all(mut lines: Box<SealedLines>, sender: &SyncSender<Message>) {
    let mut batch = Vec::new();
    loop {
        let outcome = lines.advance();
        let line = lines.line();
        if !matches!(outcome, Ok(true)) || line.len() > LONGEST_LINE || line.starts_with(b"{\"type\":\"end\"")
        {
            _ = sender.send(Message::Batch(batch)).and_then(|()| sender.send(Message::Last(lines, outcome)));
            return;
        }
        if batch.len() + line.len() >= BATCH_BYTES {
            let full = std::mem::replace(&mut batch, Vec::with_capacity(BATCH_BYTES));
            if sender.send(Message::Batch(full)).is_err() {
                return;
            }
        }
        batch.extend(line);
        batch.push(b'\n');
    }
}
