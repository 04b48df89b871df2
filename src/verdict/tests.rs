use proptest::prelude::*;

use super::*;

fn finding(step: u64) -> Finding {
    Finding { location: Location::new(step, 0, None, Detail::SplitOnly), cause: Cause::OtherData }
}

fn clean() -> Evidence {
    Evidence { examined: 1, ..Evidence::none(Question::IsSame) }
}

fn any_evidence() -> impl Strategy<Value = Evidence> {
    let observed = (0..5u8, 0..9u64).prop_map(|(kind, step)| match kind {
        0 => Observed::Nothing,
        1 => Observed::WithinTolerance,
        2 | 3 => Observed::Rounding { onset: finding(step), is_allowed: kind == 2 },
        _ => Observed::Fault(finding(step)),
    });
    let gaps =
        proptest::sample::subsequence(vec![Gap::ScalarsOnly, Gap::OnlyInitialState, Gap::Restart], 0..=2);
    (observed, 0..3u64, gaps, proptest::bool::weighted(0.2)).prop_map(
        |(observed, examined, gaps, has_failed)| {
            let failure = has_failed.then(|| anyhow::anyhow!("it broke off").into());
            Evidence { examined, observed, gaps, failure, ..clean() }
        },
    )
}

#[test]
fn each_flaw_of_the_evidence_alone_withholds_the_pass() {
    let code = |evidence| Outcome::of(evidence).exit_code();
    let rounding = |is_allowed| Observed::Rounding { onset: finding(1), is_allowed };
    assert_eq!(code(clean()), 0);
    assert_eq!(code(Evidence { gaps: vec![Gap::ScalarsOnly], observed: rounding(true), ..clean() }), 0);
    assert_eq!(code(Evidence { examined: 0, ..clean() }), 2);
    assert_eq!(code(Evidence { gaps: vec![Gap::OnlyInitialState], ..clean() }), 2);
    assert_eq!(code(Evidence { failure: Some(anyhow::anyhow!("it broke off").into()), ..clean() }), 2);
    assert_eq!(code(Evidence { observed: rounding(false), ..clean() }), 1);
    assert_eq!(code(Evidence { observed: Observed::Fault(finding(1)), examined: 0, ..clean() }), 1);
}

#[test]
fn what_the_run_lacks_withholds_the_pass_and_what_it_adds_does_not() {
    let passes = |side| {
        let mut coverage = Coverage::new(StepRange::default(), &[]);
        coverage.add_step(1, true);
        coverage.add_lone_name(side, Item::Tensor, "x");
        Outcome::of(coverage.of_steps()).passed()
    };
    assert_eq!(Side::BOTH.map(passes), [false, true]);
}

#[test]
fn a_range_must_have_results_up_to_both_of_its_ends() {
    let passes = |range: &str, interval| {
        let mut coverage = Coverage::new(range.parse().unwrap(), &[]);
        coverage.set_interval(interval);
        for step in 1..=40 {
            coverage.add_step(step, (10..=30).contains(&step));
        }
        Outcome::of(coverage.of_steps()).passed()
    };
    assert_eq!(["10..30", "9..30", "10..31", ".."].map(|range| passes(range, 1)), [true, false, false, true]);
    assert_eq!(["0..39", "1..40"].map(|range| passes(range, 10)), [true, false]);
}

#[test]
fn warnings_of_one_kind_are_counted_and_the_earliest_speaks() {
    let mut warnings = Warnings::default();
    let jump = |loss| Concern::LossJump { loss, recent_mean: 1.0 };
    for (step, concern) in
        [(5, jump(5.0)), (1, Concern::SkippedStep), (3, jump(3.0)), (3, jump(0.0)), (9, jump(9.0))]
    {
        warnings.add(step, concern);
    }
    assert_eq!(warnings.0[0], Warning { concern: jump(3.0), step: 3, count: 4 });
    assert_eq!(warnings.0.len(), 2);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn two_parts_pass_only_if_both_do_and_fail_if_either_does(one in any_evidence(), other in any_evidence()) {
        let [one, other] = [one, other].map(Outcome::of);
        let mut both = one.clone();
        both.merge(other.clone());
        prop_assert_eq!(both.passed(), one.passed() && other.passed());
        prop_assert_eq!(both.failed(), one.failed() || other.failed());
        let faults = [&one, &other].into_iter().filter(|part| part.is(Verdict::Diverged));
        if let Some(earliest) = faults.filter_map(|part| Some(part.location()?.step)).min() {
            prop_assert_eq!(both.location().unwrap().step, earliest);
        }
    }
}
