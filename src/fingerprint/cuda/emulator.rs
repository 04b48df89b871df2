//! A device made of the host's own memory, and of the kernel as it is compiled for the host.
//!
//! Like a GPU, it is late: a transfer happens only once the host waits for it, or asks after it a second time.
//! So a run that is read this way takes the same paths as on a GPU, and a missing wait shows as an error.
#![allow(unsafe_code)]

use std::collections::{HashMap, VecDeque};

use anyhow::{Context, Result};

use super::device::{Address, Device, Event, PAGES, Stream};
use super::record::Record;
use super::table::Table;

unsafe extern "C" {
    fn samerun_fingerprint(table: *const Table, is_backwards: bool);
}

/// The work that a stream had been given at some moment.
#[derive(Clone, Copy)]
struct Mark {
    stream: Stream,
    commands: u64,
}

enum Command {
    Launch(Box<Table>),
    Download { from: Address, records: usize, page: usize },
    WaitFor(Mark),
}

#[derive(Default)]
struct Commands {
    done: u64,
    waiting: VecDeque<Command>,
}

#[derive(Default)]
pub struct Emulator {
    /// Tests keep their tensors alive, and so can have launches put off like transfers.
    pub puts_off_launches: bool,
    memory: HashMap<Address, Vec<u128>>,
    pages: [Vec<Record>; PAGES],
    streams: HashMap<Stream, Commands>,
    /// Each with whether the host has asked after it.
    events: Vec<Option<(Mark, bool)>>,
    is_backwards: bool,
}

impl Emulator {
    fn push(&mut self, stream: Stream, command: Command) {
        self.streams.entry(stream).or_default().waiting.push_back(command);
    }

    fn end_of(&mut self, stream: Stream) -> Mark {
        let Commands { done, waiting } = self.streams.entry(stream).or_default();
        Mark { stream, commands: *done + waiting.len() as u64 }
    }

    fn run_until(&mut self, mark: Mark) {
        while let Some(commands) = self.streams.get_mut(&mark.stream).filter(|own| own.done < mark.commands)
            && let Some(command) = commands.waiting.pop_front()
        {
            commands.done += 1;
            self.run(command);
        }
    }

    fn run(&mut self, command: Command) {
        match command {
            Command::Launch(table) => {
                self.is_backwards = !self.is_backwards;
                // SAFETY: a table points to live tensors, and to memory that this device has allocated.
                unsafe { samerun_fingerprint(&*table, self.is_backwards) }
            }
            Command::Download { from, records, page } => {
                let from = std::ptr::with_exposed_provenance(from as usize);
                // SAFETY: the queue has allocated room for these records, and any bits are a valid one.
                self.pages[page] = unsafe { std::slice::from_raw_parts(from, records) }.to_vec();
            }
            Command::WaitFor(mark) => self.run_until(mark),
        }
    }
}

impl Device for Emulator {
    fn own_stream(&self) -> Stream {
        Stream(u64::MAX)
    }

    fn free_bytes(&mut self) -> Result<usize> {
        Ok(usize::MAX)
    }

    fn allocate(&mut self, bytes: usize) -> Result<Option<Address>> {
        let mut memory = vec![0u128; bytes.div_ceil(size_of::<u128>())];
        let address = memory.as_mut_ptr().expose_provenance() as Address;
        self.memory.insert(address, memory);
        Ok(Some(address))
    }

    fn free(&mut self, address: Address) -> Result<()> {
        for stream in self.streams.keys().copied().collect::<Vec<_>>() {
            let end = self.end_of(stream);
            self.run_until(end);
        }
        self.memory.remove(&address);
        Ok(())
    }

    fn upload(&mut self, to: Address, bytes: &[u8]) -> Result<()> {
        let memory = self.memory.get_mut(&to).map(|memory| bytemuck::cast_slice_mut::<_, u8>(memory));
        let place = memory.and_then(|memory| memory.get_mut(..bytes.len()));
        place.context("an upload has no room")?.copy_from_slice(bytes);
        Ok(())
    }

    fn is_capturing(&mut self, _: Stream) -> Result<bool> {
        Ok(false)
    }

    fn launch(&mut self, stream: Stream, table: &Table) -> Result<()> {
        self.push(stream, Command::Launch(Box::new(table.clone())));
        // The job's own operators are on no stream, and would not wait for a later launch.
        if !self.puts_off_launches {
            let end = self.end_of(stream);
            self.run_until(end);
        }
        Ok(())
    }

    fn download(&mut self, from: Address, records: usize, page: usize) -> Result<()> {
        self.push(self.own_stream(), Command::Download { from, records, page });
        Ok(())
    }

    fn page(&self, page: usize) -> &[Record] {
        &self.pages[page]
    }

    fn new_event(&mut self) -> Result<Event> {
        self.events.push(None);
        Ok(Event(self.events.len() as u64 - 1))
    }

    fn mark(&mut self, event: Event, stream: Stream) -> Result<()> {
        self.events[event.0 as usize] = Some((self.end_of(stream), false));
        Ok(())
    }

    fn order_after(&mut self, stream: Stream, event: Event) -> Result<()> {
        if let Some((mark, _)) = self.events[event.0 as usize] {
            self.push(stream, Command::WaitFor(mark));
        }
        Ok(())
    }

    fn is_done(&mut self, event: Event) -> Result<bool> {
        let Some((mark, was_asked)) = &mut self.events[event.0 as usize] else { return Ok(true) };
        let mark = *mark;
        if std::mem::replace(was_asked, true) {
            self.run_until(mark);
        }
        Ok(self.streams[&mark.stream].done >= mark.commands)
    }

    fn wait(&mut self, event: Event) -> Result<()> {
        if let Some((mark, _)) = self.events[event.0 as usize] {
            self.run_until(mark);
        }
        Ok(())
    }
}
