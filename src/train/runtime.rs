//! Puts libtorch into strict mode, checks that it took, and describes the environment.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Error, Result, bail, ensure};
use serde_json::{Value, json};
use tch::Device;

use super::Config;
use super::libtorch::{self, cuda};
use crate::log::Settings;
use crate::machine::CUBLAS_WORKSPACE;
use crate::record::precision::{Arithmetic, Operator};

/// Variables that lower precision or vary the thread count behind libtorch's flags, and their harmless values.
const OVERRIDES: [(&str, &str); 5] = [
    ("NVIDIA_TF32_OVERRIDE", "0"),
    ("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "0"),
    ("ONEDNN_DEFAULT_FPMATH_MODE", "strict"),
    ("DNNL_DEFAULT_FPMATH_MODE", "strict"),
    ("OMP_DYNAMIC", "false"),
];

/// `cpu`, `cuda` or `cuda:N`.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct DeviceName(pub Device);

impl DeviceName {
    pub const CPU: Self = Self(Device::Cpu);

    /// The GPU of a task's local rank. Slurm may show each task only its own, which is then number 0.
    pub fn for_task(self, local_rank: u32, may_leave_cpu: bool, gpus: usize) -> Self {
        match self == Self::CPU && !(may_leave_cpu && gpus > 0) {
            true => self,
            false => Self(Device::Cuda(local_rank as usize % gpus.max(1))),
        }
    }
}

impl FromStr for DeviceName {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Ok(Self(match (text, text.strip_prefix("cuda:").map(str::parse::<u8>)) {
            ("cpu", _) => Device::Cpu,
            ("cuda", _) => Device::Cuda(0),
            (_, Some(Ok(index))) => Device::Cuda(index.into()),
            _ => bail!("write cpu, cuda or cuda:N"),
        }))
    }
}

impl TryFrom<String> for DeviceName {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl fmt::Display for DeviceName {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self.0 {
            Device::Cuda(index) => write!(formatter, "cuda:{index}"),
            _ => formatter.write_str("cpu"),
        }
    }
}

impl From<DeviceName> for String {
    fn from(device: DeviceName) -> Self {
        device.to_string()
    }
}

/// The widest kernels that every x86-64 processor since 2013 runs alike.
const PORTABLE: [(&str, &str); 3] =
    [("ATEN_CPU_CAPABILITY", "avx2"), ("MKL_CBWR", "COMPATIBLE"), ("ONEDNN_MAX_CPU_ISA", "AVX2")];

/// Whether `--portable` gives the same bits here as on other such processors.
pub fn can_be_portable() -> bool {
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma");
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// Must be the process's first use of libtorch. Returns the header's environment, and the GPU.
pub fn start(config: &Config, operators: Vec<Operator>) -> Result<(Settings, Option<cuda::Gpu>)> {
    let is_portable = config.portable && can_be_portable();
    let variables =
        PORTABLE.into_iter().filter(|_| is_portable).chain(config.determinism.then_some(CUBLAS_WORKSPACE));
    for (name, value) in variables {
        libtorch::set_variable(name, value)?;
    }
    let gpu = if let Device::Cuda(index) = config.device.0 { Some(cuda::load(index)) } else { None };
    let gpu = gpu
        .transpose()
        .with_context(|| format!("cannot train on {} (pass --device cpu for the CPU)", config.device))?;
    libtorch::keep_freed_memory();
    libtorch::warn_only_once();
    tch::set_num_threads(config.threads.get().into());
    // This seeds the generators of all devices.
    tch::manual_seed(config.seed as i64);
    if config.determinism {
        libtorch::make_strict()?;
    }
    if config.determinism || config.force_fp32 {
        libtorch::use_full_float32()?;
    }
    if config.portable {
        libtorch::avoid_tuned_kernels()?;
    }

    let mut environment = describe(config, gpu.as_ref(), operators)?;
    if config.determinism {
        require_strict(&environment, config.threads.get())?;
    }
    if is_portable {
        let capability = &environment["cpu_capability"];
        ensure!(
            capability == "AVX2",
            "--portable did not take: libtorch has chosen its {capability} kernels already"
        );
        environment.insert("cpu".into(), "any x86-64 with AVX2".into());
    }
    Ok((environment, gpu))
}

fn describe(config: &Config, gpu: Option<&cuda::Gpu>, operators: Vec<Operator>) -> Result<Settings> {
    let mut environment = Settings::new();
    environment.insert("device".into(), if gpu.is_some() { "cuda" } else { "cpu" }.into());
    if let Some(gpu) = gpu {
        environment.insert("gpu".into(), gpu.name.as_str().into());
        environment.insert("cuda_driver".into(), gpu.driver.as_str().into());
        environment.insert("cudnn".into(), tch::utils::version_cudnn().into());
    }
    environment.extend(libtorch::read_flags()?);
    environment.extend(crate::machine::describe());
    environment.shift_remove("PYTHONHASHSEED");
    if tch::utils::has_mkl() {
        environment.shift_remove("OPENBLAS_CORETYPE");
    }
    let arithmetic = Arithmetic {
        lowest_dtype: serde_json::from_value(json!(config.precision))?,
        operators,
        gpu_generation: gpu.map(|gpu| gpu.generation),
    };
    let compute_dtype = arithmetic.compute_dtype(&environment).into();
    environment.insert("compute_dtype".into(), compute_dtype);
    Ok(environment)
}

fn require_strict(environment: &Settings, threads: u16) -> Result<()> {
    let required = json!({
        "threads": threads,
        "deterministic_algorithms": true,
        "cudnn_deterministic": true,
        "cudnn_benchmark": false,
        "mkldnn_deterministic": true,
        "cuda_matmul_fp32_precision": "ieee",
        "cuda_conv_fp32_precision": "ieee",
        "cuda_rnn_fp32_precision": "ieee",
        "mkldnn_matmul_fp32_precision": "ieee",
        "mkldnn_conv_fp32_precision": "ieee",
        "mkldnn_rnn_fp32_precision": "ieee",
        "fp16_reduced_precision_reduction": false,
        "bf16_reduced_precision_reduction": false,
        "fp16_accumulation": false,
        "sdpa_math": true,
        "sdpa_flash": false,
        "sdpa_memory_efficient": false,
        "sdpa_cudnn": false,
        CUBLAS_WORKSPACE.0: CUBLAS_WORKSPACE.1,
    });
    for (name, wanted) in required.as_object().into_iter().flatten() {
        let found = environment.get(name).unwrap_or(&Value::Null);
        ensure!(
            found == wanted,
            "strict mode did not take: {name} reads back as {found}, not {wanted}; pass --no-determinism to run anyway"
        );
    }
    for (name, harmless) in OVERRIDES {
        if let Some(value) = environment.get(name).and_then(Value::as_str) {
            ensure!(
                value.is_empty() || value.eq_ignore_ascii_case(harmless),
                "strict mode did not take: {name}={value} overrides it; unset the variable, or pass --no-determinism"
            );
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_flag_that_did_not_take_is_refused_by_name() {
        libtorch::make_strict().unwrap();
        libtorch::use_full_float32().unwrap();
        let mut strict = libtorch::read_flags().unwrap();
        strict.insert("threads".into(), 1.into());
        strict.insert(CUBLAS_WORKSPACE.0.into(), CUBLAS_WORKSPACE.1.into());
        require_strict(&strict, 1).unwrap();
        for name in strict
            .keys()
            .filter(|name| !["torch", "cpu_capability", "mkldnn_enabled"].contains(&name.as_str()))
        {
            let mut lax = strict.clone();
            lax[name] = "other".into();
            assert!(require_strict(&lax, 1).unwrap_err().to_string().contains(name), "{name}");
        }
    }

    #[test]
    fn a_task_takes_the_gpu_of_its_local_rank() {
        let pick = |name: &str, is_fresh, gpus| {
            name.parse::<DeviceName>().unwrap().for_task(3, is_fresh, gpus).to_string()
        };
        assert_eq!(
            [pick("cpu", true, 8), pick("cuda:5", false, 8), pick("cuda", true, 1)],
            ["cuda:3", "cuda:3", "cuda:0"]
        );
        assert_eq!([pick("cpu", true, 0), pick("cpu", false, 8)], ["cpu", "cpu"]);
    }
}
