use serde_json::{Value, json};

use crate::harness::Folder;

const SMALL: [&str; 7] =
    ["gpt2-nano", "bert-nano", "llama-nano", "mixtral-nano", "lstm-nano", "resnet-nano", "lenet"];

#[test]
fn every_family_repeats_in_every_precision_and_its_flip_is_located() {
    for (model, precision) in SMALL
        .into_iter()
        .flat_map(|model| ["float32", "bfloat16", "float16"].map(|precision| (model, precision)))
    {
        let folder = Folder::new();
        folder.pass(&format!("train --model {model} --precision {precision} --batch-size 3 --seq-len 12 --num-steps 4 --generate-log ref"));
        assert_eq!(folder.pass("train --compare-log ref")["verdict"], "identical", "{model} {precision}");
        let first = &folder.fail("train --compare-log ref --inject bit-flip@3,bit=7")["first"];
        assert_eq!(
            json!([first["step"], first["phase"], first["bit"]]),
            json!([3, "backward", 7]),
            "{model} {precision}"
        );

        let tensors = folder.pass("show ref --step 1")["tensors"].as_array().unwrap().clone();
        let of_role = |role: &'static str| tensors.iter().filter(move |tensor| tensor["role"] == role);
        assert_eq!(of_role("activation").next_back().unwrap()["dtype"], precision);
        assert_eq!(of_role("parameter").find(|tensor| tensor["group"] == "other"), None);
        assert_eq!(
            of_role("gradient")
                .find(|tensor| tensor["statistics"]["l2"] == 0
                    && !tensor["name"].to_string().contains("key.bias")),
            None
        );
    }
}

#[test]
fn every_family_learns_and_another_thread_count_is_no_false_alarm() {
    for model in SMALL {
        let folder = Folder::new();
        let run = &folder.pass(&format!("train --model {model} --num-steps 50 --generate-log ref"))["run"];
        let [first, last] = ["first_loss", "last_loss"].map(|end| run[end].as_f64().unwrap());
        assert!(last < first - 0.2, "{model}: {first} to {last}");
        let log = std::fs::read_to_string(folder.path("ref")).unwrap();
        let header: Value = serde_json::from_str(log.lines().next().unwrap()).unwrap();
        assert_eq!(
            [header["has_routers"] == true, header["recurrent"] == true],
            [model == "mixtral-nano", model == "lstm-nano"]
        );
        // On some processors the convolutional network drifts too far for a verdict on its late steps.
        let whole = folder.run("train --compare-log ref --threads 2 --allow rounding --generate-log run");
        if whole.code != 0 {
            whole.assert_refused("is not verified");
        }
        folder.pass("compare ref run --allow rounding --steps ..4");
    }
}

#[test]
fn the_goldens_hold_and_the_selftest_can_fail() {
    let folder = Folder::new();
    let report = folder.pass("selftest --device cpu");
    let checks = report["checks"].as_array().unwrap();
    assert_eq!(checks.iter().map(|check| &check["model"]).collect::<Vec<_>>(), SMALL);
    if samerun::train::can_be_portable() {
        assert!(checks.iter().all(|check| check["report"]["verdict"] == "identical"), "{report:#}");
    }
    let faulty = folder.fail("selftest --device cpu --inject bit-flip@4");
    assert_eq!(json!([faulty["verdict"], faulty["first"]["step"]]), json!(["faulty", 4]));
}

#[test]
fn the_goldens_are_only_rounding_away_from_other_kernels() {
    for model in SMALL {
        let golden = format!("{}/golden/{model}.jsonl", env!("CARGO_MANIFEST_DIR"));
        let folder = Folder::new();
        std::fs::copy(golden, folder.path("golden")).unwrap();
        folder.pass("train --compare-log golden --no-portable --allow rounding");
    }
}

#[test]
fn presets_have_the_sizes_of_their_originals() {
    let listed = Folder::new().pass("models");
    let size = |name: &str| {
        listed["models"].as_array().unwrap().iter().find(|model| model["name"] == name).unwrap()["parameters"]
            .clone()
    };
    let originals: [(&str, u64); 10] = [
        ("gpt2-small", 124_439_808),
        ("gpt2-xl", 1_557_611_200),
        ("bert-base", 109_514_298),
        ("llama2-7b", 6_738_415_616),
        ("mixtral-8x7b", 46_702_792_704),
        ("resnet18", 11_689_512),
        ("resnet34", 21_797_672),
        ("resnet50", 25_557_032),
        ("resnet152", 60_192_808),
        ("lenet", 61_706),
    ];
    for (name, parameters) in originals {
        assert_eq!(size(name), parameters, "{name}");
    }
}

#[test]
fn a_superbench_command_line_runs_and_its_results_see_any_flip() {
    let folder = Folder::new();
    let flags = "train --model lstm --no_gpu --pin_memory --batch_size 1 --seq_len 4 --input_size 8 --hidden_size=16 --num_layers 2 \
                 --bidirectional --num_classes 2 --sample_count 5 --num_warmup 1 --num_steps 20 --model_action train --precision float32 \
                 --enable_determinism --deterministic_seed 42 --check_frequency 10 --superbench-results results";
    assert!(folder.pass(flags)["run"]["samples_per_second"].as_f64().unwrap() > 0.0);
    folder.pass(flags);
    folder.pass(&format!("{flags} --inject bit-flip@20,bit=0"));

    let lines: Vec<Value> = folder.read("results").lines().map(|line| line.parse().unwrap()).collect();
    let metric = |line: usize, name: &str| {
        lines[line][format!("model-benchmarks:samerun/pytorch-lstm/deterministic_{name}_rank0")]
            .as_f64()
            .unwrap()
    };
    assert_eq!(
        ["step", "check_count", "config_hidden_size", "config_num_steps"].map(|name| metric(0, name)),
        [15.0, 2.0, 16.0, 20.0]
    );
    for name in ["loss", "act_mean", "loss_digest"] {
        assert_eq!(metric(0, name), metric(1, name));
        assert_eq!(metric(0, name) != metric(2, name), name == "loss_digest");
    }
}

#[test]
fn inference_is_recorded_and_checked_too() {
    let folder = Folder::new();
    folder.pass("train --model resnet-nano --model_action inference --num-steps 4 --generate-log ref");
    assert_eq!(folder.pass("train --compare-log ref")["verdict"], "identical");
    let first = &folder.fail("train --compare-log ref --inject bit-flip@3")["first"];
    assert_eq!(json!([first["step"], first["phase"], first["tensor"]]), json!([3, "forward", "fc"]));
}

#[test]
fn an_overflow_in_float16_skips_its_step_and_halves_the_scale() {
    let folder = Folder::new();
    let overflow = "--inject bit-flip@1,tensor=fc3.weight";
    folder.pass(&format!(
        "train --model lenet --precision float16 --num-steps 3 --generate-log log {overflow}"
    ));
    let [first, second, third] = [1, 2, 3].map(|step| folder.pass(&format!("show log --step {step}")));
    assert_eq!(second["hyperparameters"]["skipped_for_overflow"], "True");
    assert_eq!([&second, &third].map(|step| &step["hyperparameters"]["loss_scale"]), ["1024", "512"]);
    let last_parameter = |step: &Value| step["tensors"].as_array().unwrap().last().unwrap()["tag"].clone();
    assert_eq!(last_parameter(&first), last_parameter(&third));
}
