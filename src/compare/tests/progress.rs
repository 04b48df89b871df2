//! When a comparison stops, and what it then says was left out.

use super::fixture::*;
use crate::compare::*;
use crate::log::{Ending, Number, Phase, Reader, Role, UnseenKind};
use crate::trace::{self, Label, TensorState};
use crate::verdict::{CauseKind, Verdict};

/// The first step that is not answered with `Continue`, and the findings.
fn feed(reference: Run, run: Reader, options: Options) -> (Option<(u64, Progress)>, Reported) {
    let mut comparison = LiveComparison::new(reference.log(|_, _| {}), run.header(), options);
    let answers = steps_of(run).into_iter().map(|step| (step.number, comparison.push(&step)));
    let last = answers.into_iter().find(|(_, progress)| *progress != Progress::Continue);
    (last, comparison.finish(None, &[UnseenKind::MetaTensor.into(), UnseenKind::MetaTensor.into()]).into())
}

fn tolerating(relative: f64, absolute: f64) -> Options {
    Options { tolerance: Tolerance::new(Some(relative), Some(absolute)), ..Options::default() }
}

fn left_out(findings: &Reported) -> String {
    findings.not_compared.join("; ")
}

#[test]
fn a_run_is_told_to_stop_as_soon_as_there_is_an_answer() {
    let same = || BASE.log(|_, _| {});
    let rounding = || THREADED.log(|step, content| content.drift(if step >= 3 { 2e-7 } else { 0.0 }));
    let at_rounding = Options { stop_at_rounding: true, ..Options::default() };
    assert_eq!(feed(BASE, rounding(), Options::default()).0, None);
    assert_eq!(feed(BASE, rounding(), at_rounding).0, Some((3, Progress::Diverged)));
    assert_eq!(feed(BASE, same(), within("..4")).0, Some((4, Progress::Exhausted)));

    let (last, findings) = feed(BASE, BASE.log(at(3, |content| content.drift(0.1))), Options::default());
    assert_eq!(
        (last, left_out(&findings), findings.error),
        (Some((3, Progress::Diverged)), "tensors on the meta device".into(), None)
    );
    let (last, findings) = feed(Run { steps: 0..=5, ..BASE }, same(), Options::default());
    assert_eq!(last, Some((6, Progress::Exhausted)));
    assert_eq!(left_out(&findings), "step 6 and any later ones: only in the run; tensors on the meta device");
}

#[test]
fn a_broken_reference_passes_only_as_far_as_it_goes() {
    let broken = || Run { steps: 0..=5, ending: Ending::failed("out of memory"), ..BASE };
    let (last, findings) = feed(broken(), BASE.log(|_, _| {}), Options::default());
    assert_no_verdict(&findings, "out of memory");
    assert_eq!(
        (last, left_out(&findings)),
        (Some((6, Progress::Exhausted)), "tensors on the meta device".into())
    );
    assert!(feed(broken(), BASE.log(|_, _| {}), within("..5")).1.passed);
    assert_no_verdict(&feed(broken(), BASE.log(|_, _| {}), within("..6")).1, "out of memory");
}

#[test]
fn steps_before_the_reference_count_only_within_the_range() {
    let late = |options| feed(Run { steps: 4..=9, ..BASE }, BASE.log(|_, _| {}), options).1;
    assert!(late(within("4..")).passed);
    assert_no_verdict(
        &late(within("2..")),
        "the reference lacks steps 2-3 of the run; to compare only what both have, pass --steps 4..9",
    );
    let both_late = |range| {
        feed(Run { steps: 4..=9, ..BASE }, Run { steps: 4..=9, ..BASE }.log(|_, _| {}), within(range)).1
    };
    assert_no_verdict(&both_late("3..9"), "neither side has");
    assert_no_verdict(&both_late("4..10"), "neither side has");
    assert_no_verdict(&both_late("..3"), "no step in common in --steps ..3");
    let only_start =
        |options| feed(Run { steps: 0..=0, ..BASE }, Run { steps: 0..=0, ..BASE }.log(|_, _| {}), options).1;
    assert_no_verdict(&only_start(Options::default()), "both sides end at step 0");
    assert!(only_start(within("0")).passed);
}

#[test]
fn a_rank_that_was_stopped_for_another_lacks_nothing_and_cannot_pass_alone() {
    let run = BASE.log(|_, _| {});
    let mut comparison = LiveComparison::new(BASE.log(|_, _| {}), run.header(), Options::default());
    steps_of(run).iter().take(4).for_each(|step| _ = comparison.push(step));
    comparison.stop();
    let findings = Reported::from(comparison.finish(None, &[]));
    assert_eq!((left_out(&findings), findings.exit_code), (String::new(), 2));
    let diverged = BASE.compare(Options::default(), at(3, |content| content.drift(0.1)));
    let both = Reported::from(Comparison::merge([findings.comparison, diverged.comparison]));
    assert_eq!((both.exit_code, both.error), (1, None));
}

#[test]
fn what_only_one_side_has_is_listed_up_to_a_limit() {
    let long = || Run { steps: 0..=20, ..BASE }.log(|_, _| {});
    let mut comparison = LiveComparison::new(long(), long().header(), Options::default());
    steps_of(long()).iter().step_by(2).for_each(|step| _ = comparison.push(step));
    assert_eq!(
        left_out(&Reported::from(comparison.finish(None, &[]))),
        "steps 1, 3, 5, 7, 9, 11, 13, 15 and any later ones: only in the reference"
    );

    let with_more = |count: usize, options| {
        BASE.compare(options, |step, content| {
            for name in ["a", "b", "c", "d", "e", "f", "g", "h", "i"].into_iter().take(if step > 0 {
                count
            } else {
                0
            }) {
                let tensor = Tensor {
                    name,
                    phase: Phase::Forward,
                    role: Role::Activation,
                    values: vec![0.0; 20],
                    ..Content::new(1).tensors.remove(2)
                };
                content.tensors.insert(0, tensor);
            }
        })
    };
    assert_eq!(left_out(&with_more(8, Options::default())), "h, g, f, e, d, c, b, a: only in the run");
    assert_eq!(
        left_out(&with_more(9, Options::default())),
        "i, h, g, f, e, d, c, b and more: only in the run"
    );
    assert_eq!(left_out(&with_more(1, ignoring("a"))), "what matches --ignore a");
    assert_eq!(left_out(&with_more(0, ignoring("a"))), "what matches --ignore a (nothing does)");
}

#[test]
fn a_tensor_that_is_lacking_only_before_the_range_is_not_missed() {
    let lacking =
        |step, content: &mut Content| content.tensors.retain(|tensor| step >= 4 || tensor.name != "z_first");
    assert!(BASE.compare(within("4.."), lacking).passed);
    assert_no_verdict(&BASE.compare(within("3.."), lacking), "z_first");
}

#[test]
fn a_tolerance_replaces_the_limits_of_rounding_but_not_what_is_discrete() {
    let off = |step: u64, content: &mut Content| content.drift(if step >= 4 { 1e-3 } else { 0.0 });
    for options in [tolerating(5e-3, 0.0), tolerating(0.0, 5e-3)] {
        let findings = BASE.compare(options, off);
        assert_eq!(
            (findings.verdict, findings.passed, findings.first),
            (Verdict::WithinTolerance, true, None)
        );
    }
    for options in [tolerating(2e-4, 0.0), tolerating(0.0, 1e-4)] {
        assert_found(&BASE.compare(options, off), Verdict::Diverged, 4, "z_first", CauseKind::Unknown);
    }
    let flipped = |bit| {
        BASE.compare(
            tolerating(1e-4, 0.0),
            at(5, move |content| flip(&mut content.values("z_first")[7], bit)),
        )
    };
    assert!(flipped(0).passed);
    assert_found(&flipped(30), Verdict::Diverged, 5, "z_first", CauseKind::Corruption);
    assert_eq!(BASE.compare(tolerating(9.0, 9.0), at(2, |content| content.scale("x", 1.001))).exit_code, 1);

    let broken = || Run { ending: Ending::failed("out of memory"), ..THREADED };
    let rounding = |_, content: &mut Content| content.drift(2e-7);
    assert_no_verdict(&broken().compare(tolerating(1.0, 0.0), rounding), "out of memory");
    assert_eq!(broken().compare(Options::default(), rounding).verdict, Verdict::Rounding);
}

#[test]
fn a_loss_that_is_nan_on_both_sides_is_pointed_out() {
    let warnings = |loss: f64| {
        let with_loss = || {
            BASE.log_with(
                |_, _| {},
                |step| step.loss = Some(Number(if step.number == 4 { loss } else { 1.0 })),
            )
        };
        reported(with_loss(), with_loss(), Options::default())
            .comparison
            .warnings
            .0
            .iter()
            .map(|warning| warning.step)
            .collect::<Vec<_>>()
    };
    assert_eq!((warnings(f64::NAN), warnings(2.0)), (vec![4], vec![]));
}

#[test]
fn the_trace_goes_on_past_the_divergence_and_keeps_its_step() {
    let findings = THREADED.compare(Options { trace: true, ..within("..8") }, |step, content| {
        content.drift(2e-7);
        content.scale_if(step == 4, "embed.weight.grad", 2.0);
    });
    let trace = findings.comparison.trace.unwrap();
    let (_, gradients) =
        trace.charts[1].curves.iter().find(|(label, _)| *label == Label::Role(Role::Gradient)).unwrap();
    let drawn: Vec<_> = gradients.bins.iter().map(|bin| (bin.steps[0], bin.values[1] > 0.1)).collect();
    assert_eq!(drawn, (1..=8).map(|step| (step, step == 4)).collect::<Vec<_>>());
    // Step 1, where rounding began, is a check step and would have sizes.
    assert!(matches!(
        trace.layers[5].content,
        trace::Content::Tensor { state: TensorState::DiffersInNorm(_), .. }
    ));
    assert_eq!(findings.comparison.steps_compared, 4);
}

#[test]
fn across_splits_the_first_generator_state_still_counts() {
    let split = |is_reseeded: bool| {
        BASE.compare(
            allowing_rounding(),
            at(3, move |content| {
                let mut second = Content::new(3).tensors;
                second.retain(|tensor| tensor.microbatch.is_some());
                second.iter_mut().for_each(|tensor| tensor.microbatch = Some(1));
                content.scale_if(is_reseeded, "torch.cpu", 2.0);
                content.tensors.splice(6..6, second);
            }),
        )
    };
    assert!(split(false).passed);
    assert_found(&split(true), Verdict::Diverged, 3, "torch.cpu", CauseKind::Rng);
}

#[test]
fn replicas_are_compared_by_their_parameters_alone() {
    let replicas = |name| {
        BASE.compare(
            Options { only_parameters: true, ..Options::default() },
            at(3, move |content| content.scale(name, 2.0)),
        )
    };
    assert!(replicas("x").passed);
    assert_eq!(replicas("head.weight").first.unwrap().step, Some(3));
}

#[test]
fn the_trace_draws_each_role_apart_and_lists_the_step_that_the_verdict_names() {
    let trace = |factor: f32| {
        let findings = THREADED.compare(Options { trace: true, ..Options::default() }, |step, content| {
            content.scale_if(step == 1, "z_first", 1.0 + 2e-7);
            content.scale_if(step == 2, "a_second", 1.0 + 2e-7);
            content.scale_if(step == 9, "head.weight", factor);
        });
        findings.comparison.trace.unwrap()
    };
    let standing_out = |factor| {
        trace(factor).layers.into_iter().filter(|row| row.stands_out).map(|row| row.name).collect::<Vec<_>>()
    };
    assert_eq!([1.0, 2.0].map(standing_out), [["z_first"], ["head.weight"]]);
    let is_far =
        |(name, curve): &(Label, trace::Curve)| (name.clone(), curve.bins.last().unwrap().values[1] > 0.5);
    let found: Vec<_> = trace(2.0).charts[1].curves.iter().map(is_far).collect();
    assert_eq!(found, [(Label::Role(Role::Parameter), true), (Label::Role(Role::Gradient), false)]);
}
