//! The parts of a log's environment that do not come from PyTorch.

use crate::log::Settings;

/// The variable that makes cuBLAS deterministic, if it is set before CUDA starts.
pub const CUBLAS_WORKSPACE: (&str, &str) = ("CUBLAS_WORKSPACE_CONFIG", ":4096:8");

/// Variables that change which kernels run, or in which order they add. Those that only set a
/// thread count are left out: the count itself is read back.
const VARIABLES: [&str; 21] = [
    "ATEN_CPU_CAPABILITY",
    "CUBLAS_WORKSPACE_CONFIG",
    "CUBLASLT_WORKSPACE_SIZE",
    "DNNL_DEFAULT_FPMATH_MODE",
    "DNNL_MAX_CPU_ISA",
    "MKL_CBWR",
    "MKL_DYNAMIC",
    "MKL_ENABLE_INSTRUCTIONS",
    "NCCL_ALGO",
    "NCCL_NVLS_ENABLE",
    "NCCL_PROTO",
    "NVIDIA_TF32_OVERRIDE",
    "OMP_DYNAMIC",
    "OMP_THREAD_LIMIT",
    "ONEDNN_DEFAULT_FPMATH_MODE",
    "ONEDNN_MAX_CPU_ISA",
    "OPENBLAS_CORETYPE",
    "PYTHONHASHSEED",
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",
    "TORCH_BLAS_PREFER_CUBLASLT",
    "TORCH_CUDNN_V8_API_DISABLED",
];

/// The processor, and the variables that matter.
pub fn describe() -> Settings {
    let mut machine = Settings::new();
    machine.insert("architecture".into(), std::env::consts::ARCH.into());
    machine.extend(processor().map(|name| ("cpu".into(), name.into())));
    for name in VARIABLES {
        machine.extend(std::env::var(name).ok().map(|value| (name.into(), value.into())));
    }
    machine
}

/// Virtual machines share one model name across generations, so the numbers go with it.
fn processor() -> Option<String> {
    let info = std::fs::read_to_string("/proc/cpuinfo").ok()?;
    let field = |wanted: &str| {
        let mut fields = info.lines().filter_map(|line| line.split_once(':'));
        fields.find(|(name, _)| name.trim() == wanted).map(|(_, value)| value.trim())
    };
    match field("model name").zip(field("cpu family").zip(field("model"))) {
        Some((name, (family, model))) => Some(format!("{name} (family {family}, model {model})")),
        None => Some(format!("implementer {}, part {}", field("CPU implementer")?, field("CPU part")?)),
    }
}
