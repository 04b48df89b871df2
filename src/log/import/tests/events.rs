//! TensorBoard's event files.

use super::{brief, read};
use crate::log::import::tensorboard::{checksum, read_folder};

const SIMPLE: &[u8] = &[2 << 3 | 5, 0, 0, 0x20, 0x40];

fn field(tag: u8, bytes: &[u8]) -> Vec<u8> {
    [&[tag << 3 | 2, bytes.len() as u8], bytes].concat()
}

fn record(step: u8, value: &[u8]) -> Vec<u8> {
    event(step, &field(5, &field(1, &[&field(1, b"loss"), value].concat())))
}

fn event(step: u8, content: &[u8]) -> Vec<u8> {
    let event = [&[2 << 3, step], content].concat();
    let length = (event.len() as u64).to_le_bytes();
    [&length[..], &checksum(&length), &event, &checksum(&event)].concat()
}

fn tensor(dtype: u8, tag: u8, bytes: &[u8]) -> Vec<u8> {
    field(8, &[&[1 << 3, dtype][..], &field(tag, bytes)].concat())
}

#[test]
fn a_scalar_is_read_from_any_of_its_fields() {
    let (narrow, wide) = (2.5f32.to_le_bytes(), 0.1f64.to_le_bytes());
    for (value, expected) in [
        (SIMPLE.into(), "2.5"),
        (tensor(1, 4, &narrow), "2.5"),
        (tensor(2, 4, &wide), "0.1"),
        (tensor(1, 5, &narrow), "2.5"),
        (tensor(2, 6, &wide), "0.1"),
        (tensor(3, 7, &[7]), "7"),
        (tensor(9, 10, &[8]), "8"),
    ] {
        assert_eq!(brief(record(1, &value)), format!("loss 1:{expected}"));
    }
    let picture = record(2, &tensor(7, 8, b"png"));
    let node = &read([record(1, SIMPLE), picture.clone(), picture].concat()).unwrap()[0];
    assert!(node.unread == [crate::log::import::Unread::OtherEvents] && node.failure.is_none());
}

#[test]
fn a_cut_record_is_a_failure_and_a_changed_one_an_error() {
    let first = record(1, SIMPLE);
    let events = [first.clone(), record(2, SIMPLE)].concat();
    for place in first.len()..events.len() {
        let failure = read(&events[..place]).unwrap().remove(0).failure;
        assert_eq!(
            failure.is_some_and(|failure| failure.to_string().contains("cut off")),
            place > first.len()
        );
        let mut changed = events.clone();
        changed[place] ^= 1;
        assert!(brief(changed).contains("record 2 is damaged"), "byte {place}");
    }
}

#[test]
fn subfolders_name_their_metrics_unless_there_is_only_one() {
    let names = |files: &[&str]| {
        let folder = tempfile::tempdir().unwrap();
        for file in files.iter().map(|file| folder.path().join(file)) {
            std::fs::create_dir_all(file.parent().unwrap()).unwrap();
            std::fs::write(file, record(1, SIMPLE)).unwrap();
        }
        let series = read_folder(folder.path()).map_or(Vec::new(), |scalars| scalars.series);
        series.into_iter().map(|series| series.name).collect::<Vec<_>>().join(" ")
    };
    assert_eq!(names(&["today/a.tfevents", "today/b.tfevents", "notes", "other/notes"]), "loss");
    assert_eq!(names(&["a.tfevents", "eval.tfevents/b.tfevents"]), "loss eval.tfevents/loss");
    assert_eq!(
        names(&["a.tfevents", "1798613902.28/b.tfevents", "Dec30_10-03-47_vm/eval/c.tfevents"]),
        "loss eval/loss"
    );
    assert_eq!([8, 9].map(|depth| names(&[&("a/".repeat(depth) + "tfevents")])), ["loss", ""]);
}

#[test]
fn a_purge_voids_its_step_and_the_later_ones() {
    let purge = event(2, &field(7, &[1 << 3, 1]));
    let events = [1, 2, 3].map(|step| record(step, SIMPLE)).concat();
    assert_eq!(brief([events, purge, record(2, SIMPLE)].concat()), "loss 1:2.5 2:2.5");
}

#[test]
fn dated_folders_are_legs_of_one_run_unless_each_begins_at_the_start() {
    let read = |second: [u8; 2]| {
        let folder = tempfile::tempdir().unwrap();
        for (name, steps) in [("run_20261230-1003", [1, 2]), ("run_20261230-1103", second)] {
            std::fs::create_dir(folder.path().join(name)).unwrap();
            let events = steps.map(|step| record(step, SIMPLE)).concat();
            std::fs::write(folder.path().join(name).join("tfevents"), events).unwrap();
        }
        read_folder(folder.path())
    };
    let legs = read([2, 3]).unwrap();
    assert!(legs.series[0].name == "loss" && legs.series[0].steps().eq(1..=3));
    assert!(read([1, 2]).unwrap_err().to_string().contains("holds another run"));
}
