use serde_json::json;

use crate::harness::Folder;

#[test]
fn a_resumed_run_is_identical_to_an_unbroken_one() {
    let workloads = [
        "--model gpt2-nano --sample-count 20 --lr-warmup-steps 5",
        "--model resnet-nano",
        "--model lstm-nano --precision float16",
    ];
    for workload in workloads {
        let folder = Folder::new();
        folder.pass(&format!("train {workload} --num-steps 7 --generate-log ref"));
        folder.pass(&format!("train {workload} --num-steps 3 --save-checkpoint saved"));
        let live = folder.pass("train --resume saved --compare-log ref");
        assert_eq!(json!([live["verdict"], live["steps_compared"]]), json!(["identical", 4]));
        folder.pass("train --resume saved --save-checkpoint saved --checkpoint-every 2 --num-steps 7 --generate-log rest");
        assert_eq!(folder.pass("compare ref rest --steps 4..")["verdict"], "identical");
        folder.refuse("train --resume saved", "has taken 7 steps already");
    }
}

#[test]
fn a_damaged_checkpoint_is_refused_and_a_good_one_is_not_replaced_lightly() {
    let folder = Folder::new();
    folder.pass("train --model lenet --num-steps 4 --generate-log ref --save-checkpoint saved");
    let good = std::fs::read(folder.path("saved")).unwrap();
    folder.refuse("train --save-checkpoint saved", "--force");
    folder.fail("train --compare-log ref --inject bit-flip@4 --save-checkpoint saved --force");
    assert_eq!(std::fs::read(folder.path("saved")).unwrap(), good);

    let mut flipped = good.clone();
    flipped[good.len() - 9] ^= 1;
    let mut renumbered = good.clone();
    renumbered[good.windows(9).position(|window| window == br#""step\":4"#).unwrap() + 8] = b'2';
    for (content, complaint) in [
        (&renumbered[..], "digest"),
        (&flipped[..], "digest"),
        (&good[..good.len() / 2], "header promises"),
        (&[], "empty"),
    ] {
        folder.write("bad", content);
        folder.refuse("train --resume bad --num-steps 9", complaint);
    }
    folder.refuse("train --resume saved --num-steps 9 --optimizer sgd", "momentum_buffer");
}
