//! Our models against their Python originals, from the same weights and batches.

use std::process::Command;

use samerun::Fingerprint;
use samerun::checkpoint::Checkpoint;
use samerun::log::{Reader, Role};
use samerun::train::{Config, token_batch};

use crate::harness::Folder;

#[test]
fn gpt2_equals_hugging_face_bit_for_bit() {
    const STEPS: u64 = 20;
    let folder = Folder::new();
    let mut config = Config::for_model("gpt2-nano").unwrap();
    (config.batch_size, config.seq_len) = (4.try_into().unwrap(), 32.try_into().unwrap());
    let batches: Vec<_> = (1..=STEPS).map(|step| token_batch(&config, step).unwrap()).collect();
    folder.write("batches.json", serde_json::to_vec(&batches).unwrap());
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/parity/gpt2.py");
    let python = Command::new("python3").arg(script).current_dir(folder.path("")).output().unwrap();
    assert!(python.status.success(), "{}", String::from_utf8_lossy(&python.stderr));

    for (variant, flags) in [("tied", ""), ("untied", "--clip-grad-norm 0.5")] {
        let settings = "--batch-size 4 --seq-len 32 --lr 0.001 --dropout 0 --check-frequency 1";
        folder.pass(&format!(
            "train --model {variant} --num-steps {STEPS} {settings} {flags} --generate-log {variant}.jsonl"
        ));
        let expected = Checkpoint::open_folder(&folder.path(&format!("{variant}-expected"))).unwrap();
        let mut log = Reader::open(&folder.path(&format!("{variant}.jsonl"))).unwrap();
        let mut compared = 0;
        while let Some(step) = log.next_step().unwrap() {
            for (slot, ours) in step.layout.slots.iter().zip(step.detail.unwrap()) {
                if matches!(slot.role, Role::Gradient | Role::Parameter | Role::Loss)
                    || slot.name == "lm_head"
                {
                    let name = format!("{}/{}", step.number, slot.name);
                    let theirs = expected
                        .with_tensor(&name, |view| Ok(Fingerprint::of(view.dtype, view.bytes)))
                        .unwrap();
                    assert!(ours.same_bits(&theirs), "{variant}: {name}");
                    compared += 1;
                }
            }
        }
        let parameters = if variant == "tied" { 52 } else { 53 };
        assert_eq!(compared, parameters + STEPS * (2 * parameters + 2));
    }
}
