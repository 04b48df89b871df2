//! The precision in which a run really computed, which its tensors' dtypes need not show.

use serde::Deserialize;

use crate::log::Settings;

/// The first generation of NVIDIA's GPUs that has TF32.
const AMPERE: u32 = 8;

/// Beside matrix products, which nearly every model has, these have a float32 precision of their own.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Operator {
    Conv,
    Rnn,
}

/// What a run's first step has shown of its arithmetic.
#[derive(Deserialize)]
pub struct Arithmetic {
    /// The coarsest among the parameters and under autocast.
    pub lowest_dtype: String,
    pub operators: Vec<Operator>,
    /// The major number of the compute capability, for a run on a GPU.
    pub gpu_generation: Option<u32>,
}

impl Arithmetic {
    /// A switch counts only if its operator ran: cuDNN's say `tf32` by default, whatever the model.
    pub fn compute_dtype(&self, environment: &Settings) -> &str {
        let backend = if self.gpu_generation.is_some() { "cuda" } else { "mkldnn" };
        let operators = self.operators.iter().map(|operator| match operator {
            Operator::Conv => "conv",
            Operator::Rnn => "rnn",
        });
        let is_set = |name: &str, value: &str| environment.get(name).is_some_and(|own| own == value);
        let allows = |precision| {
            let mut switches = operators.clone().chain(["matmul"]);
            switches.any(|operator| is_set(&format!("{backend}_{operator}_fp32_precision"), precision))
        };
        let has_tf32 = self.gpu_generation >= Some(AMPERE) && !is_set("NVIDIA_TF32_OVERRIDE", "0");
        match self.lowest_dtype.as_str() {
            "float32" if allows("bf16") => "bfloat16",
            "float32" if has_tf32 && allows("tf32") => "tf32",
            lowest => lowest,
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::Operator::{Conv, Rnn};
    use super::*;

    #[test]
    fn a_switch_counts_only_where_its_operator_ran() {
        let defaults = json!({
            "cuda_matmul_fp32_precision": "none",
            "cuda_conv_fp32_precision": "tf32",
            "cuda_rnn_fp32_precision": "tf32",
        });
        let cases = [
            ("float32", vec![], Some(9), json!({}), "float32"),
            ("float32", vec![Conv], Some(9), json!({}), "tf32"),
            ("float32", vec![Rnn], Some(8), json!({}), "tf32"),
            ("float32", vec![Rnn], Some(9), json!({"cuda_rnn_fp32_precision": "ieee"}), "float32"),
            ("float32", vec![], Some(9), json!({"cuda_matmul_fp32_precision": "tf32"}), "tf32"),
            ("float32", vec![Conv], Some(7), json!({}), "float32"),
            ("float32", vec![Conv], Some(9), json!({"NVIDIA_TF32_OVERRIDE": "0"}), "float32"),
            ("float32", vec![Conv], None, json!({}), "float32"),
            ("float32", vec![], None, json!({"mkldnn_conv_fp32_precision": "bf16"}), "float32"),
            ("float32", vec![Conv], None, json!({"mkldnn_conv_fp32_precision": "bf16"}), "bfloat16"),
            ("float32", vec![], Some(9), json!({"mkldnn_matmul_fp32_precision": "bf16"}), "float32"),
            ("float64", vec![Conv], Some(9), json!({}), "float64"),
        ];
        for (lowest, operators, gpu_generation, changed, expected) in cases {
            let mut environment = defaults.as_object().unwrap().clone();
            environment.extend(changed.as_object().unwrap().clone());
            let arithmetic = Arithmetic { lowest_dtype: lowest.into(), operators, gpu_generation };
            assert_eq!(arithmetic.compute_dtype(&environment), expected, "{environment:?}");
        }
    }
}
