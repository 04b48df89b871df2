//! Loads libtorch's CUDA half, and says why when there is no GPU to use.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use cudarc::driver::result as driver;
use cudarc::driver::sys::{self, CUdevice_attribute};
use libloading::Library;

/// The GPU, as its driver describes it.
pub struct Gpu {
    pub name: String,
    pub driver: String,
    pub memory: usize,
    /// The major number of its compute capability.
    pub generation: u32,
    /// How many GPUs the process sees.
    pub count: usize,
}

/// How many GPUs to expect: none without NVIDIA's device file or if they are hidden, and at least
/// one otherwise, so that a broken driver is an error and not a quiet run on the CPU.
pub fn expected_gpus() -> usize {
    let is_hidden =
        std::env::var("CUDA_VISIBLE_DEVICES").is_ok_and(|visible| visible.is_empty() || visible == "-1");
    let has_device_file = Path::new("/dev/nvidiactl").exists();
    if is_hidden { 0 } else { ask_driver(0).map_or(usize::from(has_device_file), |gpu| gpu.count) }
}

/// Must come before any other libtorch call: the linker drops `libtorch_cuda`, and libtorch keeps
/// its stub for good once it has looked for CUDA in vain.
pub fn load(index: usize) -> Result<Gpu> {
    let path = Path::new(env!("SAMERUN_LIBTORCH_LIB")).join("libtorch_cuda.so");
    ensure!(
        path.exists(),
        "this samerun was built against a libtorch without CUDA; build it against a CUDA build of PyTorch"
    );
    // SAFETY: this is the libtorch that the binary was linked against.
    let library =
        unsafe { Library::new(&path) }.with_context(|| format!("cannot load {}", path.display()))?;
    // It has registered operators, so it must stay for the life of the process.
    std::mem::forget(library);
    ensure!(
        tch::utils::has_cudart(),
        "libtorch_cuda is loaded, but libtorch was used before that and ignores it"
    );

    let gpu = ask_driver(index)?;
    ensure!(
        (index as i64) < tch::Cuda::device_count(),
        "the driver sees {}, but libtorch cannot use it; the driver (CUDA {}) may be too old for this libtorch",
        gpu.name,
        gpu.driver
    );
    Ok(gpu)
}

fn ask_driver(index: usize) -> Result<Gpu> {
    ensure!(
        // SAFETY: this only tries to load NVIDIA's driver.
        unsafe { sys::is_culib_present() },
        "no NVIDIA driver was found (libcuda.so.1); install one, or start the container with its GPUs"
    );
    if let Err(error) = driver::init() {
        bail!(
            "the NVIDIA driver has no usable GPU (CUDA error {}); check nvidia-smi and CUDA_VISIBLE_DEVICES",
            error.0 as u32
        );
    }
    let count = driver::device::get_count()? as usize;
    ensure!(index < count, "there are {count} GPUs, numbered from 0; check CUDA_VISIBLE_DEVICES");
    let (device, mut version) = (driver::device::get(index as i32)?, 0);
    let major = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR;
    // SAFETY: the device is one that the driver gave, and the pointer is to a live integer.
    let (memory, generation) = unsafe {
        sys::cuDriverGetVersion(&mut version).result()?;
        (driver::device::total_mem(device)?, driver::device::get_attribute(device, major)? as u32)
    };
    Ok(Gpu {
        memory,
        generation,
        count,
        name: driver::device::get_name(device)?,
        driver: format!("{}.{}", version / 1000, version % 1000 / 10),
    })
}
