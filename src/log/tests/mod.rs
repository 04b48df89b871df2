mod files;
mod records;
mod threads;

use std::io::{BufReader, Cursor, ErrorKind, Read};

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
        recorder.facts.microbatches.push(Microbatch {
            loss: Some(Number(loss)),
            tokens: Some(7),
            ..Microbatch::default()
        });
        Step { number, ..recorder.finish_step(1).unwrap() }
    };
    (0..count).map(step).collect()
}

fn unpacked(text: &str) -> anyhow::Result<Fingerprint> {
    let mut fingerprint = Fingerprint::default();
    packed::unpack(text, &mut fingerprint).map(|()| fingerprint)
}

fn header() -> Header {
    Header::new("train", Settings::new(), Settings::new())
}

fn written(steps: &[Step]) -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    let mut writer = Writer::create(&folder.path().join("log"), false, &header()).unwrap();
    for step in steps {
        writer.step(step, step.number == 1).unwrap();
        writer.gap(&a_gap()).unwrap();
    }
    writer.finish(&Ending::FINISHED).unwrap();
    std::fs::read(writer.path()).unwrap()
}

fn resealed(text: &str) -> Vec<u8> {
    let (mut chain, mut resealed) = (seal::Chain::default(), Vec::new());
    for line in text.lines() {
        chain.seal(format!("{}}}", line.rsplit_once(r#","seal""#).unwrap().0).as_bytes(), &mut resealed);
    }
    resealed
}

fn read(bytes: &[u8]) -> (Vec<Step>, anyhow::Result<()>) {
    read_with(bytes, |_| {})
}

fn read_with(bytes: &[u8], prepare: fn(&mut Reader)) -> (Vec<Step>, anyhow::Result<()>) {
    let mut steps = Vec::new();
    let ending = Reader::new(Cursor::new(bytes.to_vec()), "log".into()).and_then(|mut reader| {
        prepare(&mut reader);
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
        let norms = (0..original.tags.len()).filter_map(|slot| original.norm(slot)).collect();
        assert_eq!(format!("{:?}", Step { detail, norms, ..original }), format!("{back:?}"));
    }
    assert_eq!(String::from_utf8(bytes).unwrap().matches(r#""type":"layout""#).count(), 2);
}

#[test]
fn wide_fingerprints_pack_without_loss() {
    let wide = Fingerprint::of(Dtype::Float64, bytemuck::cast_slice(&[1e300, 0.1, f64::NAN].repeat(99)));
    assert_eq!(unpacked(&packed::pack(&wide)).unwrap(), wide);
    assert!(unpacked(&packed::pack(&wide)[..80]).is_err());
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
        (r#""type":"gap""#, r#""type":"novel""#, "unknown"),
    ];
    for (old, new, complaint) in edits {
        let resealed = resealed(&text.replacen(old, new, 1));
        let message = format!("{:#}", read(&resealed).1.unwrap_err());
        assert!(message.contains(complaint), "{new}: {message}");
    }
}

#[test]
fn a_reader_that_skips_metrics_gives_all_the_rest() {
    let bytes = written(&steps(3));
    let mut reader = Reader::new(Cursor::new(bytes.clone()), "log".into()).unwrap();
    reader.skip_metrics();
    for whole in read(&bytes).0 {
        assert!(!whole.metrics.is_empty());
        let expected = Step { metrics: Vec::new(), ..whole };
        assert_eq!(format!("{:?}", reader.next_step().unwrap().unwrap()), format!("{expected:?}"));
    }
}

#[test]
fn a_read_is_tried_again_after_a_signal_but_not_after_an_error() {
    struct FailsOnce(Option<ErrorKind>);
    impl Read for FailsOnce {
        fn read(&mut self, _: &mut [u8]) -> std::io::Result<usize> {
            self.0.take().map_or(Ok(0), |kind| Err(kind.into()))
        }
    }
    let opens = |kind| {
        let mut start = written(&steps(1));
        let rest = Cursor::new(start.split_off(20));
        Reader::new(BufReader::new(Cursor::new(start).chain(FailsOnce(Some(kind))).chain(rest)), "log".into())
            .is_ok()
    };
    assert_eq!([ErrorKind::Interrupted, ErrorKind::TimedOut].map(opens), [true, false]);
}

#[test]
fn errors_name_the_line_the_version_and_the_folder() {
    let text = String::from_utf8(written(&steps(1))).unwrap();
    let complaint = |old, new| read(text.replacen(old, new, 1).as_bytes()).1.unwrap_err().to_string();
    assert!(complaint("\"id\":0", "\"id\":1").contains("line 2 does not match"));
    assert!(complaint("\"samerun\":2", "\"samerun\":3").contains("version 3, newer"));
    assert!(check_path("absent/log".as_ref(), false).unwrap_err().to_string().contains("no folder absent"));
    assert!(check_path("absent".as_ref(), false).is_ok());
    let full = Writer::create("/dev/full".as_ref(), false, &header());
    assert!(full.err().unwrap().to_string().contains("free some space"));
}

#[test]
fn a_layout_counts_its_microbatches_and_values() {
    let slot = |microbatch| Slot {
        name: "a".into(),
        phase: Phase::Forward,
        role: Role::Activation,
        microbatch,
        group: String::new(),
        dtype: Dtype::Complex64,
    };
    let layout = Layout::new(vec![slot(Some(2)), slot(None)], Vec::new(), Vec::new()).unwrap();
    assert_eq!((layout.microbatch_count(), slot(None).value_count(&[3, 5])), (3, 30));
    assert_eq!([Role::Activation, Role::Gradient].map(|role| role.may_be_mask()), [true, false]);
    assert_eq!(Phase::Rng.to_string(), "rng");
    assert_eq!([64, 65].map(|rank| layout::check_rank(&vec![1; rank]).is_ok()), [true, false]);
}

#[test]
fn an_ordinary_fingerprint_packs_small_and_without_loss() {
    let values: Vec<_> = (0..99).map(|index| index as f32 / 7.0).collect();
    let ordinary = Fingerprint::of(Dtype::Float32, bytemuck::cast_slice(&values)).rounded_to_f32();
    let text = packed::pack(&ordinary);
    assert_eq!((unpacked(&text).unwrap(), text.len()), (ordinary, 154));
}

fn a_gap() -> Unseen {
    Unseen { code: UnseenKind::TensorSubclass, subject: Some("a note".into()) }
}

#[test]
fn the_notes_of_format_1_get_their_codes() {
    let text = String::from_utf8(written(&steps(2))).unwrap();
    let read = |note: &str| {
        let old = text.replace(
            r#""gap","code":"tensor-subclass","subject":"a note""#,
            &format!(r#""note","text":"{note}""#),
        );
        let mut reader = Reader::new(Cursor::new(resealed(&old)), "log".into()).unwrap();
        while reader.next_step().unwrap().is_some() {}
        reader.unseen()[0].clone()
    };
    assert_eq!(read("tensors of the type a note"), a_gap());
    assert_eq!(read("tensors whose storage was freed"), UnseenKind::FreedStorage.into());
    assert_eq!(read("anything"), Unseen { code: UnseenKind::Note, subject: Some("anything".into()) });
}

#[test]
fn a_reader_tells_its_gaps_and_how_the_log_ended() {
    let bytes = written(&steps(2));
    for (length, is_whole) in [(bytes.len(), true), (bytes.len() - 1, false)] {
        let Log::Own(mut reader) =
            Log::new(Cursor::new(bytes[..length].to_vec()), "log".into(), &Default::default()).unwrap()
        else {
            panic!()
        };
        while let Ok(Some(_)) = reader.next_step() {}
        assert_eq!((reader.name(), reader.unseen()), ("log", &[a_gap()][..]));
        assert_eq!(reader.ending(), is_whole.then_some(&Ending::FINISHED));
    }
}

#[test]
fn only_a_hundred_notes_are_kept() {
    let folder = tempfile::tempdir().unwrap();
    let header = Header::new("record", Settings::new(), Settings::new());
    let mut writer = Writer::create(&folder.path().join("log"), false, &header).unwrap();
    for subject in 0..101 {
        writer.gap(&Unseen { subject: Some(subject.to_string()), ..a_gap() }).unwrap();
    }
    writer.finish(&Ending::FINISHED).unwrap();
    let mut reader = Reader::open(writer.path()).unwrap();
    while reader.next_step().unwrap().is_some() {}
    assert_eq!(reader.unseen().len(), 100);
}

#[test]
fn a_cut_log_says_how_much_of_it_can_be_used() {
    let bytes = written(&steps(3));
    let error = read(&bytes[..bytes.len() - 1]).1.unwrap_err();
    assert_eq!(error.downcast_ref().and_then(LogError::last_good_step), Some(2));
}

#[test]
fn a_step_reads_the_same_however_its_json_is_spelled() {
    let text = String::from_utf8(written(&steps(3))).unwrap();
    let content = |text: &str| {
        let (steps, ending) = read(&resealed(text));
        ending.unwrap();
        format!("{:?}", steps.iter().map(|step| (&step.tags, &step.roles, &step.metrics)).collect::<Vec<_>>())
    };
    for (old, new) in [
        ("/", r"\/"),
        (r#""roles":["#, r#""roles": ["#),
        (r#","tags":"#, r#","later":1,"tags":"#),
        (
            r#""microbatches":"#,
            r#""later":{"a":1,"metrics":[],"tags":"AAAA","roles":["AAAA"]},"microbatches":"#,
        ),
    ] {
        assert!(text.contains(old));
        assert_eq!(content(&text.replace(old, new)), content(&text), "{new}");
    }
}

#[test]
fn a_file_may_expand_200_times_or_to_64_mib() {
    let expands = |noise: u64, mebibytes: usize| {
        let noise: Vec<_> = (0..noise).map(|index| crate::fingerprint::keys::mix(index) as u8).collect();
        let frame = |bytes: &[u8]| zstd::encode_all(bytes, 1).unwrap();
        // As `pzstd` starts a file.
        let empty = b"\x50\x2a\x4d\x18\0\0\0\0".to_vec();
        let file = [empty, frame(&noise), frame(&vec![0; 1 << 20]).repeat(mebibytes)].concat();
        std::io::copy(&mut compression::decompress(Cursor::new(file)).unwrap(), &mut std::io::sink()).ok()
    };
    assert_eq!([expands(0, 64), expands(0, 65)], [Some(64 << 20), None]);
    assert_eq!([76, 78].map(|mebibytes| expands(400_000, mebibytes).is_some()), [true, false]);
}
