//! The one way in for a running job's tensors, on whichever device they are.

use std::collections::BTreeMap;

use anyhow::{Result, bail};

use super::cpu::history::History;
use super::cuda::{self, Queue, Traffic};
use super::{Fingerprint, Followed, LiveTensor, Location, Observation, Part, TensorView};

const VARIABLE: &str = "SAMERUN_FINGERPRINT";

/// Which tensors the CUDA kernel reads.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum KernelUse {
    #[default]
    OnGpus,
    Never,
    /// CPU tensors too, by the kernel as it is compiled for the host.
    Always,
}

impl KernelUse {
    pub fn from_environment() -> Result<Self> {
        match std::env::var(VARIABLE).unwrap_or_default().as_str() {
            "" => Ok(Self::OnGpus),
            "host" => Ok(Self::Never),
            "device" => Ok(Self::Always),
            other => bail!("{VARIABLE} is {other}; set it to host or device, or unset it"),
        }
    }
}

/// What came of asking for a tensor to be read.
pub enum Reading {
    Started(Observation),
    /// The caller must make a contiguous copy on the CPU, and give that to [`Reader::read_on_host`].
    NeedsCopy,
    /// Its stream is being captured into a CUDA graph, so the tensor has no values yet.
    InCapture,
}

/// Stands for everything that was read before one call of [`Reader::send`].
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
pub struct Round(u64);

/// Reads CPU tensors at once, and has each GPU read its own without waiting for it.
#[derive(Default)]
pub struct Reader {
    kernel_use: KernelUse,
    /// How many threads may read a large CPU tensor.
    pub threads: usize,
    history: History,
    /// By the GPU's index, where `None` is the CPU. A device that is not to be trusted has no queue.
    queues: BTreeMap<Option<u32>, Option<Queue>>,
    round: Round,
    warnings: Vec<String>,
}

impl Reader {
    pub fn new(kernel_use: KernelUse) -> Self {
        Self { kernel_use, ..Self::default() }
    }

    /// Tensors that are read between two calls of [`Reader::launch`] share their launches.
    pub fn read(&mut self, tensor: LiveTensor, followed: Option<Followed>) -> Result<Reading> {
        let reading = match self.queue_for(tensor.location) {
            Some(queue) => queue.read(tensor, followed)?,
            None => Reading::NeedsCopy,
        };
        match (reading, tensor.view()) {
            (Reading::NeedsCopy, Some(view)) => {
                self.read_part(view, tensor.part, followed).map(Reading::Started)
            }
            (reading, _) => Ok(reading),
        }
    }

    pub fn read_on_host(&mut self, tensor: TensorView, followed: Option<Followed>) -> Result<Observation> {
        self.read_part(tensor, None, followed)
    }

    /// Reads a tensor on the CPU, which may be this part of a larger one.
    pub fn read_part(
        &mut self,
        tensor: TensorView,
        part: Option<&Part>,
        followed: Option<Followed>,
    ) -> Result<Observation> {
        tensor.check()?;
        let fingerprint = match part.and_then(|part| part.at) {
            Some(at) => Fingerprint::of_shard(tensor.dtype, tensor.bytes, at, self.threads),
            None => Fingerprint::in_threads(tensor.dtype, tensor.bytes, self.threads),
        };
        let change = followed.map(|followed| self.history.replace(followed, tensor));
        Ok(Observation::known(tensor, part, fingerprint, change.unwrap_or_default()))
    }

    /// Starts the work on all that has been read. Only after this may those tensors change.
    pub fn launch(&mut self) -> Result<()> {
        // An error must not keep another queue from giving up its tensors.
        self.open_queues().map(Queue::launch).fold(Ok(()), Result::and)
    }

    /// Has the results so far sent to the host, as soon as each device has them.
    pub fn send(&mut self) -> Result<Round> {
        let round = self.round;
        self.open_queues().try_for_each(|queue| queue.send(round))?;
        self.round.0 += 1;
        Ok(round)
    }

    /// Completes the observations whose results have come, and says whether that is the whole round.
    pub fn has_arrived(&mut self, round: Round) -> Result<bool> {
        self.open_queues().try_fold(true, |all, queue| Ok(queue.has_arrived(round)? && all))
    }

    /// Completes the round's observations, for which it waits once on each device.
    pub fn wait_for(&mut self, round: Round) -> Result<()> {
        self.open_queues().try_for_each(|queue| queue.wait_for(round))
    }

    /// Says which tensors have to be copied to the host, and why. Each warning is given once.
    pub fn take_warnings(&mut self) -> Vec<String> {
        let of_queues = self.queues.values_mut().flatten().filter_map(Queue::take_warning);
        self.warnings.drain(..).chain(of_queues).collect()
    }

    /// What has been asked of all devices since their tests.
    pub fn traffic(&self) -> Traffic {
        self.queues.values().flatten().map(Queue::traffic).fold(Traffic::default(), Traffic::plus)
    }

    fn open_queues(&mut self) -> impl Iterator<Item = &mut Queue> {
        self.queues.values_mut().flatten()
    }

    fn queue_for(&mut self, location: Location) -> Option<&mut Queue> {
        let gpu = match (location, self.kernel_use) {
            (_, KernelUse::Never) | (Location::Cpu, KernelUse::OnGpus) => return None,
            (Location::Cpu, KernelUse::Always) => None,
            (Location::Cuda { index, .. }, _) => Some(index),
        };
        let open = || cuda::open(gpu).map_err(|warning| self.warnings.push(warning)).ok();
        self.queues.entry(gpu).or_insert_with(open).as_mut()
    }
}
