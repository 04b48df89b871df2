//! The fuzzers are built by hand, so this keeps their shared code working.

#[path = "../../fuzz/fuzz_targets/common.rs"]
mod targets;

const LOG: &[u8] = include_bytes!("../data/format-1/log.jsonl");

#[test]
fn a_real_log_goes_through_its_whole_target_and_the_others_refuse_it_calmly() {
    assert_eq!([LOG, b"step,loss\n1,2\n"].map(|bytes| targets::own_log(bytes, LOG)), [Some(()), None]);
    targets::foreign_log(LOG);
    targets::checkpoint(LOG);
}
