use serde_json::{Value, json};

use crate::harness::Folder;

const BISECT: &str = "bisect --logs logs --num-steps 3 --microbatch-sizes";

#[test]
fn wrong_weights_are_named_with_the_right_ones() {
    let folder = Folder::new();
    let cases = [
        ("llama-nano", "tokens", "float32"),
        ("gpt2-nano", "samples", "float32"),
        ("llama-nano", "samples", "bfloat16"),
    ];
    for (model, weighting, precision) in cases {
        let flags = format!("--model {model} --precision {precision} --masked-fraction 0.5");
        let report = folder.fail(&format!("{BISECT} 8,1,3 {flags} --loss-weighting {weighting}"));
        let found =
            json!([report["cause"]["kind"], report["first"]["step"], report["bisect"]["coarsest_split"]]);
        assert_eq!(found, json!(["loss-weighting", 1, 3]), "{report:#}");

        let rows = report["bisect"]["weights"].as_array().unwrap();
        let column = |name: &str| rows.iter().map(|row| row[name].as_f64().unwrap()).collect::<Vec<_>>();
        assert_eq!((column("had"), column("tokens")), (vec![0.375, 0.375, 0.25], vec![192.0, 192.0, 128.0]));
        let total: f64 = column("loss_tokens").iter().sum();
        for (needed, own) in column("needed").into_iter().zip(column("loss_tokens")) {
            approx::assert_relative_eq!(needed, own / total, max_relative = 0.01);
        }
        assert_eq!(folder.pass(&format!("{BISECT} 8,3 {flags}"))["verdict"], "rounding");
    }
    assert_eq!(folder.pass(&format!("{BISECT} 6,4 --masked-fraction 0.5"))["verdict"], "rounding");
    for weighting in ["tokens", "samples"] {
        folder.pass(&format!("{BISECT} 8,3 --loss-weighting {weighting}"));
    }
}

#[test]
fn batch_statistics_are_traced_to_their_layer() {
    let folder = Folder::new();
    for (model, layer) in [("resnet-nano", "bn1"), ("mixtral-nano", "model.layers.0.mlp.gate")] {
        let report = folder.fail(&format!("{BISECT} 8,4 --model {model}"));
        assert_eq!(
            json!([report["cause"]["kind"], report["first"]["step"], report["bisect"]["layer"]]),
            json!(["batch-statistics", 1, layer])
        );
    }
    folder.pass(&format!("{BISECT} 8,4 --model mixtral-nano --router-aux-loss-coef 0"));
}

#[test]
fn prompts_generate_no_loss_and_an_empty_microbatch_no_nan() {
    let folder = Folder::new();
    let pairs = [
        ("Two and two? ", "Four."),
        ("A prompt that is far too long to leave any room", "Lost."),
        ("Hi. ", "Hello there."),
    ];
    folder.write(
        "pairs",
        pairs
            .map(|(prompt, completion)| format!("{}\n", json!({"prompt": prompt, "completion": completion})))
            .concat(),
    );
    let flags = "--data pairs --seq-len 32 --batch-size 3";
    folder.pass(&format!(
        "train {flags} --microbatch-size 1 --loss-weighting samples --num-steps 2 --generate-log log"
    ));
    assert_eq!(folder.pass("show log")["first_non_finite_step"], Value::Null);
    let step = folder.pass("show log --step 1");
    let mut counts: Vec<_> = step["microbatches"]
        .as_array()
        .unwrap()
        .iter()
        .map(|part| [&part["tokens"], &part["loss_tokens"]].map(|count| count.as_u64().unwrap()))
        .collect();
    counts.sort();
    assert_eq!(counts, [[16, 12], [18, 5], [32, 0]]);
    assert_eq!(
        folder.fail(&format!("{BISECT} 3,1 {flags} --loss-weighting tokens"))["cause"]["kind"],
        "loss-weighting"
    );

    folder.write("pairs", "{\"prompt\": \"a\", \"completion\": \"b\"}\n{\"prompt\": \"a\"}\n");
    folder.refuse("train --data pairs", "line 2 of pairs");
}

#[test]
fn a_bisection_that_tests_nothing_is_no_pass() {
    let folder = Folder::new();
    folder.refuse(&format!("{BISECT} 8,16"), "nothing was tested");
    folder.refuse(&format!("{BISECT} 8,8"), "two different sizes");
    folder.refuse(&format!("{BISECT} 8,1 --model resnet-nano --image-size 32"), "one value per channel");
    folder.refuse(&format!("{BISECT} 8,4 -- python train.py"), "has no {}");
    folder.refuse("bisect --lr 0.1 -- python train.py", "does not apply to a script");
    folder.refuse("bisect", "give --microbatch-sizes");
}

#[test]
fn the_smallest_set_of_settings_is_found() {
    let folder = Folder::new();
    let base = "train --num-steps 4 --masked-fraction 0.5 --seq-len 16";
    folder.pass(&format!("{base} --generate-log a"));
    let cases = [
        (
            "--threads 2 --weight-decay 0.1 --dropout 0.1 --check-frequency 2 --momentum 0.5",
            json!(["weight_decay"]),
        ),
        (
            "--threads 2 --microbatch-size 2 --loss-weighting samples --momentum 0.5",
            json!(["microbatch_size", "loss_weighting"]),
        ),
        ("--inject bit-flip@3 --momentum 0.5", json!([])),
    ];
    for (flags, settings) in cases {
        folder.pass(&format!("{base} {flags} --generate-log b --force"));
        assert_eq!(folder.fail("bisect a b --logs logs")["bisect"]["settings"], settings, "{flags}");
    }
    assert_eq!(folder.pass("bisect a a --logs logs")["bisect"]["runs"], 0);
}
