//! What the queue needs of a GPU, in the terms of CUDA's streams and events.

use anyhow::Result;

use super::record::Record;
use super::table::Table;

/// How many transfers may be under way at once. Each has a page of records on the device and on the host.
pub const PAGES: usize = 8;
pub const RECORDS_PER_PAGE: usize = 4096;

/// An address in the device's memory.
pub type Address = u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Stream(pub u64);

#[derive(Clone, Copy, Debug)]
pub struct Event(pub u64);

/// Only `upload`, `free` and `wait` may block the host. Dropping the device frees all that it has handed out.
pub trait Device: Send {
    /// A stream that nothing else uses.
    fn own_stream(&self) -> Stream;
    fn free_bytes(&mut self) -> Result<usize>;
    /// `None` if the device has no room. The memory holds anything, and is aligned for vectors.
    fn allocate(&mut self, bytes: usize) -> Result<Option<Address>>;
    /// Waits until all launches have ended.
    fn free(&mut self, address: Address) -> Result<()>;
    fn upload(&mut self, to: Address, bytes: &[u8]) -> Result<()>;

    fn is_capturing(&mut self, stream: Stream) -> Result<bool>;
    fn launch(&mut self, stream: Stream, table: &Table) -> Result<()>;
    /// Copies records to the start of one of the host's pages, on the device's own stream.
    fn download(&mut self, from: Address, records: usize, page: usize) -> Result<()>;
    /// Must not be called while a download to this page is under way.
    fn page(&self, page: usize) -> &[Record];

    fn new_event(&mut self) -> Result<Event>;
    /// Makes the event stand for all the work that the stream has been given so far.
    fn mark(&mut self, event: Event, stream: Stream) -> Result<()>;
    /// Holds back the stream's later work until what the event now stands for is done.
    fn order_after(&mut self, stream: Stream, event: Event) -> Result<()>;
    /// An event that was never marked is done.
    fn is_done(&mut self, event: Event) -> Result<bool>;
    fn wait(&mut self, event: Event) -> Result<()>;
}

impl dyn Device {
    /// As [`Device::allocate`], for memory that the queue cannot do without.
    pub fn require(&mut self, bytes: usize) -> Result<Address> {
        self.allocate(bytes)?.ok_or_else(|| anyhow::anyhow!("it has no {} MiB free", bytes.div_ceil(1 << 20)))
    }
}

/// Counts of what a queue has asked of its device.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Traffic {
    pub launches: u64,
    pub transfers: u64,
    /// The times that the host has waited.
    pub waits: u64,
    /// The bytes whose results have come back, and those of them that took the kernel's slow loop.
    pub bytes: u64,
    pub careful_bytes: u64,
}

impl Traffic {
    pub(crate) fn plus(self, other: Self) -> Self {
        Self {
            launches: self.launches + other.launches,
            transfers: self.transfers + other.transfers,
            waits: self.waits + other.waits,
            bytes: self.bytes + other.bytes,
            careful_bytes: self.careful_bytes + other.careful_bytes,
        }
    }
}
