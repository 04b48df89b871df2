use std::io::Write;
use std::process::Stdio;
use std::time::Duration;

use serde_json::json;

use crate::harness::{Answer, Folder};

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

/// A full pipe holds the replay up after its first step, so its time runs out however fast the machine is.
fn slow_replay(folder: &Folder, flags: &str) -> Answer {
    let (mut said, mut filler) = std::io::pipe().unwrap();
    let replay = format!(
        "train --compare-log ref --duration 1 --log-n-steps 1 --generate-log new --format json {flags}"
    );
    _ = std::fs::remove_file(folder.path("new"));
    let stderr = filler.try_clone().unwrap();
    std::thread::spawn(move || filler.write_all(&vec![0; 1 << 21]));
    let mut child = folder.command(&replay).stderr(stderr).stdout(Stdio::piped()).spawn().unwrap();
    while !folder.path("new").exists() && child.try_wait().unwrap().is_none() {
        std::thread::sleep(Duration::from_millis(20));
    }
    std::thread::sleep(Duration::from_millis(1500));
    std::io::copy(&mut said, &mut std::io::sink()).unwrap();
    let output = child.wait_with_output().unwrap();
    Answer { code: output.status.code().unwrap(), json: serde_json::from_slice(&output.stdout).unwrap() }
}

#[test]
fn a_duration_ends_a_replay_whose_report_lists_the_steps_that_it_left_out() {
    let folder = Folder::new();
    folder.pass("train --model lenet --num-steps 9 --generate-log ref");
    let Answer { code, json } = slow_replay(&folder, "");
    assert_eq!(
        json!([code, json["identical_steps"], json["not_compared"]]),
        json!([0, [0, 2], ["steps 3-9 of the reference: --duration ended the run earlier"]])
    );
    slow_replay(&folder, "--steps ..9").assert_refused("the run lacks steps 3-9");
    slow_replay(&folder, "--inject bit-flip@8").assert_refused("did not strike");
    folder.refuse("train --compare-log ref --duration 100 --num-steps 3", "the run lacks steps 4-9");
}

#[test]
fn full_float32_is_kept_without_determinism_and_in_the_replay() {
    let folder = Folder::new();
    folder.pass(&format!("{LENET} --no-determinism --generate-log loose"));
    folder.pass(&format!("{LENET} --no-determinism --force_fp32 --generate-log full"));
    assert!(folder.pass("compare loose full")["differences"].to_string().contains("ieee"));
    assert_eq!(folder.pass("train --compare-log full")["differences"], json!([]));
}
