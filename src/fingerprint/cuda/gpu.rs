//! A GPU, through NVIDIA's driver. The driver is loaded only when the first CUDA tensor comes.
#![allow(unsafe_code)]

use std::collections::{BTreeMap, HashSet};
use std::ffi::{CStr, c_void};
use std::ptr::null_mut;
use std::sync::{Mutex, PoisonError};

use anyhow::{Result, bail, ensure};
use cudarc::driver::sys::{self as cuda, CUdevice_attribute, CUresult};

use super::compiler::{self, KERNEL_NAME};
use super::device::{Address, Device, Event, PAGES, RECORDS_PER_PAGE, Stream};
use super::record::Record;
use super::table::Table;

/// As in `kernel/platform.h`.
const THREADS: u32 = 256;

/// The kernel for each compute capability, since compiling takes seconds.
static IMAGES: Mutex<BTreeMap<u32, Vec<u8>>> = Mutex::new(BTreeMap::new());

/// Calls a function of the driver in the GPU's context, and names it in the error.
macro_rules! call {
    ($gpu:expr, $function:ident($($argument:expr),*)) => {
        $gpu.in_context(|| cuda::$function($($argument),*)).and_then(|status| check(stringify!($function), status))
    };
}

pub struct Gpu {
    /// The primary context, which is the one that PyTorch works in.
    context: cuda::CUcontext,
    module: cuda::CUmodule,
    kernel: cuda::CUfunction,
    stream: cuda::CUstream,
    /// Page-locked, without which a download would block the host.
    pages: *mut Record,
    memory: HashSet<Address>,
    events: Vec<cuda::CUevent>,
    /// A forked child must not use its parent's context, not even to free what is in it.
    process: u32,
}

// SAFETY: the driver's handles belong to no thread, and each call makes the context current first.
unsafe impl Send for Gpu {}

fn check(function: &str, status: CUresult) -> Result<()> {
    if status == CUresult::CUDA_SUCCESS {
        return Ok(());
    }
    let mut text = std::ptr::null();
    // SAFETY: the driver gives a static string, or leaves the pointer null.
    let text = unsafe {
        _ = cuda::cuGetErrorString(status, &mut text);
        if text.is_null() { c"unknown" } else { CStr::from_ptr(text) }
    };
    bail!("{function} gave CUDA error {}, {}", status as u32, text.to_string_lossy())
}

impl Gpu {
    pub fn open(index: u32) -> Result<Self> {
        let (mut device, mut context, mut major, mut minor) = (0, null_mut(), 0, 0);
        // SAFETY: the driver is present before it is called, and each pointer is to a live value of its type.
        unsafe {
            ensure!(cuda::is_culib_present(), "no NVIDIA driver was found");
            check("cuInit", cuda::cuInit(0))?;
            check("cuDeviceGet", cuda::cuDeviceGet(&mut device, index as i32))?;
            for (value, attribute) in [
                (&mut major, CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR),
                (&mut minor, CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
            ] {
                check("cuDeviceGetAttribute", cuda::cuDeviceGetAttribute(value, attribute, device))?;
            }
            // It is never released: PyTorch keeps it for the life of the process as well.
            check("cuDevicePrimaryCtxRetain", cuda::cuDevicePrimaryCtxRetain(&mut context, device))?;
        }
        let mut gpu = Self {
            context,
            module: null_mut(),
            kernel: null_mut(),
            stream: null_mut(),
            pages: null_mut(),
            memory: HashSet::new(),
            events: Vec::new(),
            process: std::process::id(),
        };
        gpu.load_kernel((10 * major + minor) as u32)?;
        let (mut stream, mut pages) = (null_mut(), null_mut());
        // SAFETY: both pointers are to live values, and the pages are cleared to the length that they have.
        unsafe {
            // Any other stream would wait for the job's default stream, and make that wait in turn.
            call!(gpu, cuStreamCreate(&mut stream, cuda::CUstream_flags::CU_STREAM_NON_BLOCKING as u32))?;
            gpu.stream = stream;
            call!(gpu, cuMemHostAlloc(&mut pages, PAGES * RECORDS_PER_PAGE * size_of::<Record>(), 0))?;
            gpu.pages = pages.cast();
            gpu.pages.write_bytes(0, PAGES * RECORDS_PER_PAGE);
        }
        Ok(gpu)
    }

    fn load_kernel(&mut self, capability: u32) -> Result<()> {
        let mut images = IMAGES.lock().unwrap_or_else(PoisonError::into_inner);
        let image = match images.remove(&capability) {
            Some(image) => image,
            None => compiler::compile(capability)?,
        };
        let image = images.entry(capability).or_insert(image);
        let (mut module, mut kernel) = (null_mut(), null_mut());
        // SAFETY: the image is whole, as NVRTC gave it, and both pointers are to live values.
        unsafe {
            call!(self, cuModuleLoadData(&mut module, image.as_ptr().cast()))?;
            self.module = module;
            call!(self, cuModuleGetFunction(&mut kernel, module, KERNEL_NAME.as_ptr()))?;
        }
        self.kernel = kernel;
        Ok(())
    }

    /// Leaves the thread as it was. Without the relaxed mode, a query would spoil another thread's graph capture.
    fn in_context(&self, call: impl FnOnce() -> CUresult) -> Result<CUresult> {
        let (mut mode, mut popped) = (cuda::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED, null_mut());
        // SAFETY: the context is retained, and both pointers are to live values.
        unsafe {
            check("cuCtxPushCurrent", cuda::cuCtxPushCurrent_v2(self.context))?;
            let relaxed = cuda::cuThreadExchangeStreamCaptureMode(&mut mode);
            let status = check("cuThreadExchangeStreamCaptureMode", relaxed).map(|()| {
                let status = call();
                _ = cuda::cuThreadExchangeStreamCaptureMode(&mut mode);
                status
            });
            check("cuCtxPopCurrent", cuda::cuCtxPopCurrent_v2(&mut popped))?;
            status
        }
    }
}

fn handle<T>(number: u64) -> *mut T {
    std::ptr::with_exposed_provenance_mut(number as usize)
}

impl Device for Gpu {
    fn own_stream(&self) -> Stream {
        Stream(self.stream.expose_provenance() as u64)
    }

    fn free_bytes(&mut self) -> Result<usize> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: both pointers are to live values.
        unsafe { call!(self, cuMemGetInfo_v2(&mut free, &mut total)) }?;
        Ok(free)
    }

    fn allocate(&mut self, bytes: usize) -> Result<Option<Address>> {
        let mut address = 0;
        // SAFETY: the pointer is to a live value.
        match self.in_context(|| unsafe { cuda::cuMemAlloc_v2(&mut address, bytes) })? {
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => return Ok(None),
            status => check("cuMemAlloc", status)?,
        }
        self.memory.insert(address);
        Ok(Some(address))
    }

    fn free(&mut self, address: Address) -> Result<()> {
        ensure!(self.memory.remove(&address), "memory was freed twice");
        for &event in &self.events {
            // SAFETY: the event is alive. Every launch is followed by one, so none is left running.
            unsafe { call!(self, cuEventSynchronize(event)) }?;
        }
        // SAFETY: this device has allocated the address.
        unsafe { call!(self, cuMemFree_v2(address)) }
    }

    fn upload(&mut self, to: Address, bytes: &[u8]) -> Result<()> {
        // SAFETY: the queue has allocated room for the bytes, which outlive the copy.
        unsafe {
            call!(self, cuMemcpyHtoDAsync_v2(to, bytes.as_ptr().cast(), bytes.len(), self.stream))?;
            call!(self, cuStreamSynchronize(self.stream))
        }
    }

    fn is_capturing(&mut self, stream: Stream) -> Result<bool> {
        let none = cuda::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let mut capture = none;
        // SAFETY: the stream is the job's current one, and the pointer is to a live value.
        match self.in_context(|| unsafe { cuda::cuStreamIsCapturing(handle(stream.0), &mut capture) })? {
            // The default stream answers so while a stream that it synchronises with is being captured.
            CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT => Ok(true),
            status => check("cuStreamIsCapturing", status).map(|()| capture != none),
        }
    }

    fn launch(&mut self, stream: Stream, table: &Table) -> Result<()> {
        let mut arguments = [std::ptr::from_ref(table).cast_mut().cast::<c_void>()];
        let (arguments, stream) = (arguments.as_mut_ptr(), handle(stream.0));
        // SAFETY: the driver copies the table, whose pointers are to live tensors and to this device's memory.
        unsafe {
            call!(
                self,
                cuLaunchKernel(
                    self.kernel,
                    table.tiles(),
                    1,
                    1,
                    THREADS,
                    1,
                    1,
                    0,
                    stream,
                    arguments,
                    null_mut()
                )
            )
        }
    }

    fn download(&mut self, from: Address, records: usize, page: usize) -> Result<()> {
        ensure!(page < PAGES && records <= RECORDS_PER_PAGE, "a download has no room");
        // SAFETY: the page has room for the records, and stays until the stream has been waited for.
        unsafe {
            let to = self.pages.add(page * RECORDS_PER_PAGE).cast();
            call!(self, cuMemcpyDtoHAsync_v2(to, from, records * size_of::<Record>(), self.stream))
        }
    }

    fn page(&self, page: usize) -> &[Record] {
        // SAFETY: the page lies in the allocation, any bits are a valid record, and no download is writing it.
        unsafe {
            std::slice::from_raw_parts(self.pages.add(page % PAGES * RECORDS_PER_PAGE), RECORDS_PER_PAGE)
        }
    }

    fn new_event(&mut self) -> Result<Event> {
        let mut event = null_mut();
        // SAFETY: the pointer is to a live value.
        unsafe {
            call!(self, cuEventCreate(&mut event, cuda::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32))
        }?;
        self.events.push(event);
        Ok(Event(event.expose_provenance() as u64))
    }

    fn mark(&mut self, event: Event, stream: Stream) -> Result<()> {
        // SAFETY: the event is this device's, and the stream has just been given work.
        unsafe { call!(self, cuEventRecord(handle(event.0), handle(stream.0))) }
    }

    fn order_after(&mut self, stream: Stream, event: Event) -> Result<()> {
        // SAFETY: the event is this device's, and the stream is its own or the job's current one.
        unsafe { call!(self, cuStreamWaitEvent(handle(stream.0), handle(event.0), 0)) }
    }

    fn is_done(&mut self, event: Event) -> Result<bool> {
        // SAFETY: the event is this device's.
        match self.in_context(|| unsafe { cuda::cuEventQuery(handle(event.0)) })? {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            status => check("cuEventQuery", status).map(|()| true),
        }
    }

    fn wait(&mut self, event: Event) -> Result<()> {
        // SAFETY: the event is this device's.
        unsafe { call!(self, cuEventSynchronize(handle(event.0))) }
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        if self.process != std::process::id() {
            return;
        }
        // SAFETY: each handle is this device's own and is given up once, after all work that used it has ended.
        // An error here means that the context is lost, and all that was in it.
        unsafe {
            for &event in &self.events {
                _ = call!(self, cuEventSynchronize(event));
                _ = call!(self, cuEventDestroy_v2(event));
            }
            for &address in &self.memory {
                _ = call!(self, cuMemFree_v2(address));
            }
            if !self.pages.is_null() {
                _ = call!(self, cuMemFreeHost(self.pages.cast()));
            }
            if !self.stream.is_null() {
                _ = call!(self, cuStreamDestroy_v2(self.stream));
            }
            if !self.module.is_null() {
                _ = call!(self, cuModuleUnload(self.module));
            }
        }
    }
}
