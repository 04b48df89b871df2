use serde_json::{Value, json};

use crate::harness::{Folder, answer};

const RUN: &str = "train --model lenet --num-steps 4 --generate-log";

fn camps(report: &Value) -> Value {
    let camps = report["camps"].as_array().unwrap().iter();
    camps.map(|camp| json!([camp["standing"], camp["members"].as_array().unwrap().len()])).collect()
}

#[test]
fn the_majority_names_the_outlier_and_other_setups_are_not_faulty() {
    let folder = Folder::new();
    for (name, flags) in
        [("a", ""), ("b", "--check-frequency 1"), ("flip", "--inject bit-flip@3,bit=0"), ("seed", "--seed 7")]
    {
        folder.pass(&format!("{RUN} {name} {flags}"));
    }
    let report = folder.fail("vote flip a seed b");
    let outlier = &report["outliers"][0];
    assert_eq!(
        json!([outlier["log"], outlier["device"], outlier["first"]["step"], outlier["first"]["bit"]]),
        json!(["flip", "cpu", 3, 0])
    );
    assert!(outlier["name"].as_str().unwrap().starts_with(outlier["host"].as_str().unwrap()));
    assert_eq!(camps(&report), json!([["majority", 2], ["outlier", 1], ["alone", 1]]));
    assert_eq!(report["camps"][2]["differences"][0]["name"], "seed");

    assert_eq!(folder.pass("vote a b seed")["outliers"], json!([]));
    folder.pass("vote a b flip --steps ..2");
    let tie = folder.fail("vote a ./a flip");
    assert_eq!(json!([tie["outliers"], camps(&tie)]), json!([[], [["undecided", 1], ["undecided", 1]]]));
    folder.refuse("vote a seed", "nothing was compared");
    folder.refuse("vote a b --ignore *", "nothing was compared");
    folder.refuse("vote a a", "two logs or more");
    folder.refuse("vote a b absent", "cannot open absent");

    let log = folder.read("a");
    for name in ["cut1", "cut2", "cut3"] {
        folder.write(name, &log[..log.len() - 5]);
    }
    folder.refuse("vote a b cut1", "cut off");
    folder.refuse("vote cut1 cut2", "cut off");
    assert_eq!(folder.fail("vote cut1 cut2 cut3 a b flip")["outliers"][0]["log"], "flip");
}

#[test]
fn a_thousand_logs_need_few_open_files() {
    let folder = Folder::new();
    folder.pass(&format!("{RUN} good"));
    std::fs::create_dir_all(folder.path("logs/rack")).unwrap();
    folder.pass(&format!("{RUN} logs/rack/bad.jsonl --inject bit-flip@2"));
    for index in 0..999 {
        std::fs::hard_link(folder.path("good"), folder.path(&format!("logs/{index}.jsonl"))).unwrap();
    }
    folder.write("logs/slurm.out", "Not a log.");
    let vote = || answer(&mut folder.shell("ulimit -n 16; \"$SAMERUN\" vote logs --format json"));
    assert_eq!(camps(&vote().json), json!([["majority", 999], ["outlier", 1]]));

    std::fs::remove_dir_all(folder.path("logs/rack")).unwrap();
    assert_eq!(vote().code, 0);
    folder.write("logs/killed.jsonl", "");
    vote().assert_refused("killed.jsonl is empty");
}

#[test]
fn under_slurm_each_task_has_its_own_log_and_faults() {
    let folder = Folder::new();
    let task = |rank: &str, tasks: &str| {
        let mut command =
            folder.command(&format!("{RUN} run.jsonl --inject bit-flip@2,rank=1 --format json"));
        answer(command.envs([
            ("SLURM_JOB_ID", "9"),
            ("SLURM_PROCID", rank),
            ("SLURM_LOCALID", rank),
            (tasks, "3"),
        ]))
    };
    for rank in ["0", "1", "2"] {
        assert_eq!(task(rank, "SLURM_STEP_NUM_TASKS").json["run"]["log"], format!("run.rank{rank}.jsonl"));
    }
    assert_eq!(folder.fail("vote .")["outliers"][0]["log"], "./run.rank1.jsonl");
    task("0", "SLURM_NTASKS").assert_refused("the last rank of this launch is 0");
}

#[test]
fn a_log_that_holds_less_cannot_reconcile_two_that_differ() {
    let folder = Folder::new();
    folder.write("b", "step,loss,grad_norm\n1,2.5123,1\n");
    for (poor, other) in
        [("step,loss\n1,2.5123\n", "2.5123,nan"), ("step,loss,grad_norm\n1,2.51,1\n", "2.5124,1")]
    {
        folder.write("a", poor);
        folder.write("a2", poor);
        folder.write("c", format!("step,loss,grad_norm\n1,{other}\n"));
        folder.fail("vote a b c");
        folder.fail("vote a a2 b c");
    }
}

#[test]
fn in_a_folder_only_what_never_was_a_log_is_passed_over() {
    let folder = Folder::new();
    for node in ["a", "b"] {
        std::fs::create_dir(folder.path(node)).unwrap();
        folder.write(&format!("{node}/config.json"), r#"{"width": 4}"#);
        folder.write(&format!("{node}/state.json"), r#"{"log_history": [{"step": 1, "loss": 2}]}"#);
    }
    folder.pass("vote .");
    folder.write("c.json.gz", b"\x1f\x8b\x08");
    folder.refuse("vote .", "c.json.gz");
}

#[test]
fn a_vote_that_expects_more_logs_than_were_checked_has_no_verdict() {
    let folder = Folder::new();
    for (name, flags) in [("a", ""), ("b", ""), ("alone", "--seed 1")] {
        folder.pass(&format!("train --model lenet --num-steps 2 --generate-log {name}.jsonl {flags}"));
    }
    folder.write("job.out", "step 1 loss 2.5\nstep 2 loss 1.5\n");
    assert_eq!(folder.pass("vote . --expect 2")["camps"].as_array().unwrap().len(), 2);
    folder.refuse("vote . --expect 3", "2 of the 3 expected logs");
    folder.refuse("vote a.jsonl b.jsonl a.jsonl --expect 3", "2 of the 3 expected logs");
}

#[test]
fn console_logs_vote_beside_a_stray_table() {
    let folder = Folder::new();
    for (name, last) in [("a.log", 1.5), ("b.log", 1.5), ("c.log", 1.75)] {
        folder.write(name, format!("step 1 loss 2.5\nstep 2 loss {last}\n"));
    }
    folder.write("gpu.csv", "step,fan\n1,30\n2,40\n");
    assert_eq!(folder.fail("vote .")["outliers"][0]["log"], "./c.log");
}
