//! Each rule of `docs/rounding.md`, with a fault that it finds and a healthy run that it passes.

use std::cell::RefCell;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::fixture::*;
use super::noisy_run::{BFLOAT16, FLOAT32, STEPS, Seen, Training, draws};
use crate::compare::{Options, Tolerance, Twins};
use crate::log::{Reader, Role};
use crate::verdict::Verdict;

#[track_caller]
fn assert_fault(found: &Reported, step: u64, tensor: &str, words: &str) {
    let first = found.first.as_ref().unwrap();
    assert_eq!(
        (found.verdict, first.step, first.tensor.as_deref().unwrap_or("?")),
        (Verdict::Diverged, Some(step), tensor),
        "{}",
        found.json
    );
    assert!(found.cause.as_ref().unwrap().text.contains(words), "{}", found.json);
}

#[track_caller]
fn assert_rounding(found: &Reported) {
    assert_eq!((found.verdict, found.passed), (Verdict::Rounding, true), "{}", found.json);
}

fn scaled(name: &'static str, role: Role, from_step: u64, factor: f32) -> impl Fn(&mut Seen) {
    move |seen| {
        if seen.is(name, role.clone(), from_step) {
            seen.scale(factor);
        }
    }
}

fn add_noise(seen: &mut Seen, size: f32) {
    let noise = draws(seen.step ^ crate::fingerprint::keys::hash_name(seen.name) ^ 77);
    seen.values.iter_mut().zip(noise).for_each(|(value, noise)| *value += size * noise);
}

#[test]
fn noise_passes_and_the_pass_says_what_it_is_worth() {
    for (training, is_calibrated, worth) in
        [(BFLOAT16, false, 0.05..0.07), (BFLOAT16, true, 0.02..0.05), (FLOAT32, false, 2e-4..4e-4)]
    {
        let found = training.compare_with(allowing_rounding(), is_calibrated, |_| {});
        assert_rounding(&found);
        let drift = found.drift.unwrap();
        let smallest = drift.smallest_fault.unwrap().worst;
        assert!(worth.contains(&smallest) && drift.calibrated == is_calibrated, "{smallest}");
        let fault = scaled("3.weight.grad", Role::Gradient, 10, 1.0 + 1.3 * smallest as f32);
        assert!(!training.compare_with(allowing_rounding(), is_calibrated, fault).passed);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 400, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn no_fault_passes_that_is_larger_than_the_pass_says(
        (is_coarse, has_relus, is_recurrent, is_calibrated, is_factor) in any::<(bool, bool, bool, bool, bool)>(),
        lasts in any::<bool>(),
        seed in 1..100u64,
        onset in prop_oneof![Just(1), 1..STEPS],
        (layer, kind) in (0..8, 0..4usize),
        magnitude in -5.0..0.5f32,
    ) {
        let training = Training { seed, has_relus, is_recurrent, ..if is_coarse { BFLOAT16 } else { FLOAT32 } };
        let (ending, role) = [
            ("out", Role::Activation),
            ("out.grad", Role::ActivationGradient),
            ("weight.grad", Role::Gradient),
            ("weight", Role::Parameter),
        ][kind].clone();
        let (name, size) = (format!("{layer}.{ending}"), 10f32.powf(magnitude));
        let found = training.compare_with(allowing_rounding(), is_calibrated, |seen| match is_factor {
            _ if !seen.is(&name, role.clone(), onset) || (!lasts && onset == 1 && seen.step > 1) => {}
            true => seen.scale(1.0 + size),
            false => add_noise(seen, size),
        });
        if found.passed {
            let stated = found.drift.unwrap().smallest_fault.unwrap();
            let limit = if name.ends_with(".grad") { stated.gradient } else { stated.other.max(stated.gradient) };
            prop_assert!(f64::from(size) <= limit, "{size} has passed under {limit}");
        }
    }
}

#[test]
fn a_fault_from_the_first_step_is_not_learnt_as_noise() {
    for (factor, exit_code) in [(1.05, 2), (1.1, 1)] {
        let fault = |seen: &mut Seen| {
            if matches!(seen.role, Role::ActivationGradient | Role::Gradient) {
                seen.scale(factor)
            }
        };
        let drifting = Options { allow_drift: true, ..allowing_rounding() };
        for options in [allowing_rounding(), drifting] {
            assert_eq!(BFLOAT16.compare_with(options, false, fault).exit_code, exit_code);
        }
    }
}

#[test]
fn a_fault_that_grows_slowly_is_unverified_at_the_limit() {
    let found = BFLOAT16.compare(|seen| {
        if seen.is("3.weight.grad", Role::Gradient, 4) {
            seen.scale(1.0 + 0.003 * 1.3f32.powi(seen.step as i32 - 4));
        }
    });
    assert_no_verdict(&found, "step 16 is not verified: 3.weight.grad");
}

#[test]
fn a_factor_after_backward_shows_at_any_noise_and_a_common_one_is_clipping() {
    let noisy = Training { noise: |_| 0.03, ..BFLOAT16 };
    assert_fault(
        &noisy.compare(scaled("5.weight.grad", Role::ReceivedGradient, 7, 1.001)),
        7,
        "5.weight.grad",
        "Between backward",
    );
    assert_rounding(&noisy.compare(|seen| {
        if *seen.role == Role::ReceivedGradient {
            seen.scale(1.001)
        }
    }));
}

#[test]
fn a_weight_that_stands_still_or_shrinks_is_named() {
    let held = RefCell::new(Vec::new());
    let frozen = BFLOAT16.compare(|seen| match seen.is("2.weight", Role::Parameter, 0) {
        true if seen.step < 12 => held.borrow_mut().clone_from(seen.values),
        true => seen.values.clone_from(&held.borrow()),
        false => {}
    });
    assert_fault(&frozen, 12, "2.weight", "stands still in the run");

    assert_fault(
        &BFLOAT16.compare(scaled("2.weight", Role::Parameter, 12, 0.998)),
        12,
        "2.weight",
        "This weight",
    );
}

#[test]
fn the_earliest_tensor_is_named_and_not_the_loudest() {
    let [mild, loud] =
        [("2.out", 1.2), ("6.out", 2.5)].map(|(name, factor)| scaled(name, Role::Activation, 10, factor));
    assert_fault(&BFLOAT16.compare(|seen| _ = (mild(seen), loud(seen))), 10, "2.out", "above");
    assert_fault(&BFLOAT16.compare(loud), 10, "6.out", "");
}

#[test]
fn a_first_difference_after_many_identical_steps_is_no_rounding_but_for_last_places() {
    assert_fault(
        &Training { noise: |step| if step < 9 { 0.0 } else { 0.006 }, ..BFLOAT16 }.compare(|_| {}),
        9,
        "0.out",
        "8 bit-identical",
    );
    assert_rounding(
        &Training { noise: |step| if step < 2 { 0.0 } else { 0.006 }, ..BFLOAT16 }.compare(|_| {}),
    );

    let exact = Training { noise: |_| 0.0, ..BFLOAT16 };
    let flipped = |step, bit| {
        move |seen: &mut Seen| {
            if seen.is("2.weight", Role::Parameter, step) && seen.step == step {
                flip(&mut seen.values[5], bit)
            }
        }
    };
    for step in [1, 9] {
        assert_rounding(&exact.compare(flipped(step, 0)));
        assert_fault(&exact.compare(flipped(step, 8)), step, "2.weight", "corruption");
    }
}

#[test]
fn a_float32_result_has_float32s_limit_while_what_fed_it_agrees() {
    let off = |seen: &mut Seen| {
        if seen.is("2.weight", Role::Parameter, 1) && seen.step == 1 {
            add_noise(seen, 1e-4)
        }
    };
    assert_fault(&Training { noise: |_| 0.0, ..BFLOAT16 }.compare(off), 1, "2.weight", "");
    assert_rounding(&BFLOAT16.compare(off));
}

#[test]
fn large_logits_hide_no_fault_in_a_small_output() {
    let compare = |options: Options, error: f32| {
        let folder = tempfile::tempdir().unwrap();
        let [reference, run] = [(0, 0.0), (1, error)].map(|(seed, error)| {
            let change = |seen: &mut Seen| match (seen.name, seen.role) {
                ("7.out", Role::Activation) => seen.scale(1e4),
                ("2.out", Role::Activation) => add_noise(seen, error),
                _ => {}
            };
            let log = Training { seed, ..FLOAT32 }.write(folder.path().join(seed.to_string()), None, &change);
            Reader::open(&log).unwrap()
        });
        reported(reference, run, options)
    };
    assert_rounding(&compare(allowing_rounding(), 0.0));
    assert_fault(&compare(allowing_rounding(), 1e-4), 1, "2.out", "");
    let within = || Options { tolerance: Tolerance::new(Some(1e-5), None), ..Options::default() };
    assert_eq!(compare(within(), 0.0).verdict, Verdict::WithinTolerance);
    assert_fault(&compare(within(), 1e-4), 1, "2.out", "");
}

#[test]
fn a_flip_or_a_recurrence_turns_a_fault_into_no_verdict_and_never_into_a_pass() {
    let turned = |size| {
        move |seen: &mut Seen| {
            if seen.is("1.weight.grad", Role::Gradient, 10) {
                add_noise(seen, size)
            }
        }
    };
    assert_eq!(FLOAT32.compare(turned(0.01)).verdict, Verdict::Diverged);
    for training in [Training { has_relus: true, ..FLOAT32 }, Training { is_recurrent: true, ..FLOAT32 }] {
        assert_rounding(&training.compare(|_| {}));
        assert_no_verdict(&training.compare(turned(0.01)), "step 10 is not verified");
        assert_fault(&training.compare(scaled("x", Role::Input, 10, 1.01)), 10, "x", "other data");
        let doubled = scaled("1.weight.grad", Role::Gradient, 10, 2.0);
        assert_fault(&training.compare(doubled), 10, "1.weight.grad", "2 times");
    }
}

#[test]
fn steps_that_drift_past_the_limit_get_no_verdict_unless_allowed() {
    let chaotic = Training { noise: |step| (0.006 * 1.4f32.powi(step as i32)).min(1.0), ..BFLOAT16 };
    let found = chaotic.compare(|_| {});
    let from = found.drift.as_ref().unwrap().too_large_from.unwrap();
    assert_no_verdict(&found, &format!("--widen, or compare the steps before with --steps ..{}", from - 1));
    let before = Options { allow_rounding: true, ..within(&format!("..{}", from - 1)) };
    assert_rounding(&chaotic.compare_with(before, false, |_| {}));

    let drifting = || Options { allow_drift: true, ..allowing_rounding() };
    let allowed = chaotic.compare_with(drifting(), false, |_| {});
    assert!(allowed.passed && allowed.not_compared.concat().contains(&format!("from step {from} on")));
    assert_eq!(
        allowed.drift.map(|drift| (drift.too_large_from, drift.largest < 0.12)),
        Some((Some(from), true))
    );
    let not_finite = chaotic.compare_with(drifting(), false, scaled("3.out", Role::Activation, 19, f32::NAN));
    assert_fault(&not_finite, 19, "3.out", "NaN");
}

#[test]
fn only_the_twins_of_the_reference_raise_a_limit() {
    let spiky = Training { noise: |step| if step == 10 { 2e-3 } else { 4e-7 }, ..FLOAT32 };
    assert_eq!(spiky.compare(|_| {}).verdict, Verdict::Diverged);
    assert_rounding(&spiky.compare_with(allowing_rounding(), true, |_| {}));

    // The twins of a run with a race would excuse it.
    let folders = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let twin =
        |seed| Training { seed, ..spiky }.write(folders[1].path().join(format!("{seed}")), None, &|_| {});
    let twins = Twins { probe: None, logs: vec![twin(101), twin(102)] };
    let logs = [
        spiky.reference(folders[0].path(), false),
        spiky.write(folders[1].path().join("run"), Some(twins), &|_| {}),
    ];
    let [reference, run] = logs.map(|log| crate::log::Reader::open(&log).unwrap());
    assert_eq!(reported(reference, run, allowing_rounding()).verdict, Verdict::Diverged);
}

#[test]
fn twins_that_differ_in_more_than_rounding_are_refused() {
    for (name, role, step, complaint) in
        [("x", Role::Input, 5, "differ in x at step 5"), ("2.weight", Role::Parameter, 0, "other weights")]
    {
        let folder = tempfile::tempdir().unwrap();
        let first = BFLOAT16.write(folder.path().join("first"), None, &|_| {});
        let second = BFLOAT16.write(folder.path().join("second"), None, &scaled(name, role, step, 1.5));
        let error = Twins { probe: None, logs: vec![first, second] }.check_newest().unwrap_err();
        assert!(error.to_string().contains(complaint), "{error}");
    }
}
