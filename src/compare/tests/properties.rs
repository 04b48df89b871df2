//! From files to exit codes, whatever tool a damaged log may seem to be of.

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;

use super::fixture::*;
use crate::compare::{Options, compare_files};

const LOG: &[u8] = include_bytes!("../../../tests/data/format-1/log.jsonl");

/// With the changed log as the run, as the reference, and as both.
fn assert_never_passes(changed: &[u8]) {
    let folder = tempfile::tempdir().unwrap();
    let [good, bad] = [("good", LOG), ("bad", changed)].map(|(name, bytes)| {
        std::fs::write(folder.path().join(name), bytes).unwrap();
        folder.path().join(name)
    });
    assert!(compare_files(&good, &good, &Options::default()).unwrap().0.outcome.passed());
    for (reference, run) in [(&good, &bad), (&bad, &good), (&bad, &bad)] {
        if let Ok((findings, _)) = compare_files(reference, run, &allowing_rounding()) {
            assert_eq!(findings.outcome.exit_code(), 2);
        }
    }
}

/// Often among the first bytes, by which a format is told.
fn place() -> impl Strategy<Value = usize> {
    prop_oneof![0..16usize, 0..LOG.len() - 1, LOG.len() - 200..LOG.len() - 1]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 500, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_changed_added_or_lost_byte_never_passes(place in place(), byte: u8, removed in 0..2usize, added in 0..2usize) {
        let changed = [&LOG[..place], &[byte][..added], &LOG[place + removed..]].concat();
        // A carriage return before a line feed is no change.
        prop_assume!(changed != LOG && byte != b'\r');
        assert_never_passes(&changed);
    }

    #[test]
    fn a_cut_log_never_passes(length in place()) {
        assert_never_passes(&LOG[..length]);
    }

    #[test]
    fn a_log_equals_itself_whatever_bits_it_holds(bits: [u32; 8], tensor: Index, step in 0..=9u64, lr: f64) {
        let change = at(step, |content| {
            let tensor = tensor.index(content.tensors.len());
            content.tensors[tensor].values[..8].copy_from_slice(&bits.map(f32::from_bits));
            content.lr = lr;
        });
        let findings = reported(BASE.log(&change), BASE.log(&change), Options::default());
        prop_assert_eq!(findings.comparison.identical_steps, Some([0, 9]));
        prop_assert!(findings.passed);
    }
}
