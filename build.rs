//! Compiles the CUDA kernel for the host and the libtorch shim, and makes the binary find libtorch with no variable set.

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
    let headers = std::path::Path::new(&libraries).with_file_name("include");
    cc::Build::new()
        .cpp(true)
        .std("c++20")
        .warnings(false)
        .include(&headers)
        .include(headers.join("torch/csrc/api/include"))
        .file(SHIM)
        .compile("samerun_shim");
    println!("cargo::rerun-if-changed={SHIM}");
    println!("cargo::rustc-env=SAMERUN_LIBTORCH_LIB={libraries}");
    println!("cargo::rustc-link-arg=-Wl,-rpath,{libraries}");
    if std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "linux") {
        // An RPATH outranks LD_LIBRARY_PATH, which may point at another PyTorch.
        println!("cargo::rustc-link-arg=-Wl,--disable-new-dtags");
    }
}
