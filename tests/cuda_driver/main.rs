//! The calls into NVIDIA's driver, against `stand_in.cpp`, and into the real NVRTC.
//!
//! A process has one driver, so the cases run in turn as one test.
#![cfg(feature = "train")]
#![allow(unsafe_code)]

use std::path::{Path, PathBuf};
use std::process::Command;

use libloading::Library;
use samerun::Dtype;
use samerun::record::{Followed, LiveTensor, Location, Observation, Reader, Reading, Subject, TensorView};

#[repr(C)]
enum Fault {
    None,
    WrongBit,
    LostLaunch,
    IllegalAddress,
    OutOfMemory,
    Capture,
    NearlyFull,
}

struct Driver {
    library: Library,
    _nvrtc: Library,
}

impl Driver {
    /// `None` unless PyTorch came with CUDA's header and with NVRTC.
    fn load() -> Option<Self> {
        let nvidia = Path::new(env!("SAMERUN_LIBTORCH_LIB")).join("../../nvidia");
        let find = |folder: &str, is_wanted: fn(&str) -> bool| -> Option<PathBuf> {
            let packages = nvidia.read_dir().ok()?.flatten();
            let mut files = packages
                .filter_map(|package| package.path().join(folder).read_dir().ok())
                .flatten()
                .flatten();
            files.find(|file| is_wanted(&file.file_name().to_string_lossy())).map(|file| file.path())
        };
        let header = find("include", |name| name == "cuda.h")?;
        let nvrtc = find("lib", |name| name.starts_with("libnvrtc.so."))?;
        let (root, built) = (
            Path::new(env!("CARGO_MANIFEST_DIR")),
            Path::new(env!("CARGO_TARGET_TMPDIR")).join("libcuda.so"),
        );
        let compiled = Command::new("c++")
            .args([
                "-std=c++17",
                "-O2",
                "-fno-strict-aliasing",
                "-shared",
                "-fPIC",
                "-Wl,-soname,libcuda.so",
                "-I",
            ])
            .arg(header.parent()?)
            .arg("-I")
            .args([root.join("src/fingerprint/cuda/kernel"), root.join("tests/cuda_driver/stand_in.cpp")])
            .arg("-o")
            .arg(&built)
            .status();
        assert!(compiled.unwrap().success());
        // SAFETY: one has just been built, and the other is NVIDIA's. Once loaded, each is found by its name.
        unsafe { Some(Self { library: Library::new(built).unwrap(), _nvrtc: Library::new(nvrtc).unwrap() }) }
    }

    fn set(&self, fault: Fault) {
        // SAFETY: this is its signature in `stand_in.cpp`.
        unsafe { self.library.get::<extern "C" fn(Fault)>("set_fault") }.unwrap()(fault);
    }

    fn ask<T>(&self, function: &str) -> T {
        // SAFETY: each caller names the type that the function has in `stand_in.cpp`.
        unsafe { self.library.get::<extern "C" fn() -> T>(function) }.unwrap()()
    }
}

static VALUES: [f32; 40_000] = [0.5; 40_000];
const SHAPE: [u64; 1] = [VALUES.len() as u64];

fn read(reader: &mut Reader, index: u32, followed: Option<Followed>) -> anyhow::Result<Reading> {
    let (address, location) = (VALUES.as_ptr().expose_provenance(), Location::Cuda { index, stream: 0 });
    // SAFETY: the stand-in's GPUs read the host's memory, and these values never change.
    reader.read(unsafe { LiveTensor::new(Dtype::Float32, &SHAPE, None, address, location) }, followed)
}

fn start(reader: &mut Reader, index: u32) -> Observation {
    match read(reader, index, None).unwrap() {
        Reading::Started(observation) => observation,
        _ => panic!("{:?}", reader.take_warnings()),
    }
}

fn finish(reader: &mut Reader) -> anyhow::Result<()> {
    let round = reader.send()?;
    reader.wait_for(round)
}

fn two_gpus_are_read_without_a_wait(driver: &Driver) {
    let mut reader = Reader::default();
    let mut observations = vec![start(&mut reader, 0), start(&mut reader, 1)];
    let waits_of_tests: i32 = driver.ask("count_waits");
    observations.extend([start(&mut reader, 1), start(&mut reader, 0)]);
    let round = reader.send().unwrap();
    assert!(!reader.has_arrived(round).unwrap());
    assert_eq!(driver.ask::<i32>("count_waits"), waits_of_tests);
    reader.wait_for(round).unwrap();
    assert_eq!(driver.ask::<i32>("count_waits"), waits_of_tests + 2);
    let view = TensorView { dtype: Dtype::Float32, shape: &SHAPE, bytes: bytemuck::cast_slice(&VALUES) };
    let right = Observation::of(view).unwrap();
    assert!(observations.iter().all(|found| found.same_bits(&right).unwrap()));
    // The reader is dropped with work under way.
    start(&mut reader, 0);
    reader.launch().unwrap();
}

fn a_gpu_that_fails_its_test_is_left_with_one_warning(driver: &Driver) {
    for (fault, index, reason) in [
        (Fault::WrongBit, 0, "the digest or the locator of bool is wrong"),
        (Fault::LostLaunch, 0, "a result came back incomplete or overwritten"),
        (Fault::OutOfMemory, 1, "it has no 1 MiB free"),
        (Fault::None, 2, "cuDeviceGet gave CUDA error 101, another error"),
    ] {
        driver.set(fault);
        let mut reader = Reader::default();
        for _ in 0..2 {
            assert!(matches!(read(&mut reader, index, None), Ok(Reading::NeedsCopy)));
        }
        let warning = format!(
            "cuda:{index} failed the fingerprint's test ({reason}), so its tensors are copied to the host, which is slower"
        );
        assert_eq!(reader.take_warnings(), [warning]);
    }
}

fn a_later_error_is_a_message_and_never_a_fingerprint(driver: &Driver) {
    for (fault, cause) in [
        (Fault::IllegalAddress, "cuEventSynchronize gave CUDA error 700, an illegal memory access"),
        (Fault::LostLaunch, "a result came back incomplete or overwritten"),
    ] {
        let mut reader = Reader::default();
        let observation = start(&mut reader, 1);
        driver.set(fault);
        let message = finish(&mut reader).unwrap_err().to_string();
        assert!(
            message.starts_with(&format!("cannot fingerprint the tensors on cuda:1: {cause}.")),
            "{message}"
        );
        driver.set(Fault::None);
        assert_eq!(finish(&mut reader).unwrap_err().to_string(), message);
        assert!(!observation.has_arrived());
    }
}

fn nothing_is_launched_into_a_capture(driver: &Driver) {
    let mut reader = Reader::default();
    let before = start(&mut reader, 0);
    reader.launch().unwrap();
    driver.set(Fault::Capture);
    assert!(matches!(read(&mut reader, 0, None), Ok(Reading::InCapture)));
    finish(&mut reader).unwrap();
    assert!(before.has_arrived());
}

fn a_full_gpu_has_its_followed_tensors_copied(driver: &Driver) {
    for fault in [Fault::OutOfMemory, Fault::NearlyFull] {
        driver.set(Fault::None);
        let mut reader = Reader::default();
        start(&mut reader, 0);
        driver.set(fault);
        let followed = Followed { name: "x", subject: Subject::Update };
        assert!(matches!(read(&mut reader, 0, Some(followed)), Ok(Reading::NeedsCopy)));
        assert!(reader.take_warnings()[0].starts_with("cuda:0 has no room to keep the previous step"));
        assert!(reader.take_warnings().is_empty());
    }
}

#[test]
fn the_driver_is_called_by_its_rules() {
    let Some(driver) = Driver::load() else { return eprintln!("skipped: this PyTorch came without CUDA") };
    for case in [
        two_gpus_are_read_without_a_wait,
        a_gpu_that_fails_its_test_is_left_with_one_warning,
        a_later_error_is_a_message_and_never_a_fingerprint,
        nothing_is_launched_into_a_capture,
        a_full_gpu_has_its_followed_tensors_copied,
    ] {
        driver.set(Fault::None);
        case(&driver);
        assert!(driver.ask::<bool>("is_thread_as_it_was"));
        assert_eq!(driver.ask::<i32>("count_handles"), 0);
    }
}
