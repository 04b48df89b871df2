//! libtorch's process groups: Gloo for messages between the ranks, and Gloo or NCCL for a model's tensors.

use std::ffi::{CString, c_char, c_int, c_void};
use std::io::Write;
use std::net::{IpAddr, TcpListener};
use std::os::fd::IntoRawFd;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use libloading::Library;
use tch::{Device, Tensor};
use torch_sys::C_tensor;

use super::{Failure, check};

/// `nccl.cpp` as a shared library. It is empty if its headers were not found.
const NCCL_LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libsamerun_nccl.so"));

/// A process's place in a launch, and where it finds the others.
pub struct Seat {
    pub rank: u32,
    pub count: u32,
    pub host: String,
    pub port: u16,
    /// Whether this process serves the store, which `torchrun` otherwise does.
    pub serves_store: bool,
    /// The store of `torchrun` may still hold the keys of an earlier attempt.
    pub attempt: String,
}

/// The shim has the same struct.
#[repr(C)]
struct Joining {
    host: *const c_char,
    prefix: *const c_char,
    make_nccl: *const c_void,
    port: c_int,
    listener: c_int,
    rank: c_int,
    count: c_int,
    timeout_seconds: c_int,
    serves_store: bool,
}

unsafe extern "C" {
    fn samerun_join(joining: &Joining, group: &mut *mut c_void) -> Failure;
    fn samerun_leave(group: *mut c_void) -> Failure;
    fn samerun_gather(
        group: *mut c_void,
        own: *const C_tensor,
        rows: *const C_tensor,
        to_all: bool,
    ) -> Failure;
    fn samerun_sum(group: *mut c_void, tensor: *const C_tensor) -> Failure;
    fn samerun_broadcast(group: *mut c_void, tensor: *const C_tensor) -> Failure;
}

/// All ranks must make the same calls in the same order. It stays until the process ends, unless it is left.
pub struct Group {
    shim: *mut c_void,
    rank: u32,
    count: u32,
}

impl Group {
    /// Waits for all ranks. NCCL needs libtorch's CUDA half to be loaded.
    pub fn join(seat: &Seat, uses_nccl: bool, timeout: Duration) -> Result<Self> {
        let (host, prefix) = (CString::new(&*seat.host)?, CString::new(format!("samerun/{}", seat.attempt))?);
        let make_nccl = if uses_nccl { load_nccl()? } else { std::ptr::null() };
        // libtorch would listen on every address, though only this machine is meant.
        let loopback =
            seat.host.parse().ok().filter(|address| seat.serves_store && IpAddr::is_loopback(address));
        let listener = loopback.map(|address| TcpListener::bind((address, seat.port))).transpose()?;
        let joining = Joining {
            host: host.as_ptr(),
            prefix: prefix.as_ptr(),
            make_nccl,
            port: seat.port.into(),
            listener: listener.map_or(-1, IntoRawFd::into_raw_fd),
            rank: seat.rank.try_into()?,
            count: seat.count.try_into()?,
            timeout_seconds: timeout.as_secs().try_into()?,
            serves_store: seat.serves_store,
        };
        let mut shim = std::ptr::null_mut();
        // SAFETY: the strings outlive the call, and the store takes over the listener.
        check(unsafe { samerun_join(&joining, &mut shim) })?;
        Ok(Self { shim, rank: seat.rank, count: seat.count })
    }

    /// It may wait for the others, so it is only for a group that works.
    pub fn leave(self) -> Result<()> {
        // SAFETY: the pointer is the shim's own, and goes with `self`.
        check(unsafe { samerun_leave(self.shim) })
    }

    /// One row for each rank's vector on the CPU. Without `to_all`, only rank 0 gets any.
    pub fn gather(&self, own: &Tensor, to_all: bool) -> Result<Tensor> {
        let count = if to_all || self.rank == 0 { self.count.into() } else { 0 };
        let rows = Tensor::f_zeros([count, own.numel() as i64], (own.f_kind()?, Device::Cpu))?;
        // SAFETY: a live group and live tensors, as in the calls below.
        check(unsafe { samerun_gather(self.shim, own.as_ptr(), rows.as_ptr(), to_all) })?;
        Ok(rows)
    }

    /// Replaces the tensor by its sum over all ranks.
    pub fn sum(&self, tensor: &Tensor) -> Result<()> {
        // SAFETY: as above.
        check(unsafe { samerun_sum(self.shim, tensor.as_ptr()) })
    }

    /// Replaces the tensor by that of rank 0.
    pub fn broadcast(&self, tensor: &Tensor) -> Result<()> {
        // SAFETY: as above.
        check(unsafe { samerun_broadcast(self.shim, tensor.as_ptr()) })
    }
}

pub fn require_nccl() -> Result<()> {
    ensure!(
        cfg!(has_nccl),
        "this samerun was built without NCCL; pass --distributed-backend gloo, or build it against a CUDA build of \
         PyTorch from pip, which brings NCCL's headers"
    );
    Ok(())
}

/// The address of `samerun_make_nccl`.
fn load_nccl() -> Result<*const c_void> {
    let mut file = tempfile::NamedTempFile::new()?;
    file.write_all(NCCL_LIBRARY)?;
    // SAFETY: the library was built with this binary, against the same libtorch.
    let library = unsafe { Library::new(file.path()) }
        .context("cannot load samerun's part of NCCL; set TMPDIR to a folder from which programs may run")?;
    // SAFETY: only the address is taken, and the library is never unloaded.
    Ok(*unsafe { Box::leak(Box::new(library)).get::<*const c_void>(b"samerun_make_nccl") }?)
}
