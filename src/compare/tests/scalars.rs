//! Other tools' logs.

use super::fixture::*;
use crate::compare::scalars::compare_nodes;
use crate::compare::*;
use crate::log::import::{Format, Scalars};
use crate::log::{Log, Number};
use crate::report::LocationView;
use crate::trace::Label;
use crate::verdict::Verdict;

/// A space ends a row.
fn read(rows: &str) -> Vec<Scalars> {
    match Log::new(std::io::Cursor::new(rows.replace(' ', "\n")), "file".into(), &Default::default()).unwrap()
    {
        Log::Foreign(nodes) => nodes,
        Log::Own(_) => panic!("taken for a samerun log"),
    }
}

fn compare(reference: &str, run: &str, options: &Options) -> Reported {
    compare_nodes(&read(reference), &read(run), options).unwrap_or_else(Comparison::failed).into()
}

fn losses(values: &str) -> String {
    (1..)
        .zip(values.split(' '))
        .fold("step,loss".into(), |rows, (step, loss)| format!("{rows} {step},{loss}"))
}

fn logged_at(steps: &str) -> String {
    steps.split(' ').fold("step,loss".into(), |rows, step| format!("{rows} {step},1"))
}

/// The exit code, and all that the report says.
#[track_caller]
fn assert_says(findings: Reported, code: u8, text: &str) {
    let report = findings.json;
    assert!(findings.exit_code == code && report.contains(text), "{report}");
}

#[test]
fn numbers_agree_only_as_far_as_both_were_printed() {
    for (reference, run, agree) in [
        ("1.234 2.345", "1.23449 2.34451", true),
        ("1.234 2.345", "1.23451 2.34451", false),
        ("1.234 2.345", "1.2345 2.3445", true),
        ("1.234 2.345", "1.2345000001 2.3445", false),
        ("1.234 2.345", "1.23401 2.345", false),
        ("1.234 2.345 3.456", "1.23401 2.34501 3.456", true),
        ("1.234 2.345 3.456 4.567", "1.23401 2.34501 3.456 4.567", false),
        ("1.234 2.345", "1.23400001 2.34500001", true),
        ("1.234 2.345", "1.2340000001 2.3450000001", false),
        ("1234.56789012 2345.67890123", "1234.56789012 2345.678901231", false),
        ("123 234", "123.1 234.1", false),
        ("0.5 0.2", "0.51 0.21", false),
        ("0.1", "0.10000000149011612", true),
        ("0.1", "0.10000000149011613", false),
        ("0.1", "0.1000000015", false),
        ("0.1000000001 5 6", "0.10000000149011612 5 6", false),
        ("nan inf", "nan inf", true),
        ("nan", "1", false),
        ("1.234 2.345 3.456", "1.23401 2.34501 inf", false),
        ("inf", "-inf", false),
        ("749931980199534315", "749931980199534315", true),
        ("749931980199534315", "749931980199534316", false),
    ] {
        for [reference, run] in [[reference, run], [run, reference]] {
            let findings = compare(&losses(reference), &losses(run), &Options::default());
            assert_eq!(findings.exit_code, u8::from(!agree), "{reference} against {run}");
        }
    }
}

#[test]
fn a_float32_may_lie_just_beyond_what_was_printed_of_it() {
    let passes = |value: f32| {
        let mut events = read(&losses("1"));
        let points = &mut events[0].series[0].points;
        *points =
            points.iter().map(|point| crate::log::import::Point { value: value.into(), ..point }).collect();
        events[0].series[0].precision =
            crate::log::import::Precision { decimals: 400, digits: 17, is_float32: true };
        compare_nodes(&read(&losses("1.5002")), &events, &Options::default()).unwrap().outcome.passed()
    };
    let edge = 1.50025f32;
    assert_eq!([edge, edge.next_up().next_up()].map(passes), [true, false]);
}

#[test]
fn a_tolerance_covers_what_is_finite() {
    let options = Options { tolerance: Tolerance::new(Some(0.3), None), ..Options::default() };
    let verdict = |run| compare(&losses("10 20"), &losses(run), &options).verdict;
    assert_eq!(
        ["10 20", "13 20", "14 20", "inf 20"].map(verdict),
        [Verdict::Identical, Verdict::WithinTolerance, Verdict::Diverged, Verdict::Diverged]
    );
}

#[test]
fn a_step_may_be_missing_only_where_one_side_logs_less_often() {
    for (reference, run, steps, code, text) in [
        ("1 2 3 4 5 6 7", "2 4 6", "..", 0, "logs less often"),
        (
            "1 2 3 4 5 6 7 8",
            "2 4 6",
            "..",
            2,
            "the run lacks step 8 of loss; to compare only what both have, pass --steps 2..6",
        ),
        ("2 4 6", "1 2 3 4 5 6 7", "..", 0, "logs less often"),
        ("2 3 4 5 6 7 8", "4 6 8", "..", 2, "the run lacks step 2 of"),
        (
            "1 2 3 4 5 6 7 8 9 10",
            "2 4 8 10",
            "..",
            2,
            "the run lacks steps 5-7 of loss; compare the steps on either side",
        ),
        ("2 4 6 8 10", "2 4 5 6 8 10", "..", 2, "the reference lacks step 5"),
        ("1 2 3", "1 2", "..", 2, "step 3: only in the reference"),
        ("1 2 3", "1 2", "..2", 0, "steps outside --steps ..2"),
        ("1 2", "3 4", "..", 2, "no step in common\""),
        ("1 2", "1 2", "5..", 2, "no step in common in --steps 5.."),
        ("10 20 30", "10 20 30", "..39", 0, ""),
        ("10 20 30", "10 20 30", "..40", 2, "neither side has"),
        ("1 2 3", "1 2 3 2 3", "..", 0, "after a restart"),
        ("1 2", "1 1 2 2", "..", 0, "after a restart"),
    ] {
        assert_says(compare(&logged_at(reference), &logged_at(run), &within(steps)), code, text);
    }
}

#[test]
fn after_a_restart_the_last_value_counts_but_rows_of_ranks_all_do() {
    let (plain, restarted) = (losses("5 6 7"), "step,loss 1,5 2,9 3,7 2,6 3,7");
    let (ranks, nulls) = ("step,loss 1,5 1,5 2,9 2,6 3,7 3,7", "step,loss 1,5 2,NA 3,7 4,NA 5,1");
    let every_step = losses("5 6 7 8 1");
    for (one, other, code) in [(&*plain, restarted, 0), (&plain, ranks, 2), (&every_step, nulls, 2)] {
        assert_says(compare(one, other, &Options::default()), code, "");
        assert_says(compare(other, one, &Options::default()), code, "");
    }
}

#[test]
fn the_first_difference_is_the_earliest_and_among_those_the_loss() {
    let reference = "step,lr,acc,loss 0,1,1,1 1,1,1,4 2,1,0,1 3,1,1,1";
    let first = |run: &str, keep_going| {
        let options = Options { keep_going, trace: true, ..Options::default() };
        compare(reference, &format!("step,lr,acc,loss 0,1,1,1 {run}"), &options)
    };
    assert_says(first("1,2,2,5 2,1,0,1 3,1,1,1", false), 1, "loss: 4 became 5; relative difference 0.25");
    assert_says(first("1,2,2,5 2,1,0,1 3,1,1,1", false), 1, "nor name a tensor");
    assert_says(first("1,2,1,4 2,1,0,9 3,1,1,1", false), 1, "The learning rates differ");
    assert_says(first("1,1,1,4 2,1,3,1 3,1,1,1", false), 1, "acc: 0 became 3\"");
    assert_says(first("1,1,1,4 2,1,3,1 3,1,1,1", false), 1, "leave it out with --ignore");
    assert_says(first("1,1,1,nan 2,1,0,1 3,1,1,1", false), 1, "on one side only");
    let counts = |keep_going| {
        let findings = first("1,1,1,4 2,1,0,2 3,1,1,2", keep_going);
        (findings.comparison.steps_compared, findings.comparison.steps_differing)
    };
    assert_eq!([false, true].map(counts), [(2, 1), (3, 2)]);

    let findings = first("1,1,1,5 2,1,0,1", false);
    let LocationView { old, new, relative_l2, tensor, .. } = findings.first.unwrap();
    assert_eq!(
        (old, new, relative_l2, tensor),
        (Some(Number(4.0)), Some(Number(5.0)), Some(0.25), Some("loss".into()))
    );
    let trace = findings.comparison.trace.unwrap();
    let rows: Vec<_> = trace.layers.iter().map(|row| (row.name.as_str(), row.stands_out)).collect();
    assert_eq!(rows, [("loss", true), ("acc", false), ("lr", false)]);
    assert_eq!(
        trace.heat.unwrap().curves[0].1.bins.iter().map(|bin| bin.values[1]).collect::<Vec<_>>(),
        [0.0, 0.25, 0.0]
    );
    assert_eq!(trace.charts[1].curves[0].0, Label::Name("loss".into()));
    assert_eq!(trace.charts[0].curves.iter().map(|(_, curve)| curve.bins.len()).collect::<Vec<_>>(), [4, 3]);
    assert_eq!(findings.error, None);
}

#[test]
fn metrics_are_paired_by_name_or_as_asked() {
    let pairing = |pair: &str| Options { metrics: vec![pair.parse().unwrap()], ..Options::default() };
    let plain = Options::default();
    for (reference, run, options, code, text) in [
        ("step,Top-1 1,2", "step,top1 1,3", &plain, 1, ""),
        ("step,lm_loss 1,2", "step,loss 1,3", &plain, 1, ""),
        ("step,loss,time 1,2,3", "step,loss,time,eta 1,2,4,5", &plain, 0, "time, eta: timings"),
        ("step,loss,time 1,2,3", "step,loss,time 1,2,4", &pairing("Time"), 1, ""),
        ("step,loss 1,2", "step,loss,acc 1,2,3", &plain, 0, "\"acc: only in the run"),
        ("step,loss,acc 1,2,3", "step,loss 1,2", &plain, 2, "lacks metrics that the reference has (acc)"),
        ("step,loss,acc 1,2,3", "step,loss 1,2", &ignoring("acc"), 0, "--ignore acc\",\"tensors"),
        ("step,loss 1,2", "step,loss,acc 1,2,3", &ignoring("acc"), 0, "--ignore acc\",\"tensors"),
        ("step,acc,Top1 1,2,3", "step,acc,top1 1,2,4", &ignoring("top1"), 0, ""),
        ("step,loss 1,2", "step,loss 1,2", &ignoring("acc"), 0, "(nothing does)"),
        ("step,acc,top1 1,2,3", "step,acc,top1 1,3,2", &pairing("acc=top1"), 2, "has (top1)"),
        ("step,acc 1,2", "step,top1 1,2", &plain, 2, "(the reference has acc, the run top1); pair two"),
        ("step,lr 1,2", "step,lr 1,2", &plain, 2, "(the reference has none, the run none); pair two"),
        ("step,lr 1,2", "step,lr 1,2", &pairing("lr"), 0, ""),
        ("step,acc 1,2", "step,acc 1,2", &pairing("top1"), 2, "has no top1"),
        ("step,loss,acc 1,2,3", "1\t2", &plain, 0, "acc: only in the reference"),
        (r#"{"b/m/return_code":0}"#, r#"{"b/m/return_code":0}"#, &plain, 2, "--enable_determinism"),
        (r#"{"b/m/deterministic_loss":0}"#, "step,acc 1,2", &plain, 2, "pair two"),
        ("step,loss 1,nan", "step,loss 1,nan", &plain, 0, "both are broken"),
        ("step,loss,a 1,2,x", "step,loss,a,b 1,2,x,y", &plain, 0, "\"text: a\",\"text: a, b\""),
    ] {
        assert_says(compare(reference, run, options), code, text);
    }
}

#[test]
fn a_log_that_failed_passes_only_up_to_a_step_that_it_has() {
    let stops = "step,loss,lr 1,1,1 2,1,1 3,1,1 9,,1";
    assert_says(compare(stops, stops, &Options::default()), 2, "in file, loss ends at step 3");
    assert_says(compare(stops, stops, &within("..3")), 0, "");
    assert_says(compare(stops, stops, &within("..4")), 2, "loss ends at step 3");
}

#[test]
fn a_mean_is_compared_only_over_a_whole_run_and_its_settings_are_listed() {
    let summary = |seed| format!(r#"{{"b/m/deterministic_loss":2,"b/m/deterministic_config_seed":{seed}}}"#);
    assert_says(compare(&summary(1), &summary(1), &Options::default()), 0, "only their mean");
    assert_says(compare(&summary(1), &summary(1), &within("1..")), 2, "nothing was compared");
    let findings = compare(&summary(1), &summary(2), &Options::default());
    assert!(
        findings.json.contains(r#""reference":1,"run":2"#)
            || findings.json.contains(r#""reference":"1","run":"2""#)
    );
    assert_says(findings, 1, "\"step\":null");
}

#[test]
fn our_steps_take_the_numbers_of_a_tool_that_counts_from_zero() {
    let mut ours = read(&losses("5 6")).remove(0);
    ours.format = Format::Samerun;
    for (other, is_renumbered) in [("step,loss 0,5 1,6", true), ("step,loss 1,5 2,6", false)] {
        let findings = Reported::from(compare_scalars(&ours, &read(other)[0], &Options::default()).unwrap());
        assert!(findings.passed);
        assert_eq!(findings.not_compared[0].contains("counts from 0"), is_renumbered);
    }
    assert_says(compare(&losses("5 6"), "step,loss 0,5 1,6", &Options::default()), 1, "");
}

#[test]
fn each_node_is_held_to_its_namesake_or_to_what_all_agree_on() {
    let fleet =
        |nodes: &str| nodes.split(' ').fold("step,host,loss".into(), |rows, node| format!("{rows} 1,{node}"));
    for (reference, run, code, text) in [
        ("a,1 b,2", "b,2 a,1", 0, ""),
        ("a,1 b,1", "c,1 d,1", 0, ""),
        ("a,1", "c,1 d,2 e,1", 1, "on d, loss"),
        ("a,1", "c,1 d,2 e,1", 1, "Nodes that differ, of 3: d."),
        ("a,1 b,2", "a,1 c,1", 2, "its own nodes disagree"),
        ("a,1 b,1", "a,1 c,1", 2, "lacks nodes of the reference (b)"),
        ("a,1 b,2", "a,1", 2, "lacks nodes of the reference (b)"),
    ] {
        assert_says(compare(&fleet(reference), &fleet(run), &Options::default()), code, text);
    }
}
