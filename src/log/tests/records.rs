//! Numbers, headers and what a step tells of itself.

use serde_json::json;

use super::*;

#[test]
fn numbers_are_written_short_and_read_back_exactly() {
    for (value, shown, written) in [
        (3.0, "3", "3"),
        (-3.0, "-3", "-3"),
        (-0.0, "-0", "-0.0"),
        (0.5, "0.5", "0.5"),
        (1e-5, "1e-5", "0.00001"),
        (2f64.powi(53) - 1.0, "9.007199254740991e15", "9007199254740991"),
        (2f64.powi(53), "9.007199254740992e15", "9007199254740992.0"),
        (f64::INFINITY, "Infinity", "\"Infinity\""),
        (f64::NEG_INFINITY, "-Infinity", "\"-Infinity\""),
        (f64::NAN, "NaN", "\"NaN\""),
    ] {
        assert_eq!([Number(value).to_string(), json!(Number(value)).to_string()], [shown, written]);
        assert_eq!(serde_json::from_str::<Number>(written).unwrap().0.to_bits(), value.to_bits());
    }
    assert!(serde_json::from_str::<Number>("\"nan\"").unwrap_err().to_string().contains("a number, NaN"));
    assert_eq!([1234567.0, 0.1234567].map(Number::rounded), [Number(1234567.0), Number(0.123457)]);
    assert_eq!(format!("{:.2}", Number(1234.0)), "1200");
}

#[test]
fn a_header_gives_its_settings_only_to_the_command_that_made_it() {
    let header = Header::new("train", to_settings(&json!({"seed": 3})).unwrap(), Settings::new());
    assert_eq!(header.config_of::<serde_json::Value>("train").unwrap(), json!({"seed": 3}));
    assert!(
        header
            .config_of::<Settings>("record")
            .unwrap_err()
            .to_string()
            .contains("samerun train --compare-log")
    );
    assert_eq!(header.host.unwrap(), std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap().trim());
}

#[test]
fn a_rank_goes_before_the_extensions() {
    for (set, second) in [
        ("a", "a.rank1"),
        ("a.b.jsonl", "a.b.rank1.jsonl"),
        ("a.jsonl.gz", "a.rank1.jsonl.gz"),
        ("a.zst", "a.rank1.zst"),
    ] {
        assert_eq!(
            [0, 1].map(|rank| ranks::path(set.as_ref(), rank)),
            [set, second].map(std::path::PathBuf::from)
        );
    }
}

fn step_with(role: Role, value: f32, samples: &[u64]) -> Step {
    let mut recorder = Recorder::new(Vec::new(), false);
    observe(&mut recorder, "head.weight.grad", Phase::Optimizer, Role::ReceivedGradient, None, &[3.0, 4.0]);
    for (microbatch, &samples) in (0..).zip(samples) {
        observe(&mut recorder, "x", Phase::Forward, role.clone(), Some(microbatch), &[value; 3]);
        recorder.facts.microbatches.push(Microbatch { samples: Some(samples), ..Microbatch::default() });
    }
    recorder.setting("eps", "1".into());
    recorder.setting("lr", "2".into());
    recorder.finish_step(1).unwrap()
}

#[test]
fn a_step_finds_its_parts_by_name() {
    let step = step_with(Role::Activation, 1.0, &[1]);
    assert_eq!((step.setting("lr"), step.setting("beta"), step.was_skipped()), (Some("2"), None, false));
    assert_eq!((step.metric("group:all:grad_l2"), step.metric("loss")), (Some(5.0), None));
    assert_eq!(step.group_metrics("grad_l2").collect::<Vec<_>>(), [("head", 5.0)]);
    assert_eq!((step.find_role(&Role::Activation), step.role_value_count(1)), (Some(1), 3));
    let digests = [1.0, 1.0, 2.0].map(|value| step_with(Role::Activation, value, &[1]).digest());
    assert!(digests[0] == digests[1] && digests[0] != digests[2]);
    for (role, bit) in [0, 1].into_iter().flat_map(|role| (0..64).map(move |bit| (role, bit))) {
        let mut changed = step.clone();
        changed.roles[role].fingerprint.bits.digest ^= 1 << bit;
        assert_ne!(changed.digest(), step.digest());
    }

    let mut recorder = Recorder::new(Vec::new(), false);
    recorder.setting("optimizer2.skipped_for_overflow", "True".into());
    assert!(recorder.finish_step(1).unwrap().was_skipped());
}

#[test]
fn an_infinity_may_be_a_mask_and_a_nan_never() {
    for (role, expected) in [(Role::Activation, [false, false, true]), (Role::Gradient, [false, true, true])]
    {
        let found = [1.0, f32::NEG_INFINITY, f32::NAN]
            .map(|value| step_with(role.clone(), value, &[1]).has_non_finite());
        assert_eq!(found, expected);
    }
}

#[test]
fn another_batch_size_is_no_other_split() {
    let differs = |samples: &[u64]| {
        step_with(Role::Input, 1.0, &[2, 2]).is_split_unlike(&step_with(Role::Input, 1.0, samples))
    };
    assert_eq!([&[2, 2][..], &[2, 3], &[1, 3], &[4], &[5]].map(differs), [false, false, true, true, true]);
}
