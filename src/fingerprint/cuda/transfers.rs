//! Brings records to the host, a page at a time, and completes the observations that wait for them.

use std::collections::VecDeque;

use anyhow::{Result, ensure};

use super::device::{Address, Device, Event, PAGES, RECORDS_PER_PAGE, Traffic};
use super::record::Record;
use super::table::Piece;
use crate::fingerprint::{Change, Fingerprint, Observation, Round};

/// What is known of a record before it comes.
pub struct Awaited {
    stamps: u64,
    bytes: u64,
    has_change: bool,
    /// Only a tensor's last piece has it.
    completes: Option<Observation>,
}

struct Transfer {
    page: usize,
    /// A page that filled up before its round was sent belongs to the next round that is.
    round: Option<Round>,
    awaited: Vec<Awaited>,
}

/// The pages are used in turns.
pub struct Transfers {
    first_page: Address,
    arrivals: Vec<Event>,
    filling: Transfer,
    under_way: VecDeque<Transfer>,
    last_stamp: u32,
    /// The pieces that have come of a tensor whose last piece has not.
    unfinished: (Fingerprint, Change),
    pub traffic: Traffic,
}

impl Transfers {
    pub fn new(device: &mut (dyn Device + 'static)) -> Result<Self> {
        Ok(Self {
            first_page: device.require(PAGES * RECORDS_PER_PAGE * size_of::<Record>())?,
            arrivals: (0..PAGES).map(|_| device.new_event()).collect::<Result<_>>()?,
            filling: Transfer { page: 0, round: None, awaited: Vec::new() },
            under_way: VecDeque::new(),
            last_stamp: 0,
            unfinished: Default::default(),
            traffic: Traffic::default(),
        })
    }

    pub fn is_page_full(&self) -> bool {
        self.filling.awaited.len() == RECORDS_PER_PAGE
    }

    /// Gives the piece its record, and a stamp by which to tell that record from what the memory held before.
    pub fn expect(&mut self, piece: &mut Piece, has_change: bool, completes: Option<Observation>) {
        self.last_stamp = self.last_stamp % u32::MAX + 1;
        (piece.record, piece.stamp) = (self.address_of(self.filling.awaited.len()), self.last_stamp);
        let stamps = u64::from(piece.stamp) * u64::from(piece.tiles());
        self.filling.awaited.push(Awaited { stamps, bytes: piece.bytes_of_span(), has_change, completes });
    }

    /// The device's own stream must already be held back until the page's records are written.
    pub fn send_page(&mut self, device: &mut dyn Device) -> Result<()> {
        let page = self.filling.page;
        if self.filling.awaited.is_empty() {
            return Ok(());
        }
        device.download(self.address_of(0), self.filling.awaited.len(), page)?;
        device.mark(self.arrivals[page], device.own_stream())?;
        self.traffic.transfers += 1;
        let next = Transfer { page: (page + 1) % PAGES, round: None, awaited: Vec::new() };
        self.under_way.push_back(std::mem::replace(&mut self.filling, next));
        // The next page is still in use only if the host has run that far ahead of the device.
        if self.under_way.len() == PAGES && !self.take_if_done(device)? {
            self.wait_and_take(device, 1)?;
        }
        Ok(())
    }

    pub fn end_round(&mut self, round: Round) {
        for transfer in &mut self.under_way {
            transfer.round.get_or_insert(round);
        }
    }

    pub fn has_arrived(&mut self, device: &mut dyn Device, round: Round) -> Result<bool> {
        while self.count_up_to(round) > 0 && self.take_if_done(device)? {}
        Ok(self.count_up_to(round) == 0)
    }

    pub fn wait_for(&mut self, device: &mut dyn Device, round: Round) -> Result<()> {
        self.wait_and_take(device, self.count_up_to(round))
    }

    fn address_of(&self, record: usize) -> Address {
        self.first_page + ((self.filling.page * RECORDS_PER_PAGE + record) * size_of::<Record>()) as u64
    }

    fn count_up_to(&self, round: Round) -> usize {
        self.under_way.iter().take_while(|transfer| transfer.round.is_some_and(|own| own <= round)).count()
    }

    fn take_if_done(&mut self, device: &mut dyn Device) -> Result<bool> {
        let is_done = device.is_done(self.arrivals[self.under_way[0].page])?;
        self.take(device, usize::from(is_done))?;
        Ok(is_done)
    }

    /// Transfers share one stream, so it is enough to wait for the last.
    fn wait_and_take(&mut self, device: &mut dyn Device, count: usize) -> Result<()> {
        if count > 0 {
            self.traffic.waits += 1;
            device.wait(self.arrivals[self.under_way[count - 1].page])?;
        }
        self.take(device, count)
    }

    fn take(&mut self, device: &dyn Device, count: usize) -> Result<()> {
        for Transfer { page, awaited, .. } in self.under_way.drain(..count) {
            for (awaited, record) in awaited.into_iter().zip(device.page(page)) {
                ensure!(record.stamps == awaited.stamps, "a result came back incomplete or overwritten");
                self.traffic.bytes += awaited.bytes;
                self.traffic.careful_bytes += record.careful_bytes;
                self.unfinished.0.add(&record.fingerprint());
                if awaited.has_change {
                    self.unfinished.1.add(&record.change());
                }
                if let Some(observation) = awaited.completes {
                    let (fingerprint, change) = std::mem::take(&mut self.unfinished);
                    observation.settle(fingerprint, change);
                }
            }
        }
        Ok(())
    }
}
