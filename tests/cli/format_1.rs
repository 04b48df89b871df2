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
fn the_log_opens_whole_and_replays_and_the_checkpoint_resumes() {
    let folder = Folder::new();
    folder.write("log", LOG);
    folder.write("saved", CHECKPOINT);
    let shown = folder.pass("show log");
    assert_eq!(json!([shown["last_step"], shown["check_steps"]]), json!([4, [0, 1, 2, 4]]));
    folder.pass("check log");
    folder.pass("check saved");
    for flags in ["", "--resume saved"] {
        let replay = folder.pass(&format!("train --compare-log log --allow rounding {flags}"));
        let is_same_environment =
            cfg!(target_arch = "x86_64") && !replay["differences"].to_string().contains("torch");
        assert!(replay["verdict"] == "identical" || !is_same_environment, "{replay:#}");
    }
    assert_eq!(folder.fail("train --compare-log log --inject bit-flip@3")["first"]["bit"], 30);
}
