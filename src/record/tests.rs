use approx::assert_relative_eq;

use super::*;
use crate::Dtype;

pub fn observe(
    recorder: &mut Recorder,
    name: &str,
    phase: Phase,
    role: Role,
    microbatch: Option<u32>,
    values: &[f32],
) {
    let place = Place { name, phase, role: &role, microbatch };
    let view = TensorView {
        dtype: Dtype::Float32,
        shape: &[values.len() as u64],
        bytes: bytemuck::cast_slice(values),
    };
    recorder.observe(place, view).unwrap();
}

fn step_metrics(
    recorder: &mut Recorder,
    gradient: &[f32],
    parameter: &[f32],
) -> impl Fn(&str) -> f64 + use<> {
    observe(recorder, "head.weight.grad", Phase::Optimizer, Role::ReceivedGradient, None, gradient);
    observe(recorder, "head.weight", Phase::Optimizer, Role::Parameter, None, parameter);
    let step = recorder.finish_step(1).unwrap();
    move |metric| {
        let index = step
            .layout
            .metrics
            .iter()
            .position(|name| *name == format!("group:head:{metric}") || name == metric);
        step.metrics[index.unwrap()].0
    }
}

#[test]
fn metrics_have_their_defined_values() {
    let mut recorder = Recorder::new(Vec::new(), true);
    _ = step_metrics(&mut recorder, &[1.0, -1.0, 1.0, 0.0].repeat(9), &[1.0; 36]);
    let metric =
        step_metrics(&mut recorder, &[-4.0, -2.0, f32::NAN, 3.0].repeat(9), &[2.0, 2.0, 2.0, 4.0].repeat(9));
    let expected = [
        ("mean", -1.0),
        ("var", 26.0 / 3.0),
        ("max_abs", 4.0),
        ("grad_l2", 3.0 * 29f64.sqrt()),
        ("nonfinite", 9.0),
        ("update_l2", 3.0 * 12f64.sqrt()),
        ("sign_flip", 0.25),
        ("grad_absmean", 3.0),
        ("update_max_abs", 3.0),
        ("param_max_abs", 4.0),
        ("cos_grad_prev", -2.0 / (29f64 * 3.0).sqrt()),
        ("hist_grad:13", 27.0),
        ("hist_update:13", 36.0),
        ("qnorm:3", 3.0 * 29f64.sqrt()),
        ("upd_param_ratio", (12.0f64 / 28.0).sqrt()),
    ];
    for (name, value) in expected {
        assert_relative_eq!(metric(name), value, max_relative = 1e-5);
    }
    let after_flip = step_metrics(&mut recorder, &[1.0; 36], &[1e36; 36]);
    assert_relative_eq!(after_flip("update_l2"), 6e36, max_relative = 1e-5);
}

#[test]
fn names_fall_into_their_groups_and_own_rules_come_first() {
    let mut groups = Groups::new(vec!["adapter=*.lora_*".parse().unwrap()]);
    let expected = [
        ("transformer.wte.weight", "embed"),
        ("transformer.h.0.ln_1.bias.grad", "norm"),
        ("transformer.h.0.attn.c_attn", "attn_qkv"),
        ("transformer.h.0.attn.c_proj.weight", "attn_out"),
        ("transformer.h.0.mlp.c_fc.weight.exp_avg", "mlp_in"),
        ("transformer.h.0.mlp.c_proj.weight", "mlp_out"),
        ("lm_head.weight", "head"),
        ("model.layers.0.self_attn.q_proj.lora_A.weight", "adapter"),
        ("model.layers.0.self_attn.q_proj.weight", "attn_qkv"),
        ("model.layers.0.post_attention_layernorm.weight", "norm"),
        ("model.layers.0.mlp.gate_proj.weight", "mlp_in"),
        ("model.layers.0.mlp.gate.weight", "router"),
        ("bert.embeddings.LayerNorm.weight", "norm"),
        ("bert.encoder.layer.0.attention.output.dense.weight", "attn_out"),
        ("bert.encoder.layer.0.output.dense.weight", "mlp_out"),
        ("layer1.0.conv1.weight", "conv"),
        ("layer2.0.downsample.1.weight", "norm"),
        ("fc.weight", "head"),
        ("lstm.weight_ih_l0", "rnn"),
        ("overhead.weight", "other"),
    ];
    for (name, group) in expected {
        assert_eq!(groups.of(name, &Role::Parameter), group, "{name}");
    }
}

#[test]
fn bytes_that_do_not_fit_the_shape_are_refused() {
    let place = Place { name: "x", phase: Phase::Data, role: &Role::Input, microbatch: Some(0) };
    let view = TensorView { dtype: Dtype::Float32, shape: &[3], bytes: &[0; 8] };
    assert!(Recorder::new(Vec::new(), false).observe(place, view).is_err());
}
