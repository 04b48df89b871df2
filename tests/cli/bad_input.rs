use std::process::{Command, Stdio};

use crate::harness::{Folder, answer};

#[test]
fn unusable_logs_give_no_verdict_and_name_the_cause() {
    let folder = Folder::new();
    folder.pass("train --num-steps 5 --generate-log ref");
    let log = folder.read("ref");
    let files = [
        (String::new(), "is empty"),
        (log[..log.len() - 200].into(), "cut off after step 5"),
        (
            log.replacen(r#""step":3,"layout":1,"loss":5"#, r#""step":3,"layout":1,"loss":4"#, 1),
            "edited or damaged: line 10",
        ),
        (log.replacen(r#"{"samerun":2"#, r#"{"samerun":3"#, 1), "version 3, newer"),
        ("Dear reader,\n".into(), "not a samerun log"),
        (log.repeat(2), "goes on after its end"),
    ];
    for (content, complaint) in files {
        folder.write("bad", content);
        for command in
            ["compare ref bad", "compare bad ref", "compare bad bad", "train --compare-log bad", "show bad"]
        {
            folder.refuse(command, complaint);
        }
    }
    folder.refuse("compare ref missing", "cannot open missing");
    folder.refuse("show ref --step 9", "it holds steps 0 to 5");
}

#[test]
fn bad_settings_harm_no_log_and_leave_none_behind() {
    let folder = Folder::new();
    folder.write("ref", "precious");
    folder.write("short", "hi");
    folder.write("latin1", b"ok\ngr\xf6\xdfer");
    let cases = [
        ("--model gpt2-nanno", "did you mean gpt2-nano?"),
        ("--model .", "config.json"),
        ("--check-frequency 0", "at least 1"),
        ("--num-steps 0", "at least 1"),
        ("--lr nan", "must be a number"),
        ("--dropout 1", "below 1"),
        ("--seq-len 999", "128 positions"),
        ("--data short", "give more text"),
        ("--data latin1", "line 2 is not UTF-8"),
        ("--device cuda:99", "cannot train on cuda:99"),
        ("--model llama2-7b --num-hidden-layers 8000 --no-gpu", "GB of memory"),
        ("--model llama-nano --num-key-value-heads 3", "cannot share 3"),
        ("--model bert-nano --hidden_size 0", "hidden_size: it must be from 1"),
        ("--model resnet-nano --batch-size 1 --image-size 32", "one value per channel"),
        ("--model lenet --data short", "does not read"),
        ("--steps 1..5", "need --compare-log"),
        ("--inject bit-flip@101", "would never strike"),
        ("--inject bit-flip@5,tensor=lm_head.wieght", "did you mean lm_head.weight?"),
        ("--inject bit-flip@0,tensor=lm_head", "did not strike"),
        ("--inject bit-flip@5,bit=32", "only bits 0 to 31"),
        ("--inject bit-flip@1,element=999999", "only 16384 elements"),
    ];
    for (flags, complaint) in cases {
        folder.refuse(&format!("train --generate-log ref --force {flags}"), complaint);
    }
    folder.refuse("train --generate-log ref", "--force");
    folder.refuse("train --generate-log nowhere/log", "no folder nowhere");
    assert_eq!((folder.read("ref"), folder.path("").read_dir().unwrap().count()), ("precious".into(), 3));

    folder.pass("train --num-steps 1 --generate-log ref --force");
    folder.refuse("train --compare-log ref --steps ..0 --inject bit-flip@1", "would never strike");
    folder.write("new.partial", folder.read("ref"));
    folder.refuse("train --compare-log new.partial --generate-log new --force", "both the reference");
    folder
        .refuse("train --compare-log ref --generate-log ./ref --force", "both the reference and the new log");
}

#[test]
fn cuda_is_either_used_or_refused_for_want_of_a_gpu() {
    let folder = Folder::new();
    let answer = folder.run("train --device cuda --num-steps 1 --generate-log log");
    match answer.json["error"].as_str() {
        Some(error) => assert!(
            answer.code == 2 && (error.contains("driver") || error.contains("without CUDA")),
            "{error}"
        ),
        None => assert_eq!(folder.pass("show log")["header"]["environment"]["device"], "cuda"),
    }
}

#[test]
fn a_variable_that_overrides_strict_mode_is_refused() {
    let folder = Folder::new();
    let run = |flags: &str| {
        answer(
            folder
                .command(&format!("train --format json --num-steps 1 {flags}"))
                .env("NVIDIA_TF32_OVERRIDE", "1"),
        )
    };
    run("").assert_refused("NVIDIA_TF32_OVERRIDE=1");
    assert_eq!(run("--no-determinism").code, 0);
}

#[test]
fn a_full_disk_is_no_pass_and_harms_no_log() {
    let folder = Folder::new();
    folder.pass("train --num-steps 5 --generate-log ref");
    let before = folder.read("ref");
    if cfg!(target_os = "linux") {
        folder.refuse("train --compare-log ref --generate-log /dev/full", "No space left on device");
    }
    let script = r#"ulimit -f 300; exec "$0" train --format json --generate-log ref --force"#;
    let mut limited = Command::new("sh");
    limited.args(["-c", script, env!("CARGO_BIN_EXE_samerun")]).current_dir(folder.path(""));
    answer(&mut limited).assert_refused("free some space");
    assert_eq!(folder.read("ref"), before);
}

#[test]
fn a_report_that_nobody_received_is_no_pass() {
    let folder = Folder::new();
    folder.pass("train --num-steps 1 --generate-log ref");
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    for command in ["compare ref ref", "show ref --format csv"] {
        let output = folder.command(command).stdout(writer.try_clone().unwrap()).output().unwrap();
        assert_eq!((output.status.code(), output.stderr), (Some(2), Vec::new()));
    }
}

#[test]
fn every_finished_step_survives_a_signal() {
    for (signal, code, complaint) in [("-KILL", None, "cut off"), ("-INT", Some(2), "interrupted")] {
        let folder = Folder::new();
        let mut child = folder
            .command("train --num-steps 100000 --generate-log log")
            .stdout(Stdio::null())
            .spawn()
            .unwrap();
        while !std::fs::read_to_string(folder.path("log")).is_ok_and(|log| log.contains(r#""step":6,"#)) {
            assert!(child.try_wait().unwrap().is_none());
            std::thread::sleep(std::time::Duration::from_millis(5));
        }
        Command::new("sh").args(["-c", &format!("kill {signal} {}", child.id())]).status().unwrap();
        assert_eq!(child.wait().unwrap().code(), code);

        let shown = folder.run("show log");
        shown.assert_refused(complaint);
        let last = shown.json["last_step"].as_u64().unwrap();
        assert!(last >= 5);
        assert_eq!(folder.pass(&format!("train --compare-log log --steps ..{last}"))["steps_compared"], last);
    }
}

#[test]
fn of_two_writers_on_one_path_the_second_is_refused() {
    let folder = Folder::new();
    let run = "train --model lenet --generate-log log --force";
    let mut first =
        folder.command(&format!("{run} --num-steps 1000000")).stdout(Stdio::null()).spawn().unwrap();
    while !std::fs::read_to_string(folder.path("log")).is_ok_and(|log| log.contains(r#""step":2,"#)) {
        assert!(first.try_wait().unwrap().is_none());
        std::thread::sleep(std::time::Duration::from_millis(5));
    }
    let second = folder.run(&format!("{run} --seed 1"));
    first.kill().and_then(|()| first.wait()).unwrap();
    second.assert_refused("another process is writing");
    folder.pass("train --compare-log log --steps ..1");
}
