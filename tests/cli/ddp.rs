use std::net::TcpListener;
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::harness::{Answer, Folder, answer};

const DDP: &str = "--distributed_impl ddp --distributed_backend gloo";
const ENDLESS: &str = "--model lenet --num-steps 1000000 --distributed-impl ddp";

/// Starts one process for each rank's flags, as `torchrun` would, on the loopback address.
fn start(folder: &Folder, flags: &[&str]) -> Vec<Child> {
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let spawn = |(rank, own): (usize, &&str)| {
        let mut command = folder.command(&format!("train --no-gpu --format json {own}"));
        let numbers =
            [("RANK", rank), ("LOCAL_RANK", rank), ("WORLD_SIZE", flags.len()), ("MASTER_PORT", port.into())];
        command.envs(numbers.map(|(name, number)| (name, number.to_string())));
        command.envs([("MASTER_ADDR", "127.0.0.1"), ("GLOO_SOCKET_IFNAME", "lo")]);
        command.stdout(Stdio::piped()).spawn().unwrap()
    };
    flags.iter().enumerate().map(spawn).collect()
}

/// The report of rank 0. All ranks must end with its exit code, and no other may report.
#[track_caller]
fn finish(ranks: Vec<Child>) -> Answer {
    let started = Instant::now();
    let outputs: Vec<_> = ranks.into_iter().map(|rank| rank.wait_with_output().unwrap()).collect();
    assert!(started.elapsed() < Duration::from_secs(120), "a rank has waited for its timeout");
    for other in &outputs[1..] {
        assert!(other.status == outputs[0].status && other.stdout.is_empty(), "{outputs:?}");
    }
    Answer {
        code: outputs[0].status.code().unwrap(),
        json: serde_json::from_slice(&outputs[0].stdout).unwrap(),
    }
}

#[track_caller]
fn launch(folder: &Folder, ranks: usize, flags: &str, code: i32) -> Value {
    let answer = finish(start(folder, &vec![flags; ranks]));
    assert_eq!(answer.code, code, "{flags}: {:#}", answer.json);
    answer.json
}

fn place(report: &Value) -> Value {
    json!(["step", "rank", "phase"].map(|field| &report["first"][field]))
}

#[test]
fn a_rank_that_corrupts_its_gradient_is_named() {
    let folder = Folder::new();
    let run = format!("--model lenet --num-steps 5 {DDP}");
    launch(&folder, 3, &format!("{run} --generate-log a"), 0);
    assert_eq!(launch(&folder, 3, "--compare-log a --generate-log b", 0)["verdict"], "identical");

    let fault = "--inject bit-flip@3,bit=22,rank=2";
    let live = launch(&folder, 3, &format!("--compare-log a {fault}"), 1);
    assert_eq!(live["run"]["steps"], 3);
    launch(&folder, 3, &format!("{run} --generate-log c {fault}"), 0);
    for report in [live, folder.fail("compare a c"), folder.fail("vote .")] {
        assert_eq!(place(&report), json!([3, 2, "backward"]));
    }
}

#[test]
fn the_ranks_together_train_as_one_process_does() {
    let folder = Folder::new();
    folder.pass("train --model gpt2-nano --batch-size 4 --num-steps 3 --generate-log one");
    let replay = format!("--compare-log one --allow rounding {DDP}");
    let report = launch(&folder, 2, &format!("{replay} --batch-size 2"), 0);
    assert_eq!(json!([report["verdict"], report["steps_compared"]]), json!(["rounding", 3]));
    finish(start(&folder, &[&replay, &replay])).assert_refused("share its samples out with --batch-size");
}

#[test]
fn a_resumed_job_is_identical_and_a_replica_that_drifts_is_faulty() {
    let folder = Folder::new();
    launch(
        &folder,
        2,
        &format!("--model resnet-nano --batch-size 4 --num-steps 4 {DDP} --generate-log ref"),
        0,
    );
    launch(&folder, 2, "--compare-log ref --steps ..2 --save-checkpoint saved", 0);
    assert_eq!(launch(&folder, 2, "--compare-log ref --resume saved", 0)["steps_compared"], 2);
    let drift = "--resume saved --check-health --inject bit-flip@3,tensor=fc.weight,bit=0,rank=1";
    assert_eq!(launch(&folder, 2, drift, 1)["first"]["step"], 3);
}

#[test]
fn all_ranks_stop_together() {
    let folder = Folder::new();
    launch(&folder, 2, &format!("{ENDLESS} --duration 1"), 0);
    let fails = format!("{ENDLESS} --inject overflow@3,factor=1e-9,rank=1");
    finish(start(&folder, &[&fails, &fails])).assert_refused("rank 1: --inject overflow@3");
    finish(start(&folder, &[ENDLESS, &format!("{ENDLESS} --seed 1")]))
        .assert_refused("rank 1 has other settings");

    let flags = format!("{ENDLESS} --generate-log cut");
    let mut ranks = start(&folder, &[flags.as_str(); 3]);
    let started = Instant::now();
    while !folder.path("cut.rank2").exists() && started.elapsed() < Duration::from_secs(60) {
        std::thread::sleep(Duration::from_millis(20));
    }
    let mut victim = ranks.remove(1);
    victim.kill().unwrap();
    victim.wait().unwrap();
    finish(ranks).assert_refused("has lost the other ranks");
}

#[test]
fn a_launch_that_cannot_work_is_refused() {
    let folder = Folder::new();
    folder.refuse(&format!("train {DDP}"), "--no-python samerun train");
    folder.refuse("train --distributed-backend gloo", "needs --distributed-impl ddp");
    folder.refuse("train --distributed-impl horovod", "possible values: ddp");
    for (flags, complaint) in [
        ("--distributed-backend nccl", "NCCL needs GPUs"),
        ("--run-count 2", "launch again with --compare-log"),
    ] {
        finish(start(&folder, &[&format!("{ENDLESS} {flags}")])).assert_refused(complaint);
    }
    let mut command = folder.command(&format!("train {DDP} --no-gpu --format json"));
    answer(command.envs([("RANK", "0"), ("LOCAL_RANK", "0"), ("WORLD_SIZE", "2")]))
        .assert_refused("MASTER_ADDR");
}
