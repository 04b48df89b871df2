//! What the ranks do together.
//!
//! Each exchange begins with a meeting, and all meetings look alike. A rank that has failed goes to the next one with
//! its error, whichever that is, so the others stop there and never wait for it in a collective.

use std::cell::Cell;
use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use tch::Tensor;

use super::Backend;
use crate::fingerprint::{Dtype, Fingerprint};
use crate::train::libtorch::group::{Group, Seat, require_nccl};
use crate::train::models::Named;
use crate::train::{Config, DeviceName};

/// How long a rank waits for one that neither answers nor has hung up. It is SuperBench's.
const PATIENCE: Duration = Duration::from_secs(300);
/// The 25 MiB of PyTorch's DDP, in float32. Another size would add the ranks' terms in another order.
const BUCKET_ELEMENTS: usize = (25 << 20) / 4;

pub struct Team {
    group: Group,
    pub rank: u32,
    pub count: u32,
    state: Cell<State>,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Working,
    /// All ranks know of a failure.
    Stopped,
    /// An exchange has failed, so the ranks may be out of step.
    Broken,
}

impl Team {
    pub fn join(seat: &Seat, backend: Backend) -> Result<Self> {
        let uses_nccl = backend == Backend::Nccl;
        uses_nccl.then(require_nccl).transpose()?;
        let group = Group::join(seat, uses_nccl, PATIENCE).map_err(|error| {
            anyhow!(
                "rank {} cannot join the others at {}:{} ({error:#}); check that all {} ranks have started, that the \
                 port is free, and that GLOO_SOCKET_IFNAME names a network which they share",
                seat.rank,
                seat.host,
                seat.port,
                seat.count
            )
        })?;
        Ok(Self { group, rank: seat.rank, count: seat.count, state: State::Working.into() })
    }

    /// Ranks with other settings would make other calls. Only devices and paths may differ.
    pub fn require_same(&self, config: &Config, first_step: u64) -> Result<()> {
        let shared = Config { device: DeviceName::CPU, model: String::new(), data: None, ..config.clone() };
        let digests = self.meet(
            Fingerprint::of(Dtype::Uint8, &serde_json::to_vec(&(shared, first_step))?).digest() as i64,
        )?;
        let Some(rank) = digests.iter().position(|digest| *digest != digests[0]) else { return Ok(()) };
        self.state.set(State::Stopped);
        bail!("rank {rank} has other settings than rank 0; give all ranks the same flags and files")
    }

    /// Each rank's value, or the error of the first rank that has failed.
    pub fn meet(&self, value: i64) -> Result<Vec<i64>> {
        self.meet_with(value, None)
    }

    /// Averages the gradients, and gives every rank the buffers of rank 0, as PyTorch's DDP does.
    pub fn synchronize(&self, parameters: &[Named], buffers: &[Named]) -> Result<()> {
        let _no_grad = tch::no_grad_guard();
        let gradients = parameters.iter().map(|own| own.tensor.f_grad()).collect::<Result<Vec<_>, _>>()?;
        self.meet(0)?;
        self.exchange(|| {
            let (mut start, mut elements) = (0, 0);
            for (index, gradient) in gradients.iter().enumerate() {
                elements += gradient.numel();
                if elements >= BUCKET_ELEMENTS || index + 1 == gradients.len() {
                    self.average(&gradients[start..=index])?;
                    (start, elements) = (index + 1, 0);
                }
            }
            buffers.iter().try_for_each(|buffer| self.group.broadcast(&buffer.tensor))
        })
    }

    /// Each rank's bytes on rank 0, and nothing on the others.
    pub fn collect(&self, bytes: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        let lengths = self.meet(bytes.len() as i64)?;
        self.gather_bytes(bytes, &lengths, false)
    }

    /// Ends the training. If any rank has failed, all get the same error.
    pub fn settle(&self, failure: Option<Error>) -> Option<Error> {
        match self.state.get() {
            State::Working => self.meet_with(0, failure.map(|own| format!("{own:#}"))).err(),
            State::Stopped | State::Broken => failure,
        }
    }

    pub fn is_broken(&self) -> bool {
        self.state.get() == State::Broken
    }

    /// Hands the exit code of rank 0 to all, and leaves the group.
    pub fn part(self, exit_code: u8) -> Result<u8> {
        ensure!(!self.is_broken(), "rank {} has lost the other ranks", self.rank);
        let exit_code = self.meet(exit_code.into())?[0].try_into()?;
        // The answer stands, however the connections close.
        _ = self.group.leave();
        Ok(exit_code)
    }

    fn average(&self, bucket: &[Tensor]) -> Result<()> {
        let flat = bucket.iter().map(|own| own.f_flatten(0, -1)).collect::<Result<Vec<_>, _>>()?;
        let all = Tensor::f_cat(&flat, 0)?.f_div_scalar_(f64::from(self.count))?;
        self.group.sum(&all)?;
        let sizes: Vec<_> = bucket.iter().map(|own| own.numel() as i64).collect();
        for (gradient, mean) in bucket.iter().zip(all.f_split_with_sizes(sizes, 0)?) {
            gradient.shallow_clone().f_copy_(&mean.f_view_as(gradient)?)?;
        }
        Ok(())
    }

    fn meet_with(&self, value: i64, complaint: Option<String>) -> Result<Vec<i64>> {
        let complaint = complaint.map(|own| format!("rank {}: {own}", self.rank)).unwrap_or_default();
        let pairs: Vec<i64> = self.exchange(|| {
            let rows = self.group.gather(&Tensor::f_from_slice(&[value, complaint.len() as i64])?, true)?;
            Ok(rows.f_flatten(0, -1)?.try_into()?)
        })?;
        let (values, lengths): (Vec<_>, Vec<_>) = pairs.chunks(2).map(|pair| (pair[0], pair[1])).unzip();
        let Some(failed) = lengths.iter().position(|&length| length > 0) else { return Ok(values) };
        let complaints = self.gather_bytes(complaint.into_bytes(), &lengths, true)?;
        self.state.set(State::Stopped);
        bail!("{}", String::from_utf8_lossy(&complaints[failed]))
    }

    fn gather_bytes(&self, mut bytes: Vec<u8>, lengths: &[i64], to_all: bool) -> Result<Vec<Vec<u8>>> {
        self.exchange(|| {
            let longest = usize::try_from(lengths.iter().copied().fold(1, i64::max))?;
            bytes.resize(longest, 0);
            let rows = self.group.gather(&Tensor::f_from_slice(&bytes)?, to_all)?;
            let own_part = |(row, &length): (Tensor, &i64)| Ok(Vec::try_from(row.f_narrow(0, 0, length)?)?);
            rows.f_unbind(0)?.into_iter().zip(lengths).map(own_part).collect()
        })
    }

    fn exchange<T>(&self, calls: impl FnOnce() -> Result<T>) -> Result<T> {
        calls().inspect_err(|_| self.state.set(State::Broken)).with_context(|| {
            format!(
                "rank {} has lost the other ranks; see whether one has died, and check the network",
                self.rank
            )
        })
    }
}
