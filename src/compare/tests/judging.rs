//! The rules by which a small difference is, or is not, rounding.

use super::fixture::*;
use crate::compare::*;
use crate::fingerprint::Dtype;
use crate::log::Role;
use crate::verdict::{CauseKind, Verdict};

const SCRIPT: Run = Run { source: "record", ..BASE };

fn rounding_from(onset: u64) -> impl Fn(u64, &mut Content) {
    move |step, content| content.drift(if step >= onset { 2e-7 } else { 0.0 })
}

#[test]
fn a_script_may_differ_by_rounding_from_its_first_steps_but_not_later() {
    let verdict =
        |onset| reported(SCRIPT.log(|_, _| {}), SCRIPT.log(rounding_from(onset)), Options::default()).verdict;
    assert_eq!([1, 2, 3].map(verdict), [Verdict::Rounding, Verdict::Rounding, Verdict::Diverged]);
    let at_start = SCRIPT.log(at(0, |content| content.scale("head.weight", 1.0 + 2e-7)));
    assert_found(
        &reported(SCRIPT.log(|_, _| {}), at_start, Options::default()),
        Verdict::Diverged,
        0,
        "head.weight",
        CauseKind::Init,
    );
}

#[test]
fn in_another_environment_late_rounding_is_not_blamed_for_a_later_fault() {
    let findings = THREADED.compare(Options::default(), |step, content| {
        rounding_from(4)(step, content);
        content.scale_if(step == 9, "a_second", 2.0);
    });
    assert_found(&findings, Verdict::Diverged, 9, "a_second", CauseKind::Unknown);
    assert_eq!(findings.drift.unwrap().onset.step, Some(4));
}

#[test]
fn rounding_begins_before_a_fault_of_the_same_step_only_if_it_comes_first() {
    let onset = |name| {
        let findings = THREADED.compare(
            Options::default(),
            at(1, move |content| {
                content.drift(2e-7);
                content.scale(name, 2.0);
            }),
        );
        findings.drift.and_then(|drift| drift.onset.tensor)
    };
    assert_eq!([onset("z_first"), onset("a_second")], [None, Some("z_first".into())]);
}

#[test]
fn one_nan_or_infinity_among_rounding_is_a_divergence() {
    // In place of a zero, it changes no sum.
    let with = |value: f32| {
        move |step: u64, content: &mut Content| {
            content.drift(if value == 0.0 { 0.0 } else { 2e-7 });
            if step > 0 {
                content.values("a_second")[0] = if step == 2 { value } else { 0.0 };
            }
        }
    };
    for value in [f32::NAN, f32::INFINITY] {
        let findings = reported(BASE.log(with(0.0)), THREADED.log(with(value)), allowing_rounding());
        assert_found(&findings, Verdict::Diverged, 2, "a_second", CauseKind::NonFinite);
    }
}

#[test]
fn an_activation_that_cannot_be_sized_withholds_the_pass() {
    let findings =
        THREADED.compare(Options { allow_rounding: true, ..ignoring("z_first") }, |step, content| {
            content.drift(2e-7);
            content.scale_if(step == 5, "z_first", 1.1);
        });
    assert_no_verdict(&findings, "at step 5, a_second differs and the logs cannot tell by how much");
}

#[test]
fn a_tensor_that_only_the_live_run_has_does_not_keep_its_role_from_being_sized() {
    let exit_code = |factor| {
        let run = Run { has_every_detail: true, ..THREADED }.log(|step, content| {
            content.drift(2e-7);
            content.scale_if(step == 5, "a_second", factor);
            content
                .tensors
                .extend((step > 0).then(|| Tensor { name: "new", ..Content::new(step).tensors.remove(2) }));
        });
        reported(BASE.log(|_, _| {}), run, allowing_rounding()).exit_code
    };
    assert_eq!([1.0, 1.1].map(exit_code), [0, 1]);
}

#[test]
fn a_computed_index_may_follow_rounding_but_not_lead_it_and_a_counter_neither() {
    let verdict = |name: &'static str| {
        let as_integers = move |_, content: &mut Content| {
            content
                .tensors
                .iter_mut()
                .filter(|tensor| tensor.name == name)
                .for_each(|tensor| tensor.dtype = Dtype::Int32)
        };
        let run = THREADED.log(|step, content| {
            as_integers(step, content);
            rounding_from(1)(step, content);
        });
        reported(BASE.log(as_integers), run, allowing_rounding()).verdict
    };
    assert_eq!(
        ["a_second", "z_first", "norm.running_mean"].map(verdict),
        [Verdict::Incomplete, Verdict::Diverged, Verdict::Diverged]
    );
}

#[test]
fn a_new_shape_or_hyperparameter_shows_even_if_every_digest_agrees() {
    let edited = |edit: fn(&mut crate::log::Step)| {
        let run = BASE.log_with(
            |_, _| {},
            |step| {
                if step.number == 5 {
                    edit(step)
                }
            },
        );
        reported(BASE.log(|_, _| {}), run, Options::default()).first.unwrap().text
    };
    assert_eq!(
        edited(|step| std::sync::Arc::make_mut(&mut step.shapes)[2].reverse()),
        "z_first: float32[30, 20] became float32[20, 30]"
    );
    assert_eq!(edited(|step| step.settings[0] = "2".into()), "lr: 0.1 became 2");
}

#[test]
fn the_optimizers_count_of_steps_must_be_exact_and_its_moments_need_not() {
    let verdict = |state: &'static str| {
        let as_state = move |step, content: &mut Content| {
            content
                .tensors
                .last_mut()
                .filter(|_| step > 0)
                .into_iter()
                .for_each(|tensor| tensor.role = Role::State { state: state.into() })
        };
        let run = THREADED.log(|step, content| {
            as_state(step, content);
            rounding_from(1)(step, content);
        });
        reported(BASE.log(as_state), run, Options::default()).verdict
    };
    assert_eq!(["step", "exp_avg"].map(verdict), [Verdict::Diverged, Verdict::Rounding]);
}

#[test]
fn what_is_small_depends_on_the_size_of_the_tensor_and_its_role() {
    let cause = |bit| {
        let large = |step, content: &mut Content| content.scale_if(step > 0, "z_first", 1024.0);
        let run = THREADED.log(|step, content| {
            large(step, content);
            at(2, |content| flip(&mut content.values("z_first")[3], bit))(step, content);
        });
        reported(BASE.log(large), run, Options::default()).cause.unwrap().kind
    };
    assert_eq!([4, 12].map(cause), [CauseKind::Unknown, CauseKind::Corruption]);
}
