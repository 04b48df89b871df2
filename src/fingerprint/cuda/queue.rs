//! Takes the tensors of one device: gathers them into tables, launches those, and has the results sent back.

use anyhow::{Result, anyhow, bail};

use super::device::{Device, Stream, Traffic};
use super::previous::PreviousStep;
use super::table::{self, Following, Piece, Table};
use super::transfers::Transfers;
use super::workspaces::Workspaces;
use crate::fingerprint::{Followed, LiveTensor, Location, Observation, Reading, Round, Subject};

pub struct Queue {
    name: String,
    pub(super) device: Box<dyn Device>,
    workspaces: Workspaces,
    pub(super) transfers: Transfers,
    pub(super) previous: PreviousStep,
    /// The pieces that wait for their launch, which are all for one stream.
    table: Box<Table>,
    stream: Stream,
    /// After an error no result can be trusted, so every later call gives that error again.
    failure: Option<String>,
    lacks_memory: bool,
    has_warned: bool,
}

impl Queue {
    pub(super) fn new(name: &str, mut device: Box<dyn Device>) -> Result<Self> {
        Ok(Self {
            name: name.into(),
            workspaces: Workspaces::new(&mut *device)?,
            transfers: Transfers::new(&mut *device)?,
            previous: PreviousStep::default(),
            table: Box::default(),
            stream: device.own_stream(),
            failure: None,
            lacks_memory: false,
            has_warned: false,
            device,
        })
    }

    pub fn read(&mut self, tensor: LiveTensor, followed: Option<Followed>) -> Result<Reading> {
        self.guarded(|queue| queue.add(tensor, followed))
    }

    pub fn launch(&mut self) -> Result<()> {
        self.guarded(Self::launch_table)
    }

    pub fn send(&mut self, round: Round) -> Result<()> {
        self.guarded(Self::send_page)?;
        self.transfers.end_round(round);
        Ok(())
    }

    pub fn has_arrived(&mut self, round: Round) -> Result<bool> {
        self.guarded(|queue| queue.transfers.has_arrived(&mut *queue.device, round))
    }

    pub fn wait_for(&mut self, round: Round) -> Result<()> {
        self.guarded(|queue| queue.transfers.wait_for(&mut *queue.device, round))
    }

    pub fn traffic(&self) -> Traffic {
        self.transfers.traffic
    }

    pub fn take_warning(&mut self) -> Option<String> {
        let is_news = self.lacks_memory && !std::mem::replace(&mut self.has_warned, true);
        is_news.then(|| {
            format!(
                "{} has no room to keep the previous step for the metrics, so some tensors are copied to the \
                 host, which is slower",
                self.name
            )
        })
    }

    /// The bare cause of the error that has ended this queue, if one has.
    pub(super) fn failure(&self) -> Option<&str> {
        self.failure.as_deref()
    }

    fn guarded<T>(&mut self, action: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let outcome = match &self.failure {
            None => action(self),
            Some(failure) => Err(anyhow!(failure.clone())),
        };
        outcome.or_else(|error| {
            let failure = self.failure.insert(format!("{error:#}"));
            bail!(
                "cannot fingerprint the tensors on {}: {failure}. CUDA also reports the errors of the job's own \
                 kernels here, so run it again with SAMERUN_FINGERPRINT=host to tell whose this is",
                self.name
            )
        })
    }

    fn add(&mut self, tensor: LiveTensor, followed: Option<Followed>) -> Result<Reading> {
        let stream = match tensor.location {
            Location::Cuda { stream, .. } => Stream(stream),
            Location::Cpu => Stream(0),
        };
        if stream != self.stream {
            self.launch_table()?;
            self.stream = stream;
        }
        if self.table.tiles() == 0 && self.device.is_capturing(stream)? {
            return Ok(Reading::InCapture);
        }
        let (observation, values) =
            (Observation::awaited(tensor.dtype, tensor.shape, tensor.part), tensor.value_count());
        if values == 0 {
            observation.settle(Default::default(), Default::default());
            return Ok(Reading::Started(observation));
        }
        let Some(dimensions) = table::dimensions_of(&tensor) else { return Ok(Reading::NeedsCopy) };
        let Some((previous, following)) = self.follow(followed, values)? else {
            self.lacks_memory = true;
            return Ok(Reading::NeedsCopy);
        };
        let has_change = followed
            .is_some_and(|followed| followed.subject == Subject::Gradient || following == Following::Update);

        let mut spans = table::spans_of(&tensor, dimensions, followed.is_some()).into_iter().peekable();
        while let Some(span) = spans.next() {
            let mut pieces = Piece::of_span(&tensor, &span).peekable();
            while let Some(mut piece) = pieces.next() {
                if self.transfers.is_page_full() {
                    self.send_page()?;
                }
                if !self.table.has_room_for(&piece, &span.dimensions) {
                    self.launch_table()?;
                }
                (piece.previous, piece.following) = (previous + 4 * span.values.start, following);
                let is_last = pieces.peek().is_none() && spans.peek().is_none();
                self.transfers.expect(&mut piece, has_change, is_last.then(|| observation.clone()));
                self.table.push(piece, &span.dimensions);
            }
        }
        Ok(Reading::Started(observation))
    }

    /// `None` if the tensor is followed and the device has no room for that.
    fn follow(&mut self, followed: Option<Followed>, values: u64) -> Result<Option<(u64, Following)>> {
        let Some(followed) = followed else { return Ok(Some((0, Following::NotFollowed))) };
        if self.previous.is_resized(followed.name, values) {
            self.launch_table()?;
            self.transfers.traffic.waits += 1;
        }
        self.previous.copy_of(&mut *self.device, followed, values)
    }

    fn launch_table(&mut self) -> Result<()> {
        if self.table.tiles() > 0 {
            self.workspaces.launch(&mut *self.device, self.stream, &mut self.table)?;
            self.transfers.traffic.launches += 1;
            self.table.clear();
        }
        Ok(())
    }

    fn send_page(&mut self) -> Result<()> {
        self.launch_table()?;
        self.workspaces.order_before_transfer(&mut *self.device)?;
        self.transfers.send_page(&mut *self.device)
    }
}
