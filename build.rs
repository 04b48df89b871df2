//! Compiles the CUDA kernel for the host and the libtorch shim, and makes the binary find libtorch with no variable set.

#[cfg(feature = "train")]
use std::path::{Path, PathBuf};

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    compile_kernel_for_host();
    #[cfg(feature = "train")]
    link_libtorch();
}

fn compile_kernel_for_host() {
    const FOLDER: &str = "src/fingerprint/cuda/kernel";
    cc::Build::new()
        .cpp(true)
        .std("c++17")
        // The kernel uses nothing of C++'s library, and the wheel should not depend on it.
        .cpp_link_stdlib(None)
        .flags(["-fno-exceptions", "-fno-strict-aliasing", "-ffp-contract=off", "-xc++"])
        .opt_level(3)
        .file(format!("{FOLDER}/kernel.cu"))
        .compile("samerun_kernel");
    println!("cargo::rerun-if-changed={FOLDER}");
}

#[cfg(feature = "train")]
fn link_libtorch() {
    const SHIM: &str = "src/train/libtorch/shim.cpp";
    let Ok(libraries) = std::env::var("DEP_TCH_LIBTORCH_LIB") else {
        return println!("cargo::error=torch-sys found no libtorch; set LIBTORCH_USE_PYTORCH=1 or LIBTORCH");
    };
    let headers = Path::new(&libraries).with_file_name("include");
    let out = PathBuf::from(std::env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let mut build = cc::Build::new();
    build
        .cpp(true)
        .std("c++20")
        .warnings(false)
        .include(&headers)
        .include(headers.join("torch/csrc/api/include"));
    compile_nccl(&build, Path::new(&libraries), &out.join("libsamerun_nccl.so"));
    build.include(stand_in_for_gloo(&out)).file(SHIM).compile("samerun_shim");
    println!("cargo::rerun-if-changed={SHIM}");
    println!("cargo::rustc-env=SAMERUN_LIBTORCH_LIB={libraries}");
    println!("cargo::rustc-link-arg=-Wl,-rpath,{libraries}");
    if std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "linux") {
        // An RPATH outranks LD_LIBRARY_PATH, which may point at another PyTorch.
        println!("cargo::rustc-link-arg=-Wl,--disable-new-dtags");
    }
}

/// Returns a folder with each header of Gloo that libtorch's own include.
#[cfg(feature = "train")]
fn stand_in_for_gloo(out: &Path) -> PathBuf {
    const NAMES: &str = "src/train/libtorch/gloo_names.h";
    let folder = out.join("stand_ins");
    let include = format!("#include \"{}/{NAMES}\"\n", env!("CARGO_MANIFEST_DIR"));
    for name in ["algorithm", "common/error", "context", "rendezvous/store", "transport/device"] {
        let header = folder.join(format!("gloo/{name}.h"));
        let write =
            || std::fs::create_dir_all(header.with_file_name("")).and(std::fs::write(&header, &include));
        write().expect("OUT_DIR can be written");
    }
    println!("cargo::rerun-if-changed={NAMES}");
    folder
}

/// Leaves the `library` empty unless pip has put NCCL's headers beside a libtorch with CUDA.
///
/// No other copy of them will do, since the layout of libtorch's class depends on their version.
#[cfg(feature = "train")]
fn compile_nccl(build: &cc::Build, libtorch: &Path, library: &Path) {
    const SOURCE: &str = "src/train/libtorch/nccl.cpp";
    println!("cargo::rerun-if-changed={SOURCE}");
    println!("cargo::rustc-check-cfg=cfg(has_nccl)");
    let packages = libtorch.join("../..");
    if libtorch.join("libtorch_cuda.so").exists() && packages.join("nvidia/nccl/include/nccl.h").exists() {
        let of_nvidia =
            packages.join("nvidia").read_dir().into_iter().flatten().flatten().map(|own| own.path());
        // NVIDIA's wheels lack a few of the compiler's headers, which a toolkit has, and Triton too.
        let toolkit = std::env::var_os("CUDA_HOME").map_or("/usr/local/cuda".into(), PathBuf::from);
        let mut command = build.get_compiler().to_command();
        for folder in of_nvidia.chain([toolkit, packages.join("triton/backends/nvidia")]) {
            command.arg("-I").arg(folder.join("include"));
        }
        command.args(["-shared", "-O1", "-s", "-fvisibility=hidden", SOURCE, "-o"]).arg(library);
        command.arg("-L").arg(libtorch).args(["-ltorch_cuda", "-ltorch_cpu", "-lc10", "-Wl,--no-undefined"]);
        if command.status().is_ok_and(|status| status.success()) {
            return println!("cargo::rustc-cfg=has_nccl");
        }
        println!(
            "cargo::warning=train will lack NCCL, since {SOURCE} did not compile; cargo build -vv says why"
        );
    }
    std::fs::write(library, []).expect("OUT_DIR can be written");
}
