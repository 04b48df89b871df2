//! What a finding says of its place, its size and its cause.

use super::fixture::*;
use crate::compare::*;
use crate::fingerprint::Dtype;
use crate::log::{Header, Phase, Role, Settings};
use crate::report::LocationView;
use crate::verdict::{CauseKind, Scope};

const GRADIENT: &str = "head.weight.grad";

/// Both runs are changed by `both`, and then the second by `change`.
fn findings(step: u64, both: impl Fn(&mut Content), change: impl Fn(&mut Content)) -> Reported {
    let changed = at(step, |content| {
        both(content);
        change(content);
    });
    reported(BASE.log(at(step, &both)), BASE.log(changed), Options::default())
}

/// The gradient is all 2 in the reference, and starts with `start` in the run.
fn first(step: u64, start: &[f32]) -> LocationView {
    let twos = |content: &mut Content| content.values(GRADIENT).fill(2.0);
    findings(step, twos, |content| content.values(GRADIENT)[..start.len()].copy_from_slice(start))
        .first
        .unwrap()
}

fn retype(name: &'static str, dtype: Dtype) -> impl Fn(&mut Content) {
    move |content| {
        content.values(name).fill(2.0);
        content.tensors.iter_mut().find(|tensor| tensor.name == name).unwrap().dtype = dtype;
    }
}

#[test]
fn a_change_is_told_by_its_element_and_its_size() {
    let (nan, infinity) = (f32::NAN, f32::INFINITY);
    for (start, text) in [
        (&[5.0][..], "[0, 0]: 2 became 5; relative L2 0.061"),
        (&[2.0, 2.0000002], "[0, 1]: 2 became 2.0000002 (bit 0 flipped); relative L2 4.9e-9"),
        (&[2.0000002; 2], " differs; relative L2 below the resolution of 2e-7"),
        (&[nan], "[0, 0]: 2 became NaN"),
        (&[nan; 2], " differs; non-finite values: none in the reference, 2 NaN in the run"),
        (&[infinity; 2], " differs; non-finite values: none in the reference, 2 infinite in the run"),
        (
            &[nan, infinity],
            " differs; non-finite values: none in the reference, 1 NaN and 1 infinite in the run",
        ),
    ] {
        assert_eq!(first(1, start).text, format!("{GRADIENT}{text}"));
    }
    let zeros =
        findings(1, |content| content.scale(GRADIENT, 0.0), |content| content.values(GRADIENT).fill(1.0));
    assert!(zeros.first.unwrap().text.ends_with("from a reference of zeros"));
}

#[test]
fn between_check_steps_a_change_is_sized_over_its_role() {
    let [own, shared] = [1, 5].map(|step| first(step, &[3.0; 600]));
    assert_eq!([own.measured_over, shared.measured_over], [Some(Scope::Tensor), Some(Scope::Role)]);
    assert!(shared.text.contains("relative L2 over all gradients") && !shared.below_resolution);
    assert_eq!((shared.microbatch, shared.group.as_deref()), (Some(0), Some("head")));
    let alone = findings(5, |_| {}, |content| content.scale("head.weight", 2.0)).first.unwrap();
    assert_eq!(alone.measured_over, Some(Scope::Tensor));
}

#[test]
fn an_element_has_its_values_only_if_they_fit_a_word() {
    for (dtype, bit, text) in [
        (Dtype::Bfloat16, 23, "x[0, 1]: 2 became 4 (bit 7 flipped); relative L2 0.041"),
        (Dtype::Int32, 1, "x[0, 0]: 1.073741824e9 became 1.073741826e9 (bit 1 flipped)"),
        (Dtype::Int64, 1, "x[0, 0]: only this element changed (bit 1 flipped)"),
    ] {
        let found = findings(1, retype("x", dtype), |content| flip(&mut content.values("x")[0], bit));
        assert_eq!(found.first.unwrap().text, text);
    }
    let complex = findings(1, retype("x", Dtype::Complex32), |content| flip(&mut content.values("x")[0], 1));
    assert_eq!(complex.first.unwrap().old, None);
}

#[test]
fn after_drift_a_log_without_norms_names_only_an_outlier() {
    let first = |peak: f32| {
        let flat = |_: u64, content: &mut Content| {
            content
                .tensors
                .iter_mut()
                .filter(|tensor| tensor.role == Role::Gradient)
                .for_each(|tensor| tensor.values.fill(2.0))
        };
        let run = THREADED.log(|step, content| {
            flat(step, content);
            content.drift(if step > 0 { 2e-7 } else { 0.0 });
            if step == 5 {
                content.values("embed.weight.grad")[0] = peak;
            }
        });
        let first = reported(BASE.log_with(flat, without_norms), run, Options::default()).first.unwrap();
        (first.tensor, first.microbatch)
    };
    assert_eq!([8.0, 8.1].map(first), [(None, Some(0)), (Some("embed.weight.grad".into()), Some(0))]);
}

#[test]
fn each_cause_has_its_own_advice() {
    let text = |findings: Reported| findings.cause.unwrap().text;
    let without = |phase: Phase, role: Role| {
        findings(
            1,
            |_| {},
            move |content| content.tensors.retain(|tensor| (tensor.phase, &tensor.role) != (phase, &role)),
        )
    };
    let doubled = |step: u64, content: &mut Content| {
        content.drift(if step > 0 { 2e-7 } else { 0.0 });
        content.scale_if(step == 9, GRADIENT, 2.0);
    };
    let tolerating = Options { tolerance: Tolerance::new(Some(0.1), None), ..Options::default() };
    for (findings, advice) in [
        (without(Phase::Backward, Role::Gradient), "has no gradient"),
        (without(Phase::Optimizer, Role::Parameter), "keep different state"),
        (findings(1, |_| {}, |content| content.drift(2e-7)), "the same program ran"),
        (findings(1, |_| {}, |content| content.values(GRADIENT).reverse()), "Rounding cannot explain"),
        (THREADED.compare(Options::default(), doubled), "is 2 times the reference's"),
        (
            reported(BASE.log_with(|_, _| {}, without_norms), THREADED.log(doubled), Options::default()),
            "far above the drift",
        ),
        (THREADED.compare(tolerating, doubled), "beyond --rtol"),
    ] {
        let text = text(findings);
        assert!(text.contains(advice), "{text}");
    }
}

#[test]
fn one_value_is_corruption_if_a_bit_flipped_or_training_computed_it() {
    let kind = |step, value: f32| {
        let change = |content: &mut Content| content.values("head.weight")[0] = value;
        findings(step, |content| content.values("head.weight").fill(2.0), change).cause.unwrap().kind
    };
    assert_eq!(
        [kind(0, 3.0), kind(0, 5.0), kind(1, 5.0)],
        [CauseKind::Corruption, CauseKind::Init, CauseKind::Corruption]
    );
    // The reference has a norm of 49.
    let spike = |height: f32| {
        let change = |content: &mut Content| content.values(GRADIENT)[..2].copy_from_slice(&[height, 3.0]);
        findings(1, |content| content.values(GRADIENT).fill(2.0), change).cause.unwrap().kind
    };
    assert_eq!([48e3, 50e3].map(spike), [CauseKind::Unknown, CauseKind::Corruption]);
}

#[test]
fn settings_that_differ_are_listed_once_and_by_their_paths() {
    let header = |config: serde_json::Value, threads: u8| {
        let environment = serde_json::json!({"threads": threads, "compute_dtype": "tf32"});
        let settings = |value| serde_json::from_value::<Settings>(value).unwrap();
        Header::new("train", settings(config), settings(environment))
    };
    let reference =
        header(serde_json::json!({"threads": 1, "model": {"width": 8, "name": "a"}, "num_steps": 1}), 1);
    let mut run =
        header(serde_json::json!({"threads": 2, "model": {"width": 8, "name": "b"}, "new": true}), 2);
    run.producer = "other".into();
    let setup = setup::Setup::new(&reference, &run, false);
    let listed = setup.differences.iter().map(|found| {
        (format!("{} {} → {}", found.name, found.reference, found.run).replace('"', ""), is_inert(found))
    });
    let expected = [
        ("model.name a → b".into(), false),
        ("num_steps 1 → null".into(), true),
        ("new null → true".into(), false),
        ("threads 1 → 2".into(), false),
        (format!("producer {} → other", reference.producer), false),
    ];
    assert_eq!(listed.collect::<Vec<_>>(), expected);
    assert_eq!((setup.epsilon, setup.programs_match), (Dtype::Float16.epsilon(), false));

    let unsure = Header {
        repeatable: false,
        has_discrete_choices: true,
        source: "record".into(),
        ..reference.clone()
    };
    for setup in
        [setup::Setup::new(&reference, &unsure, false), setup::Setup::new(&unsure, &reference, false)]
    {
        assert!(
            setup.has_discrete_choices
                && setup.programs_match
                && !setup.environments_match
                && !setup.config_is_complete
        );
    }
}
