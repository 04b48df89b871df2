use serde_json::{Value, json};

use crate::harness::{Dice, Folder};

#[test]
fn two_processes_give_identical_runs_that_learn() {
    let folder = Folder::new();
    let made = folder.pass("train --num-steps 60 --generate-log");
    assert!(made["run"]["last_loss"].as_f64().unwrap() < 0.5 * made["run"]["first_loss"].as_f64().unwrap());
    assert_eq!(folder.pass("show samerun.jsonl")["header"]["config"]["model_config"]["attn_pdrop"], 0.1);

    let live =
        folder.pass("train --compare-log samerun.jsonl --generate-log again.jsonl --check-frequency 7");
    assert_eq!((&live["verdict"], &live["steps_compared"]), (&json!("identical"), &json!(60)));
    assert_eq!(live["differences"][0]["name"], "check_frequency");
    assert_eq!(folder.pass("compare samerun.jsonl again.jsonl")["verdict"], "identical");
    assert_eq!(
        folder.pass("show again.jsonl")["check_steps"],
        json!([0, 1, 2, 7, 14, 21, 28, 35, 42, 49, 56, 60])
    );

    let log = folder.read("samerun.jsonl");
    let ordinary_steps = log.lines().skip_while(|line| !line.contains(r#""step":3,"#)).take(50);
    assert!(ordinary_steps.map(str::len).max().unwrap() < 5000);
}

#[test]
fn a_flip_of_any_bit_is_reported_at_its_step_and_tensor() {
    let folder = Folder::new();
    folder.pass("train --num-steps 7 --batch-size 2 --seq-len 16 --generate-log ref");
    let tensors = folder.pass("show ref --step 3")["tensors"].as_array().unwrap().clone();
    let mut dice = Dice(2);
    // The roles share the 32 bits among them, since each flip takes a process.
    for (first_bit, role) in
        ["gradient", "parameter", "activation", "activation_gradient"].into_iter().enumerate()
    {
        let candidates: Vec<&Value> = tensors.iter().filter(|tensor| tensor["role"] == role).collect();
        for bit in (first_bit..32).step_by(4) {
            let tensor = candidates[dice.below(candidates.len() as u64) as usize];
            let shape: Vec<u64> = serde_json::from_value(tensor["shape"].clone()).unwrap();
            let element: Vec<u64> = shape.iter().map(|&size| dice.below(size)).collect();
            let flat = shape.iter().zip(&element).fold(0, |flat, (size, index)| flat * size + index);
            let (step, name) = (3 + dice.below(4), tensor["name"].as_str().unwrap());

            let report = folder.fail(&format!(
                "train --compare-log ref --inject bit-flip@{step},tensor={name},element={flat},bit={bit}"
            ));
            let first = &report["first"];
            let found = json!([
                report["verdict"],
                report["steps_compared"],
                first["step"],
                first["tensor"],
                first["phase"],
                first["group"]
            ]);
            assert_eq!(
                found,
                json!(["diverged", step, step, name, tensor["phase"], tensor["group"]]),
                "{report:#}"
            );
            if !role.starts_with("activation") {
                assert_eq!(
                    json!([first["element"], first["bit"], report["cause"]["kind"]]),
                    json!([element, bit, "corruption"])
                );
            }
        }
    }
}

#[test]
fn an_injection_is_no_part_of_a_verdict_or_a_replay() {
    let folder = Folder::new();
    for log in ["a", "b"] {
        folder.pass(&format!("train --num-steps 6 --inject bit-flip@4,bit=12 --generate-log {log}"));
    }
    assert_eq!(folder.pass("compare a b")["verdict"], "identical");
    let clean = folder.fail("train --compare-log a --keep-going");
    assert_eq!(
        json!([
            clean["first"]["step"],
            clean["steps_compared"],
            clean["steps_differing"],
            clean["differences"]
        ]),
        json!([4, 6, 3, []])
    );
    assert!(
        folder
            .text("train --compare-log a")
            .starts_with("DIVERGED at step 4, backward, group mlp_out (steps 0-3 are bit-identical)\n")
    );
}

#[test]
fn another_thread_count_is_rounding_and_hides_no_fault() {
    let folder = Folder::new();
    folder.pass("train --num-steps 40 --seed 1 --lr-schedule cosine --generate-log ref");
    let strict = folder.fail("train --compare-log ref --threads 2");
    assert_eq!(
        json!([strict["verdict"], strict["cause"]["kind"], strict["first"]["step"]]),
        json!(["rounding", "rounding", 1])
    );
    assert!(strict["cause"]["text"].as_str().unwrap().contains("threads (1 → 2)"));
    assert_eq!(folder.pass("train --compare-log ref --threads 2 --allow rounding")["verdict"], "rounding");

    for (fault, tensor) in [("bit=30", json!("lm_head.weight.grad")), ("bit=31", Value::Null)] {
        let inject = format!("--inject bit-flip@30,tensor=lm_head.weight.grad,{fault}");
        let report = folder.fail(&format!("train --compare-log ref --threads 2 --allow rounding {inject}"));
        assert_eq!(
            json!([report["verdict"], report["first"]["step"], report["first"]["tensor"]]),
            json!(["diverged", 30, tensor])
        );
    }
}

#[test]
fn a_flag_beside_the_reference_wins_and_is_listed() {
    let folder = Folder::new();
    folder.pass("train --num-steps 8 --lr-warmup-steps 2 --lr-schedule cosine --clip-grad-norm 0.5 --generate-log ref");
    folder.write("text", "Some words to train on. ".repeat(20));
    let cases = [
        ("--seed 1", "seed", 0, "init"),
        ("--data text", "data", 1, "data"),
        ("--batch-size 4", "batch_size", 1, "data"),
        ("--lr 0.0031", "lr", 1, "hyperparameter"),
        ("--clip-grad-norm 0", "clip_grad_norm", 1, "hyperparameter"),
        ("--lr-schedule constant", "lr_decay_steps", 4, "hyperparameter"),
        ("--dropout 0.2", "model_config.embd_pdrop", 1, "unknown"),
    ];
    for (flag, setting, step, cause) in cases {
        let report = folder.fail(&format!("train --compare-log ref --allow rounding {flag}"));
        assert_eq!(
            json!([report["differences"][0]["name"], report["first"]["step"], report["cause"]["kind"]]),
            json!([setting, step, cause])
        );
    }
    folder.refuse("train --compare-log ref --num-steps 5", "the run lacks steps 6-8");
    assert_eq!(folder.pass("train --compare-log ref --steps ..5")["run"]["steps"], 5);
}

#[test]
fn text_trains_the_same_however_it_was_saved_and_the_seed_shuffles_it() {
    let folder = Folder::new();
    let text: String = (0..400).map(|line| format!("Zeile {line}: größer\n")).collect();
    folder.write("plain", &text);
    folder.write("windows", format!("\u{feff}{}", text.replace('\n', "\r\n")));
    folder.write(
        "utf16",
        format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>(),
    );
    folder.pass("train --data plain --num-steps 3 --generate-log ref");
    for saved in ["windows", "utf16"] {
        assert_eq!(folder.pass(&format!("train --compare-log ref --data {saved}"))["verdict"], "identical");
    }
    let reseeded = folder.fail("train --compare-log ref --seed 1 --steps 1..");
    assert_eq!(reseeded["first"]["tensor"], "input_ids");
    std::fs::remove_file(folder.path("plain")).unwrap();
    folder.refuse("train --compare-log ref", "say where it is with --data");
}

#[test]
fn the_kernel_records_what_the_host_does() {
    let folder = Folder::new();
    for workload in ["--model resnet-nano", "--model lstm-nano --precision float16 --microbatch-size 4"] {
        folder.pass(&format!("train {workload} --num-steps 2 --generate-log host --force"));
        let mut command =
            folder.command("train --compare-log host --generate-log device --force --format json");
        let report = crate::harness::answer(command.env("SAMERUN_FINGERPRINT", "device")).json;
        assert_eq!(json!([report["verdict"], report["run"]["warnings"]]), json!(["identical", []]));
        let [host, device] =
            ["host", "device"].map(|log| folder.pass(&format!("show {log} --step 2"))["metrics"].clone());
        for (name, value) in host.as_object().unwrap() {
            let (host, device) = (value.as_f64().unwrap(), device[name].as_f64().unwrap());
            assert!(
                approx::relative_eq!(host, device, epsilon = 1e-8, max_relative = 1e-4),
                "{name}: {host}, {device}"
            );
        }
    }
}

#[test]
fn a_calibrated_reference_has_the_same_bits_and_every_command_uses_it() {
    let folder = Folder::new();
    let flags = "--model gpt2-nano --num-steps 4 --precision bfloat16";
    folder.pass(&format!("train {flags} --generate-log plain"));
    folder.pass(&format!("train {flags} --generate-log calibrated --calibrate"));
    assert_eq!(folder.pass("compare plain calibrated")["verdict"], "identical");
    folder.pass(&format!("train {flags} --microbatch-size 2 --generate-log split"));
    for (command, is_calibrated) in
        [("compare plain", false), ("compare calibrated", true), ("bisect calibrated", true)]
    {
        let drift = &folder.pass(&format!("{command} split --allow rounding"))["drift"];
        assert!(
            drift["calibrated"] == is_calibrated && drift["smallest_fault"]["worst"].is_f64(),
            "{drift:#}"
        );
    }
    folder.refuse("train --compare-log plain --calibrate", "needs --generate-log");
}
