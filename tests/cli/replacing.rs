use serde_json::json;

use crate::harness::Folder;

const WRITE: &str = "train --model lenet --num-steps 4 --generate-log golden --force";

#[test]
fn a_golden_log_is_left_alone_unless_the_new_one_holds_something_new() {
    let folder = Folder::new();
    assert_eq!(folder.pass(WRITE)["run"]["replaced"], json!(null));
    let old = folder.read("golden");
    assert_eq!(folder.pass(WRITE)["run"]["unchanged"], true);
    assert_eq!((folder.read("golden"), folder.path("golden.partial").exists()), (old.clone(), false));
    for more in ["--check-frequency 1", "--anonymous"] {
        folder.write("golden", &old);
        assert_eq!(folder.pass(&format!("{WRITE} {more}"))["run"]["replaced"]["verdict"], "identical");
        assert_ne!(folder.read("golden"), old);
    }
}

#[test]
fn a_replacement_says_how_the_new_log_differs() {
    let folder = Folder::new();
    folder.pass(WRITE);
    let text = folder.text(&format!("{WRITE} --lr 0.001"));
    assert!(text.contains("as the reference:\n  DIVERGED at step 1") && text.contains("→ 0.001"), "{text}");
    folder.write("golden", "no log");
    assert_eq!(folder.pass(WRITE)["run"]["replaced"]["verdict"], "incomplete");
}
