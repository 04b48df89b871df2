//! Compiles the kernel with the NVRTC that PyTorch has loaded, so that samerun needs no CUDA toolkit.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use libloading::Library;

pub const KERNEL_NAME: &CStr = c"samerun_fingerprint";

macro_rules! with_their_sources {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("kernel/", $name)))),*] };
}

/// The first includes the others.
const FILES: [(&str, &str); 12] = with_their_sources![
    "kernel.cu",
    "block.h",
    "careful_loop.h",
    "change.h",
    "gathering_loop.h",
    "keys.h",
    "layout.h",
    "main_loop.h",
    "ordinary.h",
    "platform.h",
    "table.h",
    "words.h"
];

/// These are tried when PyTorch has not loaded the library yet.
const LIBRARY_NAMES: [&str; 3] = ["libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so.11.2"];

type Program = *mut c_void;
type Strings = *const *const c_char;

/// The kernel for a GPU of this compute capability, such as 90, in a form that the driver loads.
///
/// That is machine code. For a GPU that is newer than the compiler it is PTX, which the driver finishes.
pub fn compile(capability: u32) -> Result<Vec<u8>> {
    let nvrtc = Nvrtc::load()?;
    let known = nvrtc.capabilities()?.into_iter().filter(|&known| known <= capability).max();
    match known
        .with_context(|| format!("NVRTC no longer compiles for its compute capability {capability}"))?
    {
        same if same == capability => nvrtc.compile(&format!("sm_{same}"), "CUBIN"),
        older => nvrtc.compile(&format!("compute_{older}"), "PTX"),
    }
}

/// Neither library is ever unloaded, since NVRTC keeps state for the whole process.
struct Nvrtc(&'static Library);

impl Nvrtc {
    fn load() -> Result<Self> {
        // SAFETY: these are NVIDIA's own libraries, which PyTorch loads in the same way.
        let load =
            |path: &Path| unsafe { Library::new(path) }.ok().map(|library| &*Box::leak(library.into()));
        let loaded = loaded_library();
        // NVRTC opens its other half by name, and in some of PyTorch's wheels it does not look beside itself.
        let folder = loaded.as_deref().and_then(Path::parent).and_then(|folder| folder.read_dir().ok());
        for entry in folder.into_iter().flatten().flatten() {
            if entry.file_name().to_string_lossy().starts_with("libnvrtc-builtins.so.") {
                load(&entry.path());
            }
        }
        let library = loaded.into_iter().chain(LIBRARY_NAMES.map(PathBuf::from)).find_map(|path| load(&path));
        library.map(Self).context("libnvrtc was not found, though a CUDA build of PyTorch brings it")
    }

    /// # Safety
    ///
    /// `Function` must be the signature that `nvrtc.h` declares for `name`, and `call` must keep to its rules.
    unsafe fn call<Function: Copy>(&self, name: &str, call: impl FnOnce(Function) -> c_int) -> Result<()> {
        // SAFETY: the caller vouches for the signature.
        let function =
            unsafe { self.0.get::<Function>(name) }.with_context(|| format!("NVRTC lacks {name}"))?;
        let status = call(*function);
        ensure!(status == 0, "{name} gave NVRTC error {status}");
        Ok(())
    }

    fn capabilities(&self) -> Result<Vec<u32>> {
        type GetIntegers = unsafe extern "C" fn(*mut u32) -> c_int;
        let mut count = 0;
        // SAFETY: the first call writes one integer, and the second as many as the first has said.
        unsafe {
            self.call("nvrtcGetNumSupportedArchs", |get: GetIntegers| get(&mut count))?;
            let mut capabilities = vec![0; count as usize];
            self.call("nvrtcGetSupportedArchs", |get: GetIntegers| get(capabilities.as_mut_ptr()))?;
            Ok(capabilities)
        }
    }

    fn compile(&self, architecture: &str, product: &str) -> Result<Vec<u8>> {
        type Create = unsafe extern "C" fn(
            *mut Program,
            *const c_char,
            *const c_char,
            c_int,
            Strings,
            Strings,
        ) -> c_int;
        type Compile = unsafe extern "C" fn(Program, c_int, Strings) -> c_int;
        type Destroy = unsafe extern "C" fn(*mut Program) -> c_int;

        let architecture = format!("--gpu-architecture={architecture}");
        let options = [&architecture, "--std=c++17", "--device-as-default-execution-space"];
        let (names, sources) = (c_strings(&FILES.map(|file| file.0))?, c_strings(&FILES.map(|file| file.1))?);
        let options = c_strings(&options)?;
        let [names, sources, options] = [&names, &sources, &options]
            .map(|list| list.iter().map(|text| text.as_ptr()).collect::<Vec<_>>());
        let mut program = std::ptr::null_mut();
        // SAFETY: the strings outlive the calls, each list has the length that is given, and the program is
        // used only between its creation and its destruction.
        unsafe {
            self.call("nvrtcCreateProgram", |create: Create| {
                let headers = FILES.len() as c_int - 1;
                create(
                    &mut program,
                    sources[0],
                    names[0],
                    headers,
                    sources[1..].as_ptr(),
                    names[1..].as_ptr(),
                )
            })?;
            let compiled = self.call("nvrtcCompileProgram", |compile: Compile| {
                compile(program, options.len() as c_int, options.as_ptr())
            });
            let log = self.fetch(program, "ProgramLog").unwrap_or_default();
            let log = String::from_utf8_lossy(&log);
            let complaint =
                log.lines().find(|line| line.contains("error")).unwrap_or("the kernel did not compile");
            let image = compiled.context(complaint.to_owned()).and_then(|()| self.fetch(program, product));
            self.call("nvrtcDestroyProgram", |destroy: Destroy| destroy(&mut program))?;
            image
        }
    }

    /// # Safety
    ///
    /// The program must be alive, and `product` one of those that NVRTC gives as a size and as bytes.
    unsafe fn fetch(&self, program: Program, product: &str) -> Result<Vec<u8>> {
        type Get<Out> = unsafe extern "C" fn(Program, *mut Out) -> c_int;
        let mut size = 0;
        // SAFETY: the second call writes as many bytes as the first has said.
        unsafe {
            self.call(&format!("nvrtcGet{product}Size"), |get: Get<usize>| get(program, &mut size))?;
            let mut bytes = vec![0; size];
            self.call(&format!("nvrtcGet{product}"), |get: Get<u8>| get(program, bytes.as_mut_ptr()))?;
            Ok(bytes)
        }
    }
}

fn c_strings(texts: &[&str]) -> Result<Vec<CString>> {
    texts.iter().map(|&text| Ok(CString::new(text)?)).collect()
}

/// The path of the NVRTC that is in this process already. Its version suits the driver, as PyTorch's does.
fn loaded_library() -> Option<PathBuf> {
    let maps = std::fs::read("/proc/self/maps").ok()?;
    let maps = String::from_utf8_lossy(&maps);
    let mut paths = maps.lines().filter_map(|line| Some(Path::new(&line[line.find('/')?..])));
    let is_nvrtc = |name: &str| name.starts_with("libnvrtc") && !name.starts_with("libnvrtc-builtins");
    paths
        .find(|path| path.file_name().and_then(|name| name.to_str()).is_some_and(is_nvrtc))
        .map(Path::to_owned)
}
