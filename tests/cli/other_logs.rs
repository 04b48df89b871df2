use std::io::Write;

use serde_json::{Value, json};

use crate::harness::Folder;

fn folder_with(files: &[(&str, &str)]) -> Folder {
    let folder = Folder::new();
    files.iter().for_each(|(name, text)| folder.write(name, text));
    folder
}

fn place(report: &Value) -> Value {
    json!([report["first"]["step"], report["first"]["tensor"], report["cause"]["kind"]])
}

fn left_out(report: &Value, text: &str) -> bool {
    report["not_compared"].to_string().contains(text)
}

#[test]
fn the_first_step_and_metric_that_differ_are_named_and_timings_are_not() {
    let folder = folder_with(&[
        ("a", "step,time,acc,loss\n1,0.3,0.5,2.5\n2,0.4,0.6,2.25\n3,0.3,0.7,2\n"),
        ("slow", "step,time,acc,loss\n1,9,0.5,2.5\n2,9,0.6,2.25\n3,9,0.7,2\n"),
        ("b", "step,time,acc,loss\n1,0.3,0.5,2.5\n2,0.4,0.6001,2.25\n3,0.3,0.7,2.0001\n"),
        ("nan", "step,acc,loss\n1,0.5,2.5\n2,0.6,nan\n3,0.7,nan\n"),
    ]);
    assert!(left_out(&folder.pass("compare a slow"), "time: timings"));
    assert_eq!(place(&folder.fail("compare a slow --metric time")), json!([1, "time", "unknown"]));
    assert_eq!(place(&folder.fail("compare a b")), json!([2, "acc", "unknown"]));
    assert_eq!(place(&folder.fail("compare a b --ignore acc")), json!([3, "loss", "unknown"]));
    assert_eq!(place(&folder.fail("compare a b --rtol 1e-4")), json!([2, "acc", "unknown"]));
    folder.fail("compare a b --allow rounding");
    folder.pass("compare a b --steps ..1");
    assert_eq!(folder.pass("compare a b --rtol 2e-4")["verdict"], "within-tolerance");
    assert_eq!(folder.pass("compare a b --atol 2e-4")["verdict"], "within-tolerance");
    assert_eq!(place(&folder.fail("compare a nan --rtol 1e300")), json!([2, "loss", "non-finite"]));
    let warning = &folder.pass("compare nan nan")["warnings"][0];
    assert_eq!(json!([warning["kind"], warning["step"]]), json!(["non-finite", 2]));
}

#[test]
fn numbers_agree_at_the_precision_they_were_printed_with() {
    let folder = folder_with(&[
        ("full", "1 8.048324584960938\n2 7.751153945922852\n3 0.10000000149011612\n"),
        ("short", "step,loss\n1,8.0483\n2,7.7512\n3,0.1000\n"),
        ("off", "step,loss\n1,8.0483\n2,7.7511\n3,0.1000\n"),
        ("one-longer", "step,loss\n1,8.0483\n2,7.75121\n3,0.1\n"),
        ("float32", "step,loss\n1,8.048325\n2,7.751154\n3,0.1\n"),
    ]);
    assert!(left_out(&folder.pass("compare full short"), "digits of loss"));
    folder.pass("compare short full");
    folder.pass("compare full float32");
    assert_eq!(folder.fail("compare full off")["first"]["step"], 2);
    assert_eq!(folder.fail("compare short one-longer")["first"]["step"], 2);
}

#[test]
fn what_the_run_lacks_withholds_the_pass_unless_it_only_logs_less_often() {
    let table = |steps: &mut dyn Iterator<Item = u32>| {
        steps.fold("step,loss\n".to_owned(), |text, step| text + &format!("{step},{}\n", 100 - step))
    };
    let folder = folder_with(&[
        ("all", &table(&mut (1..=40))),
        ("tenths", &table(&mut (10..=40).step_by(10))),
        ("tenths-cut", &table(&mut (10..=30).step_by(10))),
        ("hole", &table(&mut (1..=40).filter(|&step| step != 7))),
        ("two", "step,loss,acc\n1,99,0\n"),
        ("renamed", "step,loss,top1\n1,99,0\n"),
        ("counters", "step,epoch,lr\n1,0,0.1\n"),
    ]);
    assert!(left_out(&folder.pass("compare all tenths"), "logs less often"));
    folder.refuse("compare all tenths-cut", "the run lacks step 40 of loss");
    folder.refuse("compare hole all", "the reference lacks step 7");
    folder.refuse("compare all all --steps 30..50", "neither side has");
    folder.refuse("compare two renamed", "the run lacks metrics that the reference has (acc)");
    folder.pass("compare two renamed --metric acc=top1");
    folder.refuse("compare two renamed --metric acc=top2", "did you mean top1");
    folder.refuse("compare counters counters", "no metric that training computed");
    folder.refuse("compare two two --metric acc --ignore *", "nothing was compared");
}

#[test]
fn one_of_our_logs_compares_with_another_tools_on_the_loss() {
    let folder = Folder::new();
    folder.pass("train --model lenet --num-steps 5 --generate-log ours");
    let csv = folder.text("show ours --format csv");
    let losses: Vec<f64> =
        csv.lines().skip(1).map(|line| line.split(',').nth(1).unwrap().parse().unwrap()).collect();
    let table = |start: usize, bump: f64| {
        let rows = losses
            .iter()
            .enumerate()
            .map(|(index, loss)| format!("{},{:.4}\n", index + start, loss + bump * (index / 3) as f64));
        rows.fold("iteration,Train Loss\n".to_owned(), |text, row| text + &row)
    };
    for (name, text) in [("from-1", table(1, 0.0)), ("from-0", table(0, 0.0)), ("bumped", table(1, 1e-3))] {
        folder.write(name, text);
    }
    assert!(left_out(&folder.pass("compare ours from-1"), "tensors"));
    assert!(left_out(&folder.pass("compare from-0 ours"), "counts from 0"));
    assert_eq!(place(&folder.fail("compare ours bumped")), json!([4, "loss", "unknown"]));
}

#[test]
fn our_own_log_survives_compression_and_editors() {
    let folder = Folder::new();
    folder.pass("train --model lenet --num-steps 3 --generate-log log");
    let log = folder.read("log");
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all(log.as_bytes()).unwrap();
    let (gzip, edited) = (gzip.finish().unwrap(), format!("\u{feff}{}", log.replace('\n', "\r\n")));
    let utf16 = edited.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for copy in [gzip.clone(), zstd::encode_all(log.as_bytes(), 1).unwrap(), edited.into_bytes(), utf16] {
        folder.write("copy", copy);
        assert_eq!(folder.pass("compare log copy")["identical_steps"], json!([0, 3]));
        folder.pass("train --compare-log copy");
    }
    folder.write("copy", &gzip[..gzip.len() - 4]);
    folder.refuse("compare log copy", "compression is damaged");
    folder.write("copy", log.replacen("samerun", "samerum", 1));
    folder.refuse("compare log copy", "edited or damaged");
    folder.refuse("train --generate-log new.jsonl.gz", "compress it afterwards");
}

#[test]
fn a_tolerance_holds_for_the_tensors_of_our_own_logs() {
    let folder = Folder::new();
    folder.pass("train --num-steps 4 --generate-log log");
    let other = "train --compare-log log --microbatch-size 4";
    assert_eq!(folder.pass(&format!("{other} --rtol 1e-2"))["verdict"], "within-tolerance");
    folder.fail(&format!("{other} --rtol 1e-12"));
    assert_eq!(folder.fail("train --compare-log log --rtol 1e-2 --inject bit-flip@3")["first"]["bit"], 30);
    folder.pass("train --compare-log log --rtol 1e-2 --inject bit-flip@3,bit=1");
    assert_eq!(folder.fail("train --compare-log log --rtol 9 --lr 0.5")["cause"]["kind"], "hyperparameter");
}

#[test]
fn check_and_show_read_other_tools_logs() {
    let folder = folder_with(&[
        ("nan", "step,loss,grad_norm\n0,3,1\n5,2,inf\n10,nan,nan\n"),
        ("scaled", "step,loss,grad_norm\n0,3,1\n5,2,inf\n10,1,500\n"),
        ("timings", "step,time\n1,2\n"),
        ("failed", r#"{"b/m/return_code": 1, "b/m/deterministic_loss": 2}"#),
    ]);
    let report = folder.fail("check nan");
    assert_eq!(
        json!([place(&report), report["last_healthy_step"]]),
        json!([[5, "grad_norm", "non-finite"], 0])
    );
    let warnings = &folder.pass("check scaled")["warnings"];
    assert_eq!(json!([warnings[0]["kind"], warnings[1]["kind"]]), json!(["non-finite", "gradient-norm"]));
    folder.refuse("check timings", "nothing to check");
    folder.refuse("check failed", "the benchmark failed");
    folder.refuse("compare failed failed", "the benchmark failed");
    assert_eq!(folder.pass("show nan --step 5")["nodes"][0]["metrics"][1]["first"], "Infinity");
    folder.refuse("show nan --step 6", "no step 6");
    assert_eq!(
        folder.text("show nan --format csv"),
        "step,loss,grad_norm\n0,3,1\n5,2,Infinity\n10,NaN,NaN\n"
    );
}

#[test]
fn each_node_of_a_summary_is_compared_with_the_baseline() {
    let node =
        |name: &str, loss: f64| format!("{}\n", json!({"b/m/deterministic_loss_rank0": loss, "node": name}));
    let folder = folder_with(&[
        ("baseline", r#"{"b/m/deterministic_loss_rank0": 2.5}"#),
        ("good", &(node("a", 2.5) + &node("b", 2.5))),
        ("bad", &(node("a", 2.5) + &node("b", 2.75) + &node("c", 2.5))),
        ("fewer", &node("a", 2.5)),
    ]);
    folder.pass("compare baseline good");
    let first = &folder.fail("compare baseline bad")["first"];
    assert!(first["step"].is_null() && first["text"].as_str().unwrap().starts_with("on b,"));
    folder.refuse("compare good fewer", "lacks nodes of the reference (b)");
    assert_eq!(folder.fail("vote bad")["outliers"][0]["host"], "b");
}

#[test]
fn a_nan_cannot_hide_among_rows_blanks_or_digits() {
    let rows = |losses: [&str; 7]| {
        (1..)
            .zip(losses)
            .map(|(step, loss)| format!("{{\"step\": {step}, \"loss\": {loss}}}\n"))
            .collect::<String>()
    };
    let folder = folder_with(&[
        ("one", "step,loss\n1,3\n2,2\n"),
        ("two", "step,loss\n1,3\n1,3\n2,nan\n2,2\n"),
        ("hosts", "step,host,loss\n1,a,3\n1,b,3\n2,a,nan\n2,b,2\n"),
        ("blank", "step,loss,lr\n1,2.5,0.1\n2,,0.1\n3,,0.1\n"),
        ("numbers", &rows(["1"; 7])),
        ("nulls", &rows(["1", "null", "1", "null", "1", "null", "1"])),
        ("hash", "step,hash\n1,749931980199534315\n"),
        ("other-hash", "step,hash\n1,749931980199534316\n"),
        (
            "megatron",
            r#"{"lm loss": {"start_step": 1, "values": {"1": "nan", "2": 3}}, "mem": {"values": {"1": 9}}}"#,
        ),
        ("best", "step,loss,best_loss\n1,3,inf\n2,2,2\n"),
    ]);
    folder.refuse("compare one two", "1 values of loss at step 2, and the run 2");
    for command in ["check two", "check hosts", "compare one hosts"] {
        assert_eq!(folder.fail(command)["first"]["step"], 2);
    }
    folder.refuse("check blank", "loss ends at step 1");
    folder.refuse("compare numbers nulls", "the run lacks steps 2, 4, 6");
    assert!(
        folder.fail("compare hash other-hash")["first"]["text"]
            .as_str()
            .unwrap()
            .contains("became 749931980199534316")
    );
    folder.fail("check megatron");
    folder.pass("check best");
}

#[test]
fn a_metric_that_was_asked_for_and_not_compared_is_no_pass() {
    let folder =
        folder_with(&[("a", "step,epoch,acc\n1,0,0.5\n"), ("b", "step,epoch,acc,top1\n1,0,0.5,0.9\n")]);
    folder.refuse("compare a b --metric acc --ignore acc", "nothing was compared");
    folder.refuse("compare a b --metric acc --metric acc=top1", "twice");
}

#[test]
fn console_output_is_compared_checked_and_shown() {
    let folder = Folder::new();
    let log = |losses: [&str; 3], time: u32| {
        let line = |(step, loss)| format!("12:00:{time} INFO step {step}/3 | loss {loss} | {time}.5 ms\n");
        (1..).zip(losses).map(line).collect::<String>()
    };
    folder.write("a", log(["3.5", "2.5", "1.5"], 10));
    folder.write("b", log(["3.5", "2.5", "1.5"], 20));
    folder.write("c", log(["3.5", "nan", "nan"], 30));
    assert_eq!(folder.pass("compare a b")["metrics"], json!(["loss"]));
    assert_eq!(folder.fail("compare a c")["first"]["step"], 2);
    assert_eq!(folder.fail("compare a b --metric ms")["first"]["step"], 1);
    assert_eq!(folder.fail("check c")["first"]["step"], 2);
    assert_eq!(folder.fail("vote a b c")["outliers"][0]["log"], "c");
    assert!(folder.text("show a").contains("The steps are taken from step."));

    folder.write("unnumbered", "{'loss': 3.5, 'lr': 0.1}\n{'loss': 2.5, 'lr': 0.2}\n");
    folder.write("table", "step,loss,learning_rate\n10,3.5,0.1\n20,2.5,0.3\n");
    let report = folder.fail("compare table unnumbered");
    assert_eq!(json!([report["first"]["step"], report["first"]["tensor"]]), json!([20, "learning_rate"]));
    assert!(report["not_compared"].to_string().contains("the order of the lines"));
}

#[test]
fn bars_that_were_drawn_at_other_steps_compare_where_both_were() {
    let folder = Folder::new();
    let bar = |steps: &[u32]| {
        steps.iter().map(|step| format!("\r{step}/9 [====>.....] - loss: 0.{step}")).collect::<String>()
    };
    folder.write("a", bar(&[1, 3, 4, 9]));
    folder.write("b", bar(&[1, 2, 4, 7, 9]));
    folder.write("short", bar(&[1, 2, 4]));
    assert_eq!(folder.pass("compare a b")["steps_compared"], 3);
    folder.refuse("compare a short", "step 9");
}

#[test]
fn hashes_are_compared_as_text_at_any_tolerance() {
    let folder = Folder::new();
    folder.write("a", "step,loss,param_hash,git_sha\n1,2.5,1e9999,ab\n2,2.4,ef34ab,ab\n");
    folder.write("b", "step,loss,param_hash,git_sha\n1,2.5,1e9999,cd\n2,2.4,ff99ee,cd\n");
    assert_eq!(folder.fail("compare a b --rtol 9")["first"]["text"], "param_hash: ef34ab became ff99ee");
    folder.pass("check a");
}

#[test]
fn runs_of_mlflow_are_read_as_folders_and_as_files() {
    let folder = Folder::new();
    for (run, last) in [("a", "1.5"), ("b", "1.5"), ("c", "nan")] {
        std::fs::create_dir_all(folder.path(&format!("0/{run}/metrics/train"))).unwrap();
        let lines = format!("1700000000000 2.5 1\n1700000000500 {last} 2 set 9f\n");
        folder.write(&format!("0/{run}/metrics/train/loss"), lines);
        folder.write(&format!("0/{run}/meta.yaml"), "status: 3\n");
    }
    assert_eq!(folder.pass("compare 0/a 0/b/metrics/train/loss")["metrics"], json!(["train/loss"]));
    assert_eq!(folder.fail("compare 0/a/metrics 0/c")["first"]["step"], 2);
    assert_eq!(folder.fail("vote 0")["outliers"][0]["log"], "0/c");
    folder.write("0/c/metrics/before", "1700000000000 2.5 -1\n");
    assert_eq!(folder.fail("check 0/c")["first"]["step"], 2);
    folder.write("0/c/metrics/train/loss", "1700000000000 2.5 1\n17000\n");
    folder.refuse("check 0/c", "line 2 is not a time");
}

fn folder_with_trackers() -> Folder {
    let folder = Folder::new();
    let sample = |name: &str| {
        let path = format!("{}/tests/data/trackers/{name}.gz", env!("CARGO_MANIFEST_DIR"));
        let mut bytes = Vec::new();
        std::io::copy(&mut flate2::read::GzDecoder::new(std::fs::File::open(path).unwrap()), &mut bytes)
            .unwrap();
        bytes
    };
    for run in ["whole", "again", "drifted", "nan", "failed"] {
        std::fs::create_dir_all(folder.path(&format!("wandb/{run}/files"))).unwrap();
        folder.write(&format!("wandb/{run}/run-{run}.wandb"), sample(&format!("run-{run}.wandb")));
    }
    folder.write("mlflow.db", sample("mlflow.db"));
    folder
}

#[test]
fn runs_of_trackers_are_judged_only_if_they_have_finished() {
    let folder = folder_with_trackers();
    for (store, failure) in [("wandb/", "exit code 1"), ("mlflow.db#", "FAILED")] {
        folder.pass(&format!("compare {store}whole {store}again"));
        let report = folder.fail(&format!("compare {store}whole {store}drifted"));
        assert!(report["first"]["step"] == 30 && report.to_string().contains("seed"));
        assert_eq!(folder.fail(&format!("check {store}nan"))["first"]["step"], 40);
        folder.refuse(&format!("compare {store}whole {store}failed"), failure);
        folder.refuse(&format!("check {store}failed"), failure);
        let vote = folder.fail(&format!("vote {store}whole {store}again {store}nan"));
        assert!(vote["outliers"][0].to_string().contains("nan"));
    }
    folder.pass("compare wandb/whole/run-whole.wandb mlflow.db#again");
    folder.refuse("check mlflow.db#hole", "did you mean whole?");
    assert_eq!(folder.fail("vote mlflow.db")["outliers"][0]["host"], "nan");
}

#[test]
fn golden_values_agree_with_their_run_at_five_decimals() {
    let golden = r#"{"lm loss": {"start_step": 1, "values": {"1": 2.5, "2": 2.25}},
        "learning-rate": {"start_step": 1, "values": {"1": 0.0, "2": 1e-05}}}"#;
    let run =
        |loss: &str, rate: &str| format!("step,lm loss,learning-rate\n1,2.500001,4.2e-6\n2,{loss},{rate}\n");
    let folder = folder_with(&[
        ("golden", golden),
        ("own", &run("2.249998", "8.4e-6")),
        ("rate", &run("2.249998", "1.6e-5")),
        ("loss", &run("2.250011", "8.4e-6")),
    ]);
    folder.pass("compare golden own");
    folder.fail("compare golden rate");
    folder.fail("compare golden loss");
}

#[test]
fn a_table_takes_its_step_from_any_column_that_is_named() {
    let folder = folder_with(&[("a", "frames,loss\n64,2.5\n128,2\n"), ("b", "frames,loss\n64,2.5\n128,3\n")]);
    assert_eq!(folder.fail("compare a b --step-from frames")["first"]["step"], 128);
}

#[test]
fn a_loss_that_may_be_nan_from_the_start_gets_no_pass() {
    let folder = folder_with(&[
        ("late", "step,acc,loss\n1,0.1,\n2,0.2,\n3,0.3,2.5\n4,0.4,2.4\n"),
        ("never", "step,acc,loss\n1,0.1,\n2,0.2,\n"),
        ("rarer", "step,acc,loss\n1,0.1,\n2,0.2,2.5\n3,0.3,\n4,0.4,2.4\n"),
        (
            "zeros",
            "{'loss': 0.0, 'learning_rate': 0.1, 'step': 1}\n{'loss': 0.0, 'learning_rate': 0.1, 'step': 2}\n",
        ),
    ]);
    folder.refuse("check late", "line 2 has no loss");
    folder.refuse("check never", "line 2 has no loss");
    folder.pass("check rarer");
    folder.refuse("check zeros", "0 in every step");
}
