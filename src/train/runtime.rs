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

/// Must be the process's first use of libtorch. Returns the environment for the log's header.
pub fn start(config: &Config) -> Result<Settings> {
    let mut environment = Settings::new();
    environment.insert("device".into(), if config.device.0.is_cuda() { "cuda" } else { "cpu" }.into());
    if config.determinism {
        libtorch::set_variable(CUBLAS_WORKSPACE.0, CUBLAS_WORKSPACE.1)?;
    }
    if let Device::Cuda(index) = config.device.0 {
        let gpu = cuda::load(index)
            .with_context(|| format!("cannot train on {} (pass --device cpu for the CPU)", config.device))?;
        environment.insert("gpu".into(), gpu.name.into());
        environment.insert("cuda_driver".into(), gpu.driver.into());
        environment.insert("cudnn".into(), tch::utils::version_cudnn().into());
    }
    libtorch::keep_freed_memory();
    tch::set_num_threads(config.threads.get().into());
    // This seeds the generators of all devices.
    tch::manual_seed(config.seed as i64);
    if config.determinism {
        libtorch::make_strict()?;
    }

    environment.extend(libtorch::read_flags()?);
    environment.extend(crate::machine::describe());
    environment.shift_remove("PYTHONHASHSEED");
    let uses_tf32 = config.device.0.is_cuda() && environment.values().any(|value| value == "tf32");
    environment.insert("compute_dtype".into(), if uses_tf32 { "tf32" } else { "float32" }.into());
    if config.determinism {
        require_strict(&environment, config.threads.get())?;
    }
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
        let mut strict = libtorch::read_flags().unwrap();
        strict.insert("threads".into(), 1.into());
        strict.insert(CUBLAS_WORKSPACE.0.into(), CUBLAS_WORKSPACE.1.into());
        require_strict(&strict, 1).unwrap();
        for name in strict.keys().filter(|name| !["torch", "cpu_capability"].contains(&name.as_str())) {
            let mut lax = strict.clone();
            lax[name] = "other".into();
            assert!(require_strict(&lax, 1).unwrap_err().to_string().contains(name), "{name}");
        }
    }
}
