//! The text formats of single tools.

use serde_json::json;

use super::{brief, only, read};
use crate::log::import::{Format, Kind};

fn console(process: &str, text: &str) -> String {
    format!("\x1b[0m[2026-01-01 00:00:00,000 {process}\x1b[0m][x.py:1][INFO] {text}\n")
}

#[test]
fn each_text_format_is_recognised_and_read() {
    for (text, format, expected) in [
        ("1 8.5\n2 7.25\n".into(), Format::Torchtitan, "loss 1:8.5 2:7.25"),
        (
            r#"{"lm loss": {"start_step": 1, "values": {"1": "nan", "2": 3.5, "3": "nan"}},
                "old": {"start_step": 2, "step_interval": 5, "values": [1, 2]}}"#
                .into(),
            Format::Megatron,
            "lm loss 2:3.5 3:NaN; old 2:1 7:2",
        ),
        (
            r#"{"global_step": 9, "log_history": [{"loss": 2, "step": 5}, {"eval_loss": Infinity, "step": 5}]}"#.into(),
            Format::HuggingFace,
            "loss 5:2; eval_loss 5:inf",
        ),
        (
            "{\"b:x/m/deterministic_loss_rank0\": NaN, \"node\": \"a\"}\n{\"b:x/m/deterministic_loss_rank0\": 2, \"node\": \"b\"}".into(),
            Format::Superbench,
            "a; m/deterministic_loss mean:NaN | b; m/deterministic_loss mean:2",
        ),
        (
            r#"{"name": "m", "return_code": 0, "result": {"deterministic_loss": [2.5]}}"#.into(),
            Format::Superbench,
            "m/deterministic_loss mean:2.5",
        ),
        (
            console("a:7", "Loss at step 10: 4.5") + &console("b:7", "ActMean at step 10: nan"),
            Format::SuperbenchConsole,
            "a; loss 10:4.5 | b; actmean 10:NaN",
        ),
        (
            "-- Epoch 0 --\niteration,4\nlayer 2\nmax bw dW value: 1\n-- Epoch 1 --\niteration,0\nfc,fw activation,min,1,avg,2,max,-nan".into(),
            Format::Piranha,
            "layer 2 dw max 4:1; layer 2 fc fw activation min 5:1; layer 2 fc fw activation avg 5:2; layer 2 fc fw activation max 5:NaN",
        ),
        (
            "Step,a - loss,a - loss__MIN,b - loss,b - _step\n1,2,2,3,7\n".into(),
            Format::Table,
            "a; loss 1:2 | b; loss 1:3",
        ),
        ("step,rank,loss\n1,0,2\n1,1,3\n".into(), Format::Table, "loss[rank 0] 1:2; loss[rank 1] 1:3"),
    ] {
        let text: String = text;
        assert_eq!(brief(text.clone()), expected);
        assert_eq!(read(text).unwrap()[0].format, format);
    }
}

#[test]
fn a_file_that_only_resembles_a_format_is_a_table() {
    let history = "{\"step\": 1, \"log_history\": [2]}\n";
    assert_eq!(only(&history.repeat(2)).format, Format::Table);
    assert_eq!(
        brief("{\"step\": 1, \"a\": {\"start_step\": 1, \"values\": 2}}\n".repeat(2)),
        "a.start_step 1:1 1:1; a.values 1:2 1:2"
    );
    assert_eq!(brief(r#"{"step": 1, "norms": {"values": [2]}}"#), "norms.values[0] 1:2");
    assert_eq!(brief("my run\n7 2.5\n"), "loss 7:2.5");
    assert_eq!(brief("rate 0.1\n7 2.5\n"), "loss 7:2.5");
}

#[test]
fn a_setting_is_the_same_as_a_whole_number_and_as_a_float() {
    let node = only(r#"{"max_steps": 4.0, "log_history": [{"loss": 2, "step": 5}]}"#);
    assert_eq!(
        (json!(node.config), node.format),
        (json!({"max_steps": 4}), crate::log::import::Format::HuggingFace)
    );
}

#[test]
fn steps_that_a_leg_of_megatron_did_not_run_are_noted() {
    let notes = |first: &str| {
        only(&format!(r#"{{"loss": {{"start_step": 1, "values": {{"1": {first}, "2": 3}}}}}}"#)).unread
    };
    assert!(notes("4").is_empty());
    assert_eq!(notes("\"nan\""), [crate::log::import::Unread::StepsNotRun { before: 2 }]);
}

#[test]
fn a_cut_line_of_piranha_is_refused() {
    assert!(brief("fc,fw activation,min,1,avg,2,max,3\nfc,fw activation,min,1").contains("line 2 lacks"));
}

#[test]
fn superbench_tells_results_from_the_rest_and_a_failed_benchmark() {
    let node = |code: u8| {
        only(&json!({"b/m/return_code": code, "b/m/deterministic_loss": 2, "b/m/fp32_train": 3}).to_string())
    };
    let kinds: Vec<_> = node(0).series.iter().map(|series| series.kind).collect();
    assert_eq!(kinds, [Kind::Bookkeeping, Kind::Result, Kind::Cost]);
    assert_eq!([0, 3].map(|code| node(code).failure.is_some()), [false, true]);
}

#[test]
fn a_console_names_its_models_only_if_it_has_several() {
    let run = |model: &str| {
        console("a:7", &format!("Model placement - model: {model}, GPU"))
            + &console("a:7", "Loss at step 1: 2")
    };
    assert_eq!(brief(run("x")), "a; loss 1:2");
    assert_eq!(brief(run("x") + &run("y")), "a; x/loss 1:2; y/loss 1:2");
}

#[test]
fn ranks_that_print_in_turns_are_sorted_and_a_restart_is_not() {
    let values = |lines: [(u8, u8, u8); 4]| {
        let line =
            |(process, step, loss)| console(&format!("a:{process}"), &format!("Loss at step {step}: {loss}"));
        only(&lines.map(line).concat()).series[0].points.iter().map(|point| point.value).collect::<Vec<_>>()
    };
    assert_eq!(values([(7, 1, 9), (8, 1, 8), (7, 2, 7), (7, 2, 6)]), [8.0, 9.0, 6.0, 7.0]);
    assert_eq!(values([(7, 1, 9), (7, 2, 7), (8, 1, 8), (8, 2, 6)]), [9.0, 8.0, 7.0, 6.0]);
}

#[test]
fn megatron_pads_with_nan_in_every_metric_and_a_broken_run_does_not() {
    let golden = |zeros: &str| {
        let metric = |last: &str| format!(r#"{{"start_step": 1, "values": {{"1": 3, "2": {last}}}}}"#);
        brief(format!(r#"{{"lm loss": {}, "num-zeros": {}}}"#, metric("\"nan\""), metric(zeros)))
    };
    assert_eq!(golden("\"nan\""), "lm loss 1:3; num-zeros 1:3");
    assert_eq!(golden("7"), "lm loss 1:3 2:NaN; num-zeros 1:3 2:7");
}

#[test]
fn a_loss_that_the_trainer_logs_as_zero_is_nan_unless_it_has_neared_zero() {
    let state = |losses: [f64; 3]| {
        let history: Vec<_> =
            (1..).zip(losses).map(|(step, loss)| json!({"step": step, "loss": loss})).collect();
        brief(json!({"log_history": history}).to_string())
    };
    assert_eq!(state([2.5, 0.0, 0.0]), "loss 1:2.5 2:NaN 3:NaN");
    assert_eq!(state([2.5, 0.001, 0.0]), "loss 1:2.5 2:0.001 3:0");
    assert_eq!(state([0.001, 2.5, 0.0]), "loss 1:0.001 2:2.5 3:NaN");
    let with_gradient =
        |norm: &str| brief(format!("step,loss,grad_norm,learning_rate\n1,0.04,1,1\n2,0,{norm},1"));
    assert!(with_gradient("0.5").starts_with("loss 1:0.04 2:0;"));
    assert!(["0", "nan"].iter().all(|norm| with_gradient(norm).starts_with("loss 1:0.04 2:NaN;")));
}

#[test]
fn a_restart_that_ends_before_the_leg_that_it_replaces_is_not_whole() {
    let failure = |steps: &[u64]| {
        let rows: String = steps.iter().map(|step| format!("{step},2.5\n")).collect();
        only(&format!("step,loss\n{rows}")).failure.map(|failure| failure.to_string())
    };
    assert!(failure(&[1, 2, 3, 4, 2, 3]).is_some_and(|text| text.contains("ends at step 3")));
    assert_eq!([failure(&[1, 2, 3, 4, 2, 3, 4]), failure(&[4, 3, 2, 1])], [None, None]);
}

#[test]
fn a_traceback_at_the_end_is_a_failure_and_one_before_a_resume_is_listed() {
    let (steps, crash) =
        ("step 1 loss 2.5\nstep 2 loss 2.25\n", "[rank0]: Traceback (most recent call last):\nValueError\n");
    assert!(only(&format!("{steps}{crash}")).failure.is_some_and(|own| own.to_string().contains("line 3")));
    assert!(only(&format!("{steps}Exception ignored in: <function __del__>\n{crash}")).failure.is_none());
    assert!(only(&format!("{steps}{crash}step 2 loss 2.25\n")).failure.is_some());
    let resumed = only(&format!("{steps}{crash}step 3 loss 2.125\nstep 4 loss 2.0625\n"));
    assert!(resumed.failure.is_none() && resumed.unread == [crate::log::import::Unread::Crash { line: 3 }]);
}
