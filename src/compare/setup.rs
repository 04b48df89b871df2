//! What the two headers say about a comparison.

use std::collections::HashMap;

use serde_json::Value;

use crate::fingerprint::Dtype;
use crate::log::{Code, Header, Settings, Step};
use crate::verdict::SettingDifference;

/// These change what is recorded, or on which of several equal devices, but never the arithmetic.
const INERT_CONFIG: [&str; 15] = [
    "by_token",
    "check_sampler",
    "duration",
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

pub const COMPUTE_DTYPE: &str = "compute_dtype";
const COMMIT: &str = "git_commit";

/// TensorFloat-32 has the mantissa of float16.
const TF32: (&str, Dtype) = ("tf32", Dtype::Float16);

#[derive(Clone)]
pub struct Setup {
    pub rank: u32,
    pub differences: Vec<SettingDifference>,
    /// The same program would give the same bits in both environments.
    pub environments_match: bool,
    /// The same `train` workload, or the same command, script and imported code.
    pub programs_match: bool,
    /// Whether the configuration describes the whole program, as that of `train` does.
    pub config_is_complete: bool,
    pub has_discrete_choices: bool,
    pub has_routers: bool,
    pub is_recurrent: bool,
    /// Whether gradients are reduced over ranks, perhaps in a coarser dtype than their own.
    pub is_distributed: bool,
    /// Whether each side's ranks are merged into whole tensors, which leaves out their passes.
    pub is_across_layouts: bool,
    /// The ε of the lowest dtype that the reference has computed in.
    pub epsilon: Option<f64>,
    /// Whether even a product of float32 values may be computed with fewer digits.
    pub has_coarse_products: bool,
    /// The two sides' lowest dtypes, if the run's is coarser.
    pub lower_precision: Option<[String; 2]>,
    /// Whether the reference's recorder saw some scripts otherwise than today's does.
    pub has_older_recorder: bool,
    pub lacks_norms: bool,
    pub has_fixed_dropout: bool,
    /// Whether both runs are widened to float64.
    pub is_widened: bool,
    /// Each side's, as its header has it.
    environments: [Settings; 2],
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
        let [old, new] = [&reference.config, &run.config];
        list_differences("config", "", old, new, &mut config);
        config.extend(differences_of_code(&reference.code, &run.code));
        let programs_match = config.iter().all(is_inert);
        // What was asked for and then read back, such as the thread count, is listed once.
        config.retain(|asked| differences.iter().all(|found| found.name != asked.name));
        differences.splice(0..0, config);
        if reference.producer != run.producer {
            let producers = [reference, run].map(|side| side.producer.as_str().into());
            differences.push(SettingDifference::new("environment", "producer", producers));
        }

        let [epsilon, of_run] = [reference, run].map(declared_epsilon);
        let dtypes: [String; 2] = [reference, run].map(|side| {
            side.environment.get(COMPUTE_DTYPE).and_then(Value::as_str).unwrap_or_default().into()
        });
        Self {
            is_across_layouts,
            is_widened: reference.widening().is_float64(),
            lower_precision: (epsilon.is_some() && of_run > epsilon).then(|| dtypes.clone()),
            has_coarse_products: reference.environment.iter().any(|(name, value)| {
                name.ends_with("matmul_fp32_precision") && (value == "tf32" || value == "bf16")
            }) || dtypes[0] == TF32.0,
            has_older_recorder: reference.lacks.todays_recorder && !run.lacks.todays_recorder,
            lacks_norms: reference.lacks.norms,
            has_fixed_dropout: reference.widening().fixed_dropout,
            environments: [reference, run].map(|side| side.environment.clone()),
            has_routers: reference.has_routers || run.has_routers,
            is_recurrent: reference.recurrent || run.recurrent,
            is_distributed: reference.world_size.max(run.world_size) > 1,
            rank: run.rank,
            differences,
            environments_match,
            has_discrete_choices: reference.has_discrete_choices || run.has_discrete_choices,
            programs_match,
            config_is_complete: reference.source == "train" && run.source == "train",
            epsilon,
        }
    }

    /// Lists the flags that a script has changed on one side only since its header was written.
    pub fn see_flags(&mut self, steps: [&Step; 2]) {
        for name in steps.iter().flat_map(|step| step.context.flags.keys()) {
            let now = |side: usize| steps[side].context.flags.get(name).or(self.environments[side].get(name));
            let values = [0, 1].map(|side| now(side).cloned().unwrap_or_default());
            // A version that kept no generators kept no flags either.
            let is_known = steps.iter().all(|step| !step.context.generators.is_empty());
            if is_known && values[0] != values[1] && self.differences.iter().all(|known| known.name != *name)
            {
                let difference = SettingDifference::new("environment", name, values);
                self.differences.push(SettingDifference { from_step: Some(steps[1].number), ..difference });
                self.environments_match = false;
            }
        }
    }
}

/// Whether this difference cannot have changed any bit of the run.
pub fn is_inert(difference: &SettingDifference) -> bool {
    match difference.section {
        "config" => is_inert_config(&difference.name),
        // The files tell whether a commit has changed what ran.
        "code" => difference.name == COMMIT,
        _ => false,
    }
}

/// What only one side imports is left out: the file that imports it has then changed too.
fn differences_of_code(reference: &Code, run: &Code) -> Vec<SettingDifference> {
    let named = |code: &Code| -> Vec<_> {
        let commit = code.git_commit.clone().map(|commit| (COMMIT.to_owned(), commit));
        code.packages.clone().into_iter().chain(code.files.clone()).chain(commit).collect()
    };
    let in_run: HashMap<_, _> = named(run).into_iter().collect();
    let difference = |(name, old): (String, String)| {
        let new = in_run.get(&name).filter(|new| **new != old)?;
        Some(SettingDifference::new("code", &name, [old.into(), new.as_str().into()]))
    };
    named(reference).into_iter().filter_map(difference).collect()
}

/// Whether a setting of this name cannot change any bit of a run.
pub fn is_inert_config(name: &str) -> bool {
    INERT_CONFIG.contains(&name)
}

/// The ε of the lowest dtype that the run has computed in.
pub fn declared_epsilon(header: &Header) -> Option<f64> {
    let name = header.environment.get(COMPUTE_DTYPE)?;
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
                out.push(SettingDifference::new(section, &name, [reference.clone(), run.clone()]));
            }
            _ => {}
        }
    }
}
