//! Our models against their Python originals, from the same weights and batches.

use std::collections::BTreeSet;
use std::process::Command;

use samerun::Fingerprint;
use samerun::checkpoint::Checkpoint;
use samerun::log::{Reader, Role};
use samerun::train::{Config, export_batch};
use serde_json::{Value, json};

use crate::harness::Folder;

fn cases() -> Value {
    let with = |base: &Value, more: Value| {
        Value::Object(
            base.as_object().unwrap().clone().into_iter().chain(more.as_object().unwrap().clone()).collect(),
        )
    };
    let gpt2 = json!({"model_type": "gpt2", "vocab_size": 256, "n_positions": 48, "n_embd": 48, "n_layer": 4, "n_head": 4});
    let small = json!({"vocab_size": 257, "hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 80});
    let resnet = json!({"model_type": "torchvision-resnet", "layers": [2, 1, 1, 1], "image_size": 40, "num_classes": 10});
    let lstm = json!({"model_type": "lstm", "input_size": 12, "hidden_size": 20, "num_layers": 2, "num_classes": 10});
    let sgd = "--optimizer sgd --weight-decay 0.01";
    let mixtral = json!({"model_type": "mixtral", "num_key_value_heads": 2, "output_router_logits": true, "router_aux_loss_coef": 0.02});
    json!({
        "gpt2": {"steps": 20, "flags": "", "config": gpt2},
        "gpt2-untied": {"steps": 20, "flags": "--clip-grad-norm 0.5", "config": with(&gpt2, json!({"tie_word_embeddings": false}))},
        "bert": {"steps": 5, "flags": "", "config": with(&small, json!({"model_type": "bert"}))},
        "llama": {"steps": 5, "flags": "", "config": with(&small, json!({"model_type": "llama", "num_key_value_heads": 2}))},
        "mixtral": {"steps": 5, "flags": "", "config": with(&small, mixtral)},
        "lstm": {"steps": 5, "flags": sgd, "config": with(&lstm, json!({"bidirectional": false}))},
        "lstm-both-ways": {"steps": 5, "flags": "", "config": with(&lstm, json!({"bidirectional": true}))},
        "resnet": {"steps": 5, "flags": sgd, "config": with(&resnet, json!({"bottleneck": false}))},
        "resnet-bottleneck": {"steps": 5, "flags": sgd, "config": with(&resnet, json!({"bottleneck": true}))},
        "lenet": {"steps": 5, "flags": "", "config": {"model_type": "lenet"}},
    })
}

#[test]
fn every_family_equals_its_original_bit_for_bit() {
    let folder = Folder::new();
    let mut cases = cases();
    for case in cases.as_object_mut().unwrap().values_mut() {
        let mut config = Config::for_model("gpt2-nano").unwrap();
        config.model_config = case["config"].as_object().unwrap().clone();
        (config.batch_size, config.seq_len) = (4.try_into().unwrap(), 32.try_into().ok());
        case["batches"] = (1..=case["steps"].as_u64().unwrap())
            .map(|step| json!(export_batch(&config, step).unwrap()))
            .collect();
    }
    folder.write("cases.json", cases.to_string());
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/parity/originals.py");
    let python = Command::new("python3").arg(script).current_dir(folder.path("")).output().unwrap();
    assert!(python.status.success(), "{}", String::from_utf8_lossy(&python.stderr));
    assert!(folder.path("mixtral/model.safetensors.index.json").exists());

    let mut wrong = Vec::new();
    for (name, case) in cases.as_object().unwrap() {
        let (steps, flags) = (&case["steps"], case["flags"].as_str().unwrap());
        let settings = "--batch-size 4 --seq-len 32 --lr 0.001 --dropout 0 --check-frequency 1";
        folder.pass(&format!(
            "train --model ./{name} --num-steps {steps} {settings} {flags} --generate-log {name}.jsonl"
        ));
        let theirs = Checkpoint::open(&folder.path(&format!("{name}.safetensors"))).unwrap();
        let mut log = Reader::open(&folder.path(&format!("{name}.jsonl"))).unwrap();
        let (mut unmatched, mut differing): (BTreeSet<_>, Vec<_>) = (theirs.names().collect(), Vec::new());
        while let Some(step) = log.next_step().unwrap() {
            let logits = step.layout.slots.iter().rposition(|slot| slot.role == Role::Activation);
            for (index, (slot, ours)) in step.layout.slots.iter().zip(step.detail.unwrap()).enumerate() {
                let key =
                    format!("{}/{}", step.number, if Some(index) == logits { "logits" } else { &slot.name });
                if unmatched.remove(key.as_str()) {
                    let expected =
                        theirs.with_tensor(&key, |view| Ok(Fingerprint::of(view.dtype, view.bytes))).unwrap();
                    differing.extend((!ours.same_bits(&expected)).then_some(key));
                }
            }
        }
        assert_eq!(unmatched, BTreeSet::new(), "{name}");
        wrong.extend(differing.first().map(|first| format!("{name}: {first}")));
    }
    assert_eq!(wrong, [""; 0]);
}

#[test]
fn a_config_option_that_is_not_implemented_is_refused_by_name() {
    let folder = Folder::new();
    let configs = [
        (json!({"model_type": "llama", "rope_scaling": {"rope_type": "yarn"}}), "rope_scaling"),
        (json!({"model_type": "llama", "rope_parameters": {"rope_type": "llama3"}}), "rope_type"),
        (json!({"model_type": "mixtral", "router_jitter_noise": 0.1}), "router_jitter_noise"),
        (json!({"model_type": "bert", "position_embedding_type": "relative_key"}), "position_embedding_type"),
        (json!({"model_type": "bert", "hidden_act": "mish"}), "hidden_act"),
        (json!({"model_type": "gpt2", "quantization_config": {}}), "quantization_config"),
        (json!({"model_type": "t5"}), "t5 is not built in"),
    ];
    for (config, option) in configs {
        folder.write("config.json", config.to_string());
        folder.refuse("train --model .", option);
    }
}
