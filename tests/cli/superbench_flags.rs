use serde_json::json;

use crate::harness::Folder;

const LENET: &str = "train --model_type lenet --num_steps 4";

#[test]
fn flags_without_an_effect_are_noted_and_change_no_bit() {
    let folder = Folder::new();
    folder.pass("train --model lenet --num-steps 4 --generate-log ref");
    let flags = "--num_workers 8 --log_raw_data --log_flushing --exclude_copy_time --force_fp32 --duration 0";
    let output =
        folder.command(&format!("{LENET} --compare-log ref --log_n_steps 2 {flags}")).output().unwrap();
    let said = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success());
    assert_eq!(
        [said.matches("has no effect").count(), said.matches("| step time").count()],
        [4, 2],
        "{said}"
    );
    folder.refuse(&format!("{LENET} --model resnet18"), "both name the model");
}

#[test]
fn later_runs_are_held_to_the_first() {
    let folder = Folder::new();
    assert_eq!(folder.pass(&format!("{LENET} --run_count 3"))["verdict"], "identical");
    assert_eq!(folder.fail(&format!("{LENET} --run_count 2 --inject bit-flip@3"))["first"]["step"], 3);
}

#[test]
fn a_run_that_its_duration_has_ended_replays() {
    let folder = Folder::new();
    let steps = &folder.pass("train --model lenet --num-steps 1000000 --duration 1 --generate-log ref")["run"]
        ["steps"];
    let replay = folder.pass("train --compare-log ref");
    assert_eq!(json!([replay["verdict"], replay["run"]["steps"]]), json!(["identical", steps]));
}

#[test]
fn a_duration_ends_a_replay_whose_report_lists_the_steps_that_it_left_out() {
    let folder = Folder::new();
    // The reference is long enough on any machine, and a replay would have to be four times as fast to finish.
    let reference = folder.pass("train --model lenet --num-steps 1000000 --duration 4 --generate-log ref");
    let last = reference["run"]["steps"].as_u64().unwrap();
    let replay = "train --compare-log ref --duration 1";
    let report = folder.pass(replay);
    let taken = report["run"]["steps"].as_u64().unwrap();
    assert_eq!(report["steps_compared"], taken);
    let left_out =
        format!("steps {} to {last} of the reference: --duration ended the run earlier", taken + 1);
    assert_eq!(report["not_compared"], json!([left_out]));

    folder.refuse(&format!("{replay} --steps ..{last}"), "the run lacks steps");
    folder.refuse(&format!("{replay} --inject bit-flip@{last}"), "did not strike");
    folder.refuse("train --compare-log ref --duration 100 --num-steps 3", "the run lacks steps");
    assert_eq!(folder.fail(&format!("{replay} --inject bit-flip@2"))["first"]["step"], 2);
}

#[test]
fn full_float32_is_kept_without_determinism_and_in_the_replay() {
    let folder = Folder::new();
    folder.pass(&format!("{LENET} --no-determinism --generate-log loose"));
    folder.pass(&format!("{LENET} --no-determinism --force_fp32 --generate-log full"));
    assert!(folder.pass("compare loose full")["differences"].to_string().contains("ieee"));
    assert_eq!(folder.pass("train --compare-log full")["differences"], json!([]));
}
