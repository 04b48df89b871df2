pub(crate) mod fixture;
mod judging;
mod noisy_run;
mod progress;
mod properties;
mod ranks;
mod rounding;
mod scalars;
mod wording;

use fixture::*;

use super::*;
use crate::fingerprint::Dtype;
use crate::log::{Ending, Phase, Step};
use crate::verdict::{CauseKind, Verdict};

#[test]
fn equal_runs_are_identical() {
    let findings = BASE.compare(Options::default(), |_, _| {});
    assert_eq!(
        (findings.verdict, findings.exit_code, findings.comparison.steps_compared),
        (Verdict::Identical, 0, 9)
    );
}

#[test]
fn first_means_the_order_of_execution() {
    let findings = BASE.compare(Options::default(), at(5, |content| content.drift(0.1)));
    assert_found(&findings, Verdict::Diverged, 5, "z_first", CauseKind::Unknown);
    assert_eq!((findings.comparison.steps_compared, findings.comparison.identical_steps), (5, Some([0, 4])));
    approx::assert_abs_diff_eq!(findings.first.unwrap().relative_l2.unwrap(), 0.1, epsilon = 0.05);
}

#[test]
fn a_flipped_bit_is_located_on_check_steps_and_between_them() {
    for (step, bit) in [2, 5].into_iter().flat_map(|step| (0..32).map(move |bit| (step, bit))) {
        let findings = BASE.compare(
            allowing_rounding(),
            at(step, |content| flip(&mut content.values("embed.weight.grad")[47], bit)),
        );
        assert_found(&findings, Verdict::Diverged, step, "embed.weight.grad", CauseKind::Corruption);
        let first = findings.first.unwrap();
        assert_eq!((first.element, first.bit), (Some(vec![2, 7]), Some(bit)));
        assert_eq!(first.old.unwrap().0, f64::from(Content::new(step).values("embed.weight.grad")[47]));
    }
}

#[test]
fn elements_narrower_and_wider_than_a_word_are_located() {
    for (dtype, element, bit) in
        [(Dtype::Uint8, [9, 10], 3), (Dtype::Bfloat16, [4, 15], 3), (Dtype::Float64, [1, 3], 51)]
    {
        let retype = |_: u64, content: &mut Content| {
            content.tensors.iter_mut().for_each(|tensor| tensor.dtype = dtype)
        };
        let run = BASE.log(|step, content| {
            retype(step, content);
            at(5, |content| flip(&mut content.values("head.weight")[47], 19))(step, content);
        });
        let first = reported(BASE.log(retype), run, Options::default()).first.unwrap();
        assert_eq!((first.element, first.bit), (Some(element.into()), Some(bit)), "{dtype}");
    }
}

#[test]
fn one_changed_element_in_another_environment_is_corruption_only_if_large() {
    let flipped = |bit| {
        THREADED
            .compare(Options::default(), at(5, move |content| flip(&mut content.values("a_second")[0], bit)))
    };
    assert_found(&flipped(0), Verdict::Rounding, 5, "a_second", CauseKind::Unknown);
    assert_found(&flipped(20), Verdict::Diverged, 5, "a_second", CauseKind::Corruption);
}

#[test]
fn other_data_and_what_is_discrete_are_faults_beside_rounding() {
    type Change = fn(&mut Content);
    let cases: [(Change, &str, CauseKind); 6] = [
        (|content| content.scale("x", 1.001), "x", CauseKind::Data),
        (|content| flip(&mut content.values("torch.cpu")[3], 0), "torch.cpu", CauseKind::Rng),
        (|content| content.lr += 1e-16, "lr", CauseKind::Hyperparameter),
        (|content| content.tensors[3].dtype = Dtype::Int32, "a_second", CauseKind::Unknown),
        (|content| content.values("x").truncate(580), "x", CauseKind::Data),
        (|content| drop(content.tensors.remove(5)), "embed.weight.grad", CauseKind::Unknown),
    ];
    for (change, tensor, cause) in cases {
        let findings = THREADED.compare(allowing_rounding(), |step, content| {
            content.drift(2e-7);
            at(5, change)(step, content);
        });
        assert_found(&findings, Verdict::Diverged, 5, tensor, cause);
    }
}

#[test]
fn an_untied_parameter_differs_at_the_start() {
    let untie = |content: &mut Content| {
        content.tensors.push(Tensor { name: "untied", ..Content::new(0).tensors.remove(0) })
    };
    assert_found(
        &BASE.compare(Options::default(), at(0, untie)),
        Verdict::Diverged,
        0,
        "untied",
        CauseKind::Init,
    );
}

#[test]
fn rounding_passes_only_when_allowed_and_needs_a_reason() {
    let growing = |step: u64, content: &mut Content| content.drift(1e-7 * 1.5f32.powi(step as i32));
    let strict = THREADED.compare(Options::default(), growing);
    assert_found(&strict, Verdict::Rounding, 1, "z_first", CauseKind::Rounding);
    assert!(strict.exit_code == 1 && strict.cause.unwrap().text.contains("threads (1 → 2)"));
    assert_eq!(THREADED.compare(allowing_rounding(), growing).exit_code, 0);
    assert_found(
        &BASE.compare(allowing_rounding(), growing),
        Verdict::Diverged,
        1,
        "z_first",
        CauseKind::Unknown,
    );
}

#[test]
fn rounding_does_not_hide_a_later_fault() {
    type Change = fn(&mut Content);
    let cases: [(u64, Change, &str, CauseKind); 5] = [
        (2, |content| content.scale("embed.weight.grad", 1.001), "embed.weight.grad", CauseKind::Unknown),
        (6, |content| content.scale("embed.weight.grad", 1.001), "embed.weight.grad", CauseKind::Unknown),
        (
            6,
            |content| flip(&mut content.values("embed.weight.grad")[9], 30),
            "embed.weight.grad",
            CauseKind::Corruption,
        ),
        (6, |content| content.values("a_second")[9] = f32::NAN, "a_second", CauseKind::NonFinite),
        (
            9,
            |content| content.scale("norm.running_mean", 1.9),
            "norm.running_mean",
            CauseKind::BatchStatistics,
        ),
    ];
    for (fault_step, change, tensor, cause) in cases {
        let findings = THREADED.compare(allowing_rounding(), |step, content| {
            content.drift(2e-7);
            at(fault_step, change)(step, content);
        });
        assert_found(&findings, Verdict::Diverged, fault_step, tensor, cause);
        assert_eq!(findings.drift.unwrap().onset.step, Some(1));
    }
}

#[test]
fn a_gradient_that_is_mathematically_zero_raises_no_alarm() {
    let noise = |size: f32| {
        move |step: u64, content: &mut Content| {
            if step > 0 {
                content.scale("embed.weight.grad", size)
            }
        }
    };
    let findings = reported(BASE.log(noise(1e-8)), THREADED.log(noise(-2e-8)), allowing_rounding());
    assert_no_verdict(&findings, "step 1 is not verified");
}

#[test]
fn splits_are_compared_by_their_accumulated_gradients() {
    let split = |weight: f32| {
        move |step: u64, content: &mut Content| {
            let mut second = Content::new(step).tensors;
            second.retain(|tensor| tensor.microbatch.is_some());
            second.iter_mut().for_each(|tensor| tensor.microbatch = Some(1));
            if step > 0 {
                content.scale("x", 2.0);
                content.tensors.splice(..6, second.into_iter().chain(Content::new(step).tensors.drain(1..2)));
                content.drift(weight - 1.0);
            }
        }
    };
    let correct = BASE.compare(Options::default(), split(1.000_000_2));
    assert_found(&correct, Verdict::Rounding, 1, "head.weight.grad", CauseKind::Rounding);
    let wrong = BASE.compare(Options::default(), split(1.01));
    assert_eq!((wrong.verdict, wrong.first.unwrap().phase), (Verdict::Diverged, Some(Phase::Backward)));
    assert_eq!(BASE.compare(Options::default(), split(1.0)).verdict, Verdict::Rounding);
}

#[test]
fn steps_that_one_side_lacks_are_never_skipped_in_silence() {
    let run = |steps, options| Run { steps, ..BASE }.compare(options, |_, _| {});
    assert_no_verdict(&run(0..=6, Options::default()), "the run lacks steps 7-9");
    assert_no_verdict(&run(4..=9, Options::default()), "--steps 4..9");
    assert_no_verdict(&run(0..=12, Options::default()), "the reference lacks step 10");
    assert_no_verdict(&run(0..=9, within("5..20")), "neither side has");
    assert_no_verdict(&run(0..=9, within("15..")), "nothing was compared");
    assert_no_verdict(&run(20..=29, Options::default()), "nothing was compared");
    let part = run(4..=12, within("4..9"));
    assert_eq!((part.exit_code, part.comparison.steps_compared, part.not_compared.len()), (0, 6, 1));
}

#[test]
fn a_run_that_broke_off_cannot_pass_but_can_fail() {
    let broken = || Run { ending: Ending::failed("out of memory"), threads: 2, ..BASE };
    assert_no_verdict(&broken().compare(Options::default(), |_, _| {}), "out of memory");
    assert_no_verdict(
        &broken().compare(allowing_rounding(), |_, content| content.drift(2e-7)),
        "out of memory",
    );
    let keep_going = Options { keep_going: true, ..Options::default() };
    let diverged = broken().compare(keep_going, at(3, |content| content.drift(0.1)));
    assert_eq!(
        (diverged.exit_code, diverged.comparison.steps_compared, diverged.comparison.steps_differing),
        (1, 9, 1)
    );
}

#[test]
fn tensors_are_left_out_only_by_name() {
    let without_activation =
        |_: u64, content: &mut Content| content.tensors.retain(|tensor| tensor.name != "z_first");
    assert_no_verdict(&BASE.compare(Options::default(), without_activation), "z_first");
    assert_eq!(BASE.compare(ignoring("z_*"), without_activation).exit_code, 0);
    assert_no_verdict(&BASE.compare(ignoring("*"), |_, _| {}), "nothing was compared");

    let both_change = at(5, |content| {
        ["head.weight.grad", "embed.weight.grad"].into_iter().for_each(|name| content.scale(name, 2.0))
    });
    assert_eq!(BASE.compare(ignoring("*.grad"), &both_change).exit_code, 0);
    assert_found(
        &BASE.compare(ignoring("head"), &both_change),
        Verdict::Diverged,
        5,
        "embed.weight.grad",
        CauseKind::GradientScale,
    );
}

#[test]
fn a_colliding_tag_is_caught_by_the_role() {
    let mut run = BASE.log(at(5, |content| flip(&mut content.values("a_second")[1], 4)));
    let mut tags = BASE.log(|_, _| {});
    let mut comparison = LiveComparison::new(BASE.log(|_, _| {}), run.header(), Options::default());
    while let Some(step) = run.next_step().unwrap() {
        comparison.push(&Step { tags: tags.next_step().unwrap().unwrap().tags, ..step });
    }
    assert_eq!(Reported::from(comparison.finish(None, &[])).first.and_then(|first| first.step), Some(5));
}

#[test]
fn ignoring_a_tensor_does_not_blind_the_rest_of_its_role() {
    let with = |fault: fn(&mut Content), step: u64| {
        THREADED.compare(
            Options { allow_rounding: true, ..ignoring("head.weight.grad") },
            move |number, content| {
                content.drift(2e-7);
                at(step, fault)(number, content);
            },
        )
    };
    assert_eq!(with(|_| {}, 5).exit_code, 0);
    let spike = with(|content| flip(&mut content.values("embed.weight.grad")[0], 30), 5);
    assert_found(&spike, Verdict::Diverged, 5, "embed.weight.grad", CauseKind::Corruption);
    assert_no_verdict(
        &with(|content| content.values("embed.weight.grad").reverse(), 5),
        "--check-frequency 1",
    );
    assert_eq!(with(|content| content.scale("embed.weight.grad", 1.1), 5).verdict, Verdict::Diverged);
    assert_eq!(with(|content| content.scale("head.weight.grad", 1.1), 2).exit_code, 0);
}

#[test]
fn drift_from_before_the_range_is_no_fault_but_a_bug_from_before_it_is() {
    let options = || Options { allow_rounding: true, ..within("7..") };
    let growing =
        noisy_run::Training { noise: |step| 4e-7 * 1.35f32.powi(step as i32), ..noisy_run::FLOAT32 };
    let found = growing.compare_with(Options { allow_rounding: true, ..within("18..") }, false, |_| {});
    assert_eq!((found.exit_code, found.comparison.steps_compared), (0, 3));
    assert_eq!(THREADED.compare(options(), |_, content| content.drift(1e-3)).verdict, Verdict::Diverged);
}

#[test]
fn a_gradient_that_shrinks_by_cancellation_raises_no_alarm() {
    let converged = |error: f32| {
        move |step, content: &mut Content| {
            content.drift(if error > 0.0 && step > 0 { 2e-7 } else { 0.0 });
            for name in ["head.weight.grad", "embed.weight.grad"] {
                content.scale_if(step == 6, name, 1e-4 + error);
            }
        }
    };
    let verdict = |error| {
        reported(BASE.log(converged(0.0)), THREADED.log(converged(error)), allowing_rounding()).verdict
    };
    assert_eq!((verdict(2e-7), verdict(1e-4)), (Verdict::Incomplete, Verdict::Diverged));
}

#[test]
fn a_few_values_that_cancel_raise_no_alarm() {
    let cancelling = |error: f32| {
        at(2, move |content| *content.values("embed.weight.grad") = [1e-3 + error, 1e-3 - error].repeat(10))
    };
    let verdict = |error| {
        reported(BASE.log(cancelling(0.0)), THREADED.log(cancelling(error)), allowing_rounding()).verdict
    };
    assert_eq!((verdict(4e-6), verdict(1e-4)), (Verdict::Incomplete, Verdict::Diverged));
}
