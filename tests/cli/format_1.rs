//! The files in `tests/data/format-1` are never regenerated: every later version must read them.

use serde_json::json;
use sha2::{Digest, Sha256};

use crate::harness::Folder;

const LOG: &[u8] = include_bytes!("../data/format-1/log.jsonl");
const CHECKPOINT: &[u8] = include_bytes!("../data/format-1/step-2.safetensors");

#[test]
fn the_files_are_those_that_version_1_wrote() {
    let start =
        |bytes| Sha256::digest(bytes)[..8].iter().map(|byte| format!("{byte:02x}")).collect::<String>();
    assert_eq!([start(LOG), start(CHECKPOINT)], ["ba3bc60dd9a31143", "1d5977f6b922a1e1"]);
}

#[test]
fn the_log_and_the_checkpoint_open_whole() {
    let folder = Folder::new();
    folder.write("log", LOG);
    folder.write("saved", CHECKPOINT);
    let shown = folder.pass("show log");
    assert_eq!(json!([shown["last_step"], shown["check_steps"]]), json!([4, [0, 1, 2, 4]]));
    folder.pass("check log");
    folder.pass("check saved");
}

#[test]
#[cfg_attr(not(target_arch = "x86_64"), ignore = "the log has the bits of x86-64")]
fn the_log_replays_and_the_checkpoint_resumes() {
    let folder = Folder::new();
    folder.write("log", LOG);
    folder.write("saved", CHECKPOINT);
    for flags in ["", "--resume saved"] {
        assert_eq!(folder.pass(&format!("train --compare-log log {flags}"))["verdict"], "identical");
    }
    assert_eq!(folder.fail("train --compare-log log --inject bit-flip@3")["first"]["bit"], 30);
}
