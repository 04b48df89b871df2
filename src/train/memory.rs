//! Refuses a run that cannot fit, before it allocates.

use anyhow::{Result, ensure};

use super::Config;
use super::config::{Action, Precision};
use super::libtorch::cuda::Gpu;
use super::models::{Architecture, parameter_count};
use super::optimizer::moment_kinds;

/// Roughly how many bytes a run needs.
pub struct Estimate {
    /// For parameters, gradients, optimizer state, activations, and the previous step behind the metrics.
    pub device: f64,
    /// For the batch.
    pub host: f64,
}

impl Estimate {
    pub fn new(config: &Config, architecture: &dyn Architecture) -> Result<Self> {
        let parameters = parameter_count(architecture)?;
        let (value_size, cast_size) =
            if config.precision == Precision::Float32 { (4.0, 0.0) } else { (2.0, 2.0) };
        let kept = architecture.kept_values(config.length() as f64)
            * config.samples_per_microbatch() as f64
            * value_size;
        let batch = f64::from(config.batch_size.get()) * config.length() as f64 * 40.0;
        Ok(match config.model_action {
            Action::Train => {
                let per_parameter = 16.0 + cast_size + 4.0 * moment_kinds(config).len() as f64;
                Self { device: parameters * per_parameter + kept, host: batch }
            }
            Action::Inference => Self { device: parameters * 4.0 + kept / 8.0, host: batch },
        })
    }

    pub fn require(&self, model: &str, gpu: Option<&Gpu>) -> Result<()> {
        let needs = match gpu {
            Some(gpu) => {
                vec![("GPU memory", self.device, Some(gpu.memory as f64)), ("memory", self.host, available())]
            }
            None => vec![("memory", self.device + self.host, available())],
        };
        for (place, needed, available) in needs {
            let available = available.unwrap_or(f64::INFINITY);
            ensure!(
                needed <= available,
                "{model} needs about {:.1} GB of {place}, and {:.1} GB are available; take a smaller model, or lower \
                 --num-hidden-layers, --hidden-size, --batch-size or --seq-len",
                needed / 1e9,
                available / 1e9
            );
        }
        Ok(())
    }
}

/// What the system has free, and no more than a container's limit.
fn available() -> Option<f64> {
    let read = |path: &str| std::fs::read_to_string(path).ok();
    let system = read("/proc/meminfo").and_then(|info| {
        let kilobytes = info.split_once("MemAvailable:")?.1.split_whitespace().next()?.parse::<f64>().ok()?;
        Some(1024.0 * kilobytes)
    });
    let limits = ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"];
    limits.into_iter().filter_map(|path| read(path)?.trim().parse().ok()).chain(system).reduce(f64::min)
}
