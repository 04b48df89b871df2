use std::io::Cursor;

use super::*;
use crate::fingerprint::{Dtype, Fingerprint};
use crate::record::Recorder;
use crate::record::tests::observe;

/// Steps whose tensors alternate between two sets, change shape, and hold awkward numbers.
fn steps(count: u64) -> Vec<Step> {
    let mut recorder = Recorder::new(Vec::new(), true);
    let step = |number: u64| {
        let name = ["even", "odd \"\n"][number as usize % 2];
        let values =
            [0.1, -3e38, 1e-42, f32::NAN, f32::INFINITY, number as f32].repeat(1 + number as usize / 3);
        observe(&mut recorder, name, Phase::Optimizer, Role::ReceivedGradient, None, &values);
        observe(&mut recorder, "m", Phase::Optimizer, Role::State { state: "loss".into() }, None, &[]);
        recorder.setting("lr", format!("{number}"));
        let loss = [0.1 + 0.2, f64::NEG_INFINITY, -0.0][number as usize % 3];
        recorder.microbatch(Microbatch {
            loss: Some(Number(loss)),
            tokens: Some(7),
            ..Microbatch::default()
        });
        Step { number, ..recorder.finish_step(1).unwrap() }
    };
    (0..count).map(step).collect()
}

fn header() -> Header {
    Header::new("train", Settings::new(), Settings::new())
}

fn written(steps: &[Step]) -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    let mut writer = Writer::create(&folder.path().join("log"), false, &header()).unwrap();
    for step in steps {
        writer.step(step, step.number == 1).unwrap();
        writer.note("a note").unwrap();
    }
    std::fs::read(writer.finish(&Ending::FINISHED).unwrap()).unwrap()
}

fn read(bytes: &[u8]) -> (Vec<Step>, anyhow::Result<()>) {
    let mut steps = Vec::new();
    let ending = Reader::new(Cursor::new(bytes.to_vec()), "log".into()).and_then(|mut reader| {
        while let Some(step) = reader.next_step()? {
            steps.push(step);
        }
        Ok(())
    });
    (steps, ending)
}

#[test]
fn steps_come_back_exactly_and_names_are_written_once() {
    let original = steps(9);
    let bytes = written(&original);
    let (back, ending) = read(&bytes);
    ending.unwrap();
    assert_eq!(back.len(), 9);
    for (original, back) in original.into_iter().zip(back) {
        let detail = original.detail.clone().filter(|_| [1, 8].contains(&original.number));
        assert_eq!(format!("{:?}", Step { detail, ..original }), format!("{back:?}"));
    }
    assert_eq!(String::from_utf8(bytes).unwrap().matches(r#""type":"layout""#).count(), 2);
}

#[test]
fn wide_fingerprints_pack_without_loss() {
    let wide = Fingerprint::of(Dtype::Float64, bytemuck::cast_slice(&[1e300, 0.1, f64::NAN].repeat(99)));
    assert_eq!(packed::unpack(&packed::pack(&wide)).unwrap(), wide);
    assert!(packed::unpack(&packed::pack(&wide)[..80]).is_err());
}

#[test]
fn a_log_cut_at_any_byte_is_refused_but_its_whole_steps_are_read() {
    let bytes = written(&steps(3));
    for length in 0..bytes.len() {
        let (steps, ending) = read(&bytes[..length]);
        let message = ending.unwrap_err().to_string();
        assert!(message.contains(if length == 0 { "empty" } else { "cut off" }), "{length}: {message}");
        let whole_lines =
            bytes[..length].split_inclusive(|&byte| byte == b'\n').filter(|line| line.ends_with(b"\n"));
        assert_eq!(steps.len(), whole_lines.filter(|line| line.starts_with(br#"{"type":"step""#)).count());
    }
}

#[test]
fn a_change_to_any_byte_or_to_the_order_of_lines_is_refused() {
    let bytes = written(&steps(3));
    for index in 0..bytes.len() {
        let mut changed = bytes.clone();
        changed[index] ^= 1 << (index % 8);
        assert!(read(&changed).1.is_err(), "byte {index}");
    }
    let lines: Vec<_> = bytes.split_inclusive(|&byte| byte == b'\n').collect();
    for index in 0..lines.len() {
        assert!(
            read(&[&lines[..index], &lines[index + 1..]].concat().concat()).1.is_err(),
            "without line {index}"
        );
        assert!(
            read(&[&lines[..=index], &lines[index..]].concat().concat()).1.is_err(),
            "line {index} twice"
        );
    }
}

#[test]
fn line_end_conversion_and_a_byte_order_mark_do_no_harm() {
    let text = String::from_utf8(written(&steps(3))).unwrap();
    let (steps, ending) = read(format!("\u{feff}{}\r\n", text.replace('\n', "\r\n")).as_bytes());
    assert_eq!((steps.len(), ending.is_ok()), (3, true));
}

#[test]
fn sealed_lines_that_make_no_sense_are_refused() {
    let text = String::from_utf8(written(&steps(3))).unwrap();
    let edits = [
        (r#""step":1,"layout":1"#, r#""step":0,"layout":1"#, "out of order"),
        (r#""step":1,"layout":1"#, r#""step":1,"layout":5"#, "not defined"),
        (r#""id":0"#, r#""id":8"#, "too large"),
        (r#""peaks":[0,1]"#, r#""peaks":[0,9]"#, "does not fit"),
        (r#""settings":["0"]"#, r#""settings":[]"#, "does not fit"),
        (r#""detail","step":1"#, r#""detail","step":0"#, "does not fit"),
        (r#""type":"note""#, r#""type":"novel""#, "unknown"),
    ];
    for (old, new, complaint) in edits {
        let (mut chain, mut resealed) = (seal::Chain::default(), Vec::new());
        for line in text.replacen(old, new, 1).lines() {
            chain.seal(format!("{}}}", line.rsplit_once(r#","seal""#).unwrap().0).as_bytes(), &mut resealed);
        }
        let message = format!("{:#}", read(&resealed).1.unwrap_err());
        assert!(message.contains(complaint), "{new}: {message}");
    }
}

#[test]
fn an_existing_log_gives_way_only_to_a_whole_new_one() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("log");
    let is_old = || std::fs::read(&path).unwrap() == b"old";
    std::fs::write(&path, "old").unwrap();
    assert!(Writer::create(&path, false, &header()).is_err());

    let failing = Writer::create(&path, true, &header()).unwrap();
    let second = Writer::create(&path, true, &header());
    assert!(second.err().unwrap().to_string().contains("another process"));
    assert_eq!(failing.finish(&Ending::failed("why")).unwrap(), folder.path().join("log.partial"));
    assert!(is_old());

    Writer::create(&path, true, &header()).unwrap().finish(&Ending::FINISHED).unwrap();
    assert!(read(&std::fs::read(&path).unwrap()).1.is_ok());
    assert_eq!(folder.path().read_dir().unwrap().count(), 1);
}
