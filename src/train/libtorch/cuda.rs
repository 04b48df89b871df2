//! Loads libtorch's CUDA half, and says why when there is no GPU to use.

use std::ffi::{CStr, c_int};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use libloading::Library;

/// The GPU, as its driver describes it.
pub struct Gpu {
    pub name: String,
    pub driver: String,
    pub memory: usize,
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
    // SAFETY: these are the signatures that cuda.h declares, and each pointer is to a live value
    // of the size that the call is told.
    unsafe {
        let driver = Library::new("libcuda.so.1").ok().context(
            "no NVIDIA driver was found (libcuda.so.1); install one, or start the container with its GPUs",
        )?;
        let driver = &*Box::leak(Box::new(driver));
        let status = driver.get::<unsafe extern "C" fn(u32) -> c_int>(b"cuInit")?(0);
        ensure!(
            status == 0,
            "the NVIDIA driver has no usable GPU (CUDA error {status}); check nvidia-smi and CUDA_VISIBLE_DEVICES"
        );

        let (mut count, mut version, mut device, mut name) = (0, 0, 0, [0u8; 256]);
        driver.get::<unsafe extern "C" fn(*mut c_int) -> c_int>(b"cuDeviceGetCount")?(&mut count);
        ensure!(
            index < count as usize,
            "there are {count} GPUs, numbered from 0; check CUDA_VISIBLE_DEVICES"
        );
        driver.get::<unsafe extern "C" fn(*mut c_int) -> c_int>(b"cuDriverGetVersion")?(&mut version);
        driver.get::<unsafe extern "C" fn(*mut c_int, c_int) -> c_int>(b"cuDeviceGet")?(
            &mut device,
            index as c_int,
        );
        driver.get::<unsafe extern "C" fn(*mut u8, c_int, c_int) -> c_int>(b"cuDeviceGetName")?(
            name.as_mut_ptr(),
            255,
            device,
        );
        let mut memory = 0;
        driver.get::<unsafe extern "C" fn(*mut usize, c_int) -> c_int>(b"cuDeviceTotalMem_v2")?(
            &mut memory,
            device,
        );
        Ok(Gpu {
            memory,
            count: count as usize,
            name: CStr::from_bytes_until_nul(&name)?.to_string_lossy().into_owned(),
            driver: format!("{}.{}", version / 1000, version % 1000 / 10),
        })
    }
}
