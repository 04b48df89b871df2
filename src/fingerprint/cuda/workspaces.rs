//! The scratch memory of launches. Those of one stream run in order, so they share theirs.

use anyhow::Result;

use super::device::{Address, Device, Event, Stream};
use super::record::Record;
use super::table::{MOST_PIECES, MOST_TILES, Table};

/// Further streams take turns with these.
const COUNT: usize = 4;
const TILE_RECORD_BYTES: usize = MOST_TILES as usize * size_of::<Record>();

struct Workspace {
    tile_records: Address,
    finished_tiles: Address,
    stream: Option<Stream>,
    /// It is marked at each launch, since later the job's stream may be in a capture, or gone.
    last_launch: Event,
    has_unsent_results: bool,
}

/// The one that was used longest ago comes first.
pub struct Workspaces(Vec<Workspace>);

impl Workspaces {
    pub fn new(device: &mut (dyn Device + 'static)) -> Result<Self> {
        let make = |_| {
            let zeros = [0; MOST_PIECES * size_of::<u32>()];
            let finished_tiles = device.require(zeros.len())?;
            device.upload(finished_tiles, &zeros)?;
            Ok(Workspace {
                tile_records: device.require(TILE_RECORD_BYTES)?,
                finished_tiles,
                stream: None,
                last_launch: device.new_event()?,
                has_unsent_results: false,
            })
        };
        (0..COUNT).map(make).collect::<Result<_>>().map(Self)
    }

    pub fn launch(&mut self, device: &mut dyn Device, stream: Stream, table: &mut Table) -> Result<()> {
        let index = match self.0.iter().position(|workspace| workspace.stream == Some(stream)) {
            Some(own) => own,
            None => self.take_over(device, stream)?,
        };
        self.0[index..].rotate_left(1);
        let workspace = &mut self.0[COUNT - 1];
        (table.tile_records, table.finished_tiles) = (workspace.tile_records, workspace.finished_tiles);
        device.launch(stream, table)?;
        workspace.has_unsent_results = true;
        device.mark(workspace.last_launch, stream)
    }

    /// Holds back the device's own stream until every launch so far has ended.
    pub fn order_before_transfer(&mut self, device: &mut dyn Device) -> Result<()> {
        for workspace in self.0.iter_mut().filter(|workspace| workspace.has_unsent_results) {
            device.order_after(device.own_stream(), workspace.last_launch)?;
            workspace.has_unsent_results = false;
        }
        Ok(())
    }

    /// An idle workspace is best, since a busy one makes one of the job's streams wait for another.
    fn take_over(&mut self, device: &mut dyn Device, stream: Stream) -> Result<usize> {
        let mut index = 0;
        while index < COUNT && !device.is_done(self.0[index].last_launch)? {
            index += 1;
        }
        if index == COUNT {
            index = 0;
            device.order_after(stream, self.0[index].last_launch)?;
        }
        self.0[index].stream = Some(stream);
        Ok(index)
    }
}
