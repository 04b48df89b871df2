//! The files in `tests/data/format-2` are never regenerated: every later version must read them.
//!
//! All but `train.jsonl` hold one training of `python/tests/scripts/layouts.py`, in one process or under FSDP2.

use serde_json::json;
use sha2::{Digest, Sha256};

use crate::harness::Folder;

/// Each file's name, and the start of its SHA-256.
const FILES: [(&str, &str); 6] = [
    ("plain.jsonl", "fc565a780d1179b4"),
    ("calibrated.jsonl", "1d7d3f8f26d1a485"),
    ("light.jsonl", "c15c6f65daf729ec"),
    ("sharded.jsonl", "91b518f4d05ef15f"),
    ("sharded.rank1.jsonl", "28bc234063618b11"),
    ("train.jsonl", "37610bbb8acac3a4"),
];

fn samples() -> Folder {
    let folder = Folder::new();
    for (name, hash) in FILES {
        let bytes =
            std::fs::read(format!("{}/tests/data/format-2/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap();
        let start: String = Sha256::digest(&bytes)[..8].iter().map(|byte| format!("{byte:02x}")).collect();
        assert_eq!(start, hash, "{name} is not the file that version 2 wrote");
        folder.write(name, bytes);
    }
    folder
}

#[test]
fn each_log_opens_whole_and_equals_itself() {
    let folder = samples();
    for (name, _) in FILES {
        assert_eq!(folder.pass(&format!("show {name}"))["last_step"], 6, "{name}");
        folder.pass(&format!("check {name}"));
        assert_eq!(folder.pass(&format!("compare {name} {name}"))["verdict"], "identical", "{name}");
    }
}

#[test]
fn the_kinds_of_log_agree_with_each_other() {
    let folder = samples();
    for other in ["calibrated", "light"] {
        assert_eq!(
            folder.pass(&format!("compare plain.jsonl {other}.jsonl"))["verdict"],
            "identical",
            "{other}"
        );
    }
    assert_eq!(folder.pass("compare calibrated.jsonl sharded.jsonl --allow rounding")["verdict"], "rounding");
    assert_eq!(folder.fail("compare calibrated.jsonl sharded.jsonl")["first"]["step"], 1);
}

#[test]
#[cfg_attr(not(target_arch = "x86_64"), ignore = "the log has the bits of x86-64")]
fn the_log_of_train_replays() {
    let folder = samples();
    assert_eq!(folder.pass("train --compare-log train.jsonl")["verdict"], "identical");
    let first = &folder.fail("train --compare-log train.jsonl --inject bit-flip@3")["first"];
    assert_eq!(json!([first["step"], first["bit"]]), json!([3, 30]));
}
