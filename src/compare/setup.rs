//! What the two headers say about a comparison.

use serde_json::Value;

use crate::fingerprint::Dtype;
use crate::log::{Header, Settings};
use crate::verdict::SettingDifference;

/// These change what is recorded, or on which of several equal devices, but never the arithmetic.
const INERT_CONFIG: [&str; 12] = [
    "guard",
    "sampling",
    "health",
    "shuffled_data",
    "num_warmup",
    "pin_memory",
    "num_steps",
    "first_step",
    "check_frequency",
    "check_steps",
    "groups",
    "device",
];

/// TensorFloat-32 has the mantissa of float16.
const TF32: (&str, Dtype) = ("tf32", Dtype::Float16);

#[derive(Clone)]
pub struct Setup {
    pub rank: u32,
    pub differences: Vec<SettingDifference>,
    /// The same program would give the same bits in both environments.
    pub environments_match: bool,
    /// The same `train` workload, or the same command and script.
    pub programs_match: bool,
    /// Whether the configuration describes the whole program, as that of `train` does.
    pub config_is_complete: bool,
    pub has_discrete_choices: bool,
    pub has_routers: bool,
    /// Whether gradients are reduced over ranks, perhaps in a coarser dtype than their own.
    pub is_distributed: bool,
    /// Whether each side's ranks are merged into whole tensors, which leaves out their passes.
    pub is_across_layouts: bool,
    /// Whether float32 matrices may be multiplied in a coarser format.
    pub has_coarse_products: bool,
    /// Whether the reference's calibration holds for both: twins say nothing of a coarser precision than their own.
    pub trusts_twins: bool,
    /// The ε of the lowest compute dtype that either header declares.
    pub epsilon: Option<f64>,
    /// Each may hold a key's bias, whose gradient is pure noise that its norm does not show.
    pub fused_biases: Vec<String>,
}

impl Setup {
    pub fn new(reference: &Header, run: &Header, is_across_layouts: bool) -> Self {
        let mut differences = Vec::new();
        if is_across_layouts {
            let [old, new] = [reference, run].map(|header| {
                Settings::from_iter([
                    ("ranks".into(), header.world_size.into()),
                    ("layout".into(), header.layout.clone().into()),
                ])
            });
            list_differences("environment", "", &old, &new, &mut differences);
        }
        list_differences("environment", "", &reference.environment, &run.environment, &mut differences);
        let environments_match = differences.is_empty() && reference.repeatable && run.repeatable;

        let mut config = Vec::new();
        let [old, new] = [reference, run].map(Header::config_without_secrets);
        list_differences("config", "", &old, &new, &mut config);
        let programs_match = config.iter().all(is_inert);
        // What was asked for and then read back, such as the thread count, is listed once.
        config.retain(|asked| differences.iter().all(|found| found.name != asked.name));
        differences.splice(0..0, config);
        if reference.producer != run.producer {
            let (reference, run) = (reference.producer.as_str().into(), run.producer.as_str().into());
            differences.push(SettingDifference {
                section: "environment",
                name: "producer".into(),
                reference,
                run,
            });
        }

        let epsilons = [reference, run].map(declared_epsilon);
        let epsilon = epsilons.into_iter().flatten().reduce(f64::max);
        Self {
            is_across_layouts,
            fused_biases: Vec::new(),
            has_routers: reference.has_routers || run.has_routers,
            is_distributed: reference.world_size.max(run.world_size) > 1,
            has_coarse_products: [reference, run].into_iter().any(has_coarse_products),
            trusts_twins: epsilons[0] == epsilon,
            rank: run.rank,
            differences,
            environments_match,
            has_discrete_choices: reference.has_discrete_choices || run.has_discrete_choices,
            programs_match,
            config_is_complete: reference.source == "train" && run.source == "train",
            epsilon,
        }
    }
}

/// Whether this difference cannot have changed any bit of the run.
pub fn is_inert(difference: &SettingDifference) -> bool {
    difference.section == "config" && is_inert_config(&difference.name)
}

/// Whether a setting of this name cannot change any bit of a run.
pub fn is_inert_config(name: &str) -> bool {
    INERT_CONFIG.contains(&name)
}

fn has_coarse_products(header: &Header) -> bool {
    let mut switches = header
        .environment
        .iter()
        .filter(|(name, _)| name.ends_with("matmul_fp32_precision") || *name == "compute_dtype");
    switches.any(|(_, value)| value == TF32.0 || value == "bf16")
}

/// The ε of the lowest dtype that the run has computed in.
pub fn declared_epsilon(header: &Header) -> Option<f64> {
    let name = header.environment.get("compute_dtype")?;
    let dtype = if name == TF32.0 { TF32.1 } else { serde_json::from_value(name.clone()).ok()? };
    dtype.epsilon()
}

/// Adds to `out` each setting that differs, under a name such as `model_config.n_layer`.
pub fn list_differences(
    section: &'static str,
    prefix: &str,
    reference: &Settings,
    run: &Settings,
    out: &mut Vec<SettingDifference>,
) {
    for key in reference.keys().chain(run.keys().filter(|key| !reference.contains_key(*key))) {
        let name = format!("{prefix}{key}");
        match [reference, run].map(|side| side.get(key).unwrap_or(&Value::Null)) {
            [Value::Object(reference), Value::Object(run)] => {
                list_differences(section, &format!("{name}."), reference, run, out);
            }
            [reference, run] if reference != run => {
                out.push(SettingDifference { section, name, reference: reference.clone(), run: run.clone() });
            }
            _ => {}
        }
    }
}
