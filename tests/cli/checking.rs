use serde_json::json;

use crate::harness::Folder;

#[test]
fn each_fault_is_dated_from_the_log_alone() {
    let cases = [
        ("bit-flip", "corruption", "backward"),
        ("lr-spike", "hyperparameter", "optimizer"),
        ("lr-drift", "hyperparameter", "optimizer"),
        ("overflow", "non-finite", "backward"),
        ("data-poison", "data", "loss"),
    ];
    for (seed, (fault, cause, phase)) in (1..).zip(cases) {
        let folder = Folder::new();
        let step = 80 + seed;
        let flags = format!("--seed {seed} --num-steps 100 --inject {fault}@{step}");
        let live = folder.fail(&format!("train {flags} --check-health --generate-log log"));
        assert!(live["run"]["steps"].as_u64().unwrap() < 100);
        for report in [live, folder.fail("check log")] {
            let found = json!([
                report["verdict"],
                report["first"]["step"],
                report["first"]["phase"],
                report["cause"]["kind"],
                report["last_healthy_step"]
            ]);
            assert_eq!(found, json!(["faulty", step, phase, cause, step - 1]), "{fault}");
        }
    }
}

#[test]
fn a_clean_run_is_healthy_and_exports_every_metric() {
    let folder = Folder::new();
    folder.pass("train --num-steps 60 --lr-warmup-steps 30 --lr-schedule cosine --generate-log log");
    assert_eq!(folder.pass("check log")["warnings"], json!([]));
    assert_eq!(folder.pass("check log --max-grad-norm 0.1")["warnings"][0]["kind"], "gradient-norm");
    assert_eq!(folder.pass("check log --max-loss 1 --loss-jump 0.5")["warnings"][0]["kind"], "loss-jump");

    let csv = folder.text("show log --format csv");
    let rows: Vec<Vec<&str>> = csv.lines().map(|line| line.split(',').collect()).collect();
    assert_eq!((rows.len(), rows[0].len(), rows[60][0]), (61, 1 + 124 + 2, "60"));
    let bins = rows[0].iter().zip(&rows[60]).filter(|(name, _)| name.starts_with("hist_grad"));
    assert_eq!(bins.map(|(_, count)| count.parse::<u64>().unwrap()).sum::<u64>(), 141_056);

    assert_eq!(folder.command("show log --format csv --step 61").output().unwrap().status.code(), Some(2));
    folder.refuse("check log --max-grad-norm nan", "at least 0");

    let log = folder.read("log");
    folder.write("cut", &log[..log.len() - 9]);
    folder.refuse("check cut", "cut off");
}

#[test]
fn a_nan_is_traced_to_its_layer_and_shown_there() {
    let folder = Folder::new();
    folder.pass("train --num-steps 9 --inject bit-flip@6,tensor=transformer.h.1.ln_2.weight,bit=30 --generate-log log");
    let first = folder.fail("check log")["first"].clone();
    assert_eq!(json!([first["step"], first["tensor"]]), json!([6, "transformer.h.1.ln_2.weight"]));
    let marked = |step: u32| {
        folder
            .text(&format!("show log --step {step}"))
            .lines()
            .find(|line| line.contains("begin here"))
            .map(String::from)
    };
    assert!(marked(6).unwrap().contains("transformer.h.1.ln_2.weight "));
    assert_eq!(marked(5), None);
    folder.fail("check log --range fp16");
}

#[test]
fn a_number_format_is_held_against_the_run() {
    let folder = Folder::new();
    folder.pass("train --num-steps 3 --generate-log log");
    let fp8 = folder.pass("check log --range fp8-e4m3")["range"].clone();
    assert_eq!(
        json!([fp8["integer_bits_needed"], fp8["overflow"], fp8["vanish"][0]["tensor"]]),
        json!([4, [], "lm_head.grad"])
    );
    folder.pass("check log --range fixed:16:12");
    folder.fail("check log --range fixed:16:13");
    assert!(
        folder.fail("check log --range fixed:64:64")["cause"]["text"]
            .as_str()
            .unwrap()
            .contains("cannot hold even 1")
    );
}

#[test]
fn a_tokenizer_that_loses_text_is_warned_of() {
    let folder = Folder::new();
    let model = json!({"type": "WordLevel", "vocab": {"?": 0, "known": 1}, "unk_token": "?"});
    folder.write(
        "tokenizer.json",
        json!({"model": model, "pre_tokenizer": {"type": "WhitespaceSplit"}}).to_string(),
    );
    folder.pass("train --num-steps 1 --save-checkpoint model.safetensors");
    folder.write("config.json", include_str!("../../models/gpt2-nano.json"));
    for (text, warnings) in [("known known known", 0), ("known novel known", 1)] {
        folder.write("text", text);
        let report = folder.pass("train --model . --data text --seq-len 3 --num-steps 1");
        assert_eq!(report["run"]["warnings"].as_array().unwrap().len(), warnings);
    }
}
