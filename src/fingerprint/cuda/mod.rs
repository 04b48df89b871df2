//! The fused kernel, and what feeds it. `docs/gpu.md` describes the design.

pub mod compiler;
mod device;
mod emulator;
mod gpu;
mod previous;
mod queue;
mod record;
mod route;
mod self_test;
mod table;
#[cfg(test)]
mod tests;
mod transfers;
mod workspaces;

use anyhow::Result;

pub use device::Traffic;
pub(super) use queue::Queue;

use device::Device;

/// A queue on this GPU, or else on the host. If there can be none, the error is the warning for the user.
pub(super) fn open(gpu: Option<u32>) -> Result<Queue, String> {
    match gpu {
        Some(index) => tested(&format!("cuda:{index}"), gpu::Gpu::open(index)),
        None => tested("cpu", Ok(emulator::Emulator::default())),
    }
}

fn tested(name: &str, device: Result<impl Device + 'static>) -> Result<Queue, String> {
    let queue = device.and_then(|device| self_test::run(Queue::new(name, Box::new(device))?));
    queue.map_err(|error| {
        format!(
            "{name} failed the fingerprint's test ({error:#}), so its tensors are copied to the host, which is slower"
        )
    })
}
