use std::io::Write;

use super::cell::Reading;
use super::{Format, Kind, Scalars, UNDATED, names, tensorboard};
use crate::log::Log;

const CLEAN: &str = "step,loss,acc\n1,2.5,0.125\n2,1.25,\n1000,NaN,0.75\n";
const CLEAN_READ: &str = "loss 1:2.5 2:1.25 1000:NaN; acc 1:0.125 1000:0.75";

fn read(bytes: impl Into<Vec<u8>>) -> anyhow::Result<Vec<Scalars>> {
    match Log::new(std::io::Cursor::new(bytes.into()), "file".into())? {
        Log::Foreign(nodes) => Ok(nodes),
        Log::Own(_) => panic!("taken for a samerun log"),
    }
}

fn brief(bytes: impl Into<Vec<u8>>) -> String {
    let node = |node: &Scalars| {
        let series = node.series.iter().map(|series| {
            let step = |step| if step == UNDATED { "mean".into() } else { format!("{step}") };
            let points = series.latest().map(|point| format!(" {}:{}", step(point.step), point.value));
            series.name.to_lowercase() + &points.collect::<String>()
        });
        node.host.iter().cloned().chain(series).collect::<Vec<_>>().join("; ")
    };
    match read(bytes) {
        Ok(nodes) => nodes.iter().map(node).collect::<Vec<_>>().join(" | "),
        Err(error) => format!("{error:#}"),
    }
}

#[test]
fn a_table_reads_the_same_however_it_was_saved() {
    let utf16 = |text: &str, unit: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(unit).collect::<Vec<_>>();
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all(CLEAN.as_bytes()).unwrap();
    let texts = [
        CLEAN.into(),
        format!("\u{feff}{CLEAN}"),
        CLEAN.replace('\n', "\r\n"),
        CLEAN.replace('\n', "\r"),
        CLEAN.replace(',', "\t"),
        CLEAN.replace("2.5", "\"tensor(2.5, device='cuda:0')\"").replace("NaN", "np.float32(nan)"),
        CLEAN.replace(',', ";").replace('.', ","),
        format!("sep=;\n{}", CLEAN.replace(',', ";").replace('.', ",").replace("1000", "1.000")),
        format!("Loss at each step, run 3\n\n{}", CLEAN.replace('\n', "\n,,\n\n")),
        CLEAN.replace("step,loss,acc", " Global Step , LOSS ,\"Acc\""),
        CLEAN.replace("2.5", "\x1b[32m2.5\x1b[0m").replace("1000", "\"1,000\"").replace("NaN", "-nan(ind)"),
        CLEAN.replace("2.5", "\"2,5\"").replace("0.125", "\"0,125\"").replace("1.25", "\"1,25\"").replace("0.75", "\"0,75\""),
        CLEAN.replace("2,1.25,\n", "2,9,\n1000,8,7\nstep,loss\n2.0,1.25\nstep,loss,acc\n"),
        "# step  loss  acc\n1  2.5  0.125\n2  1.25  -\n1000  nan  7.5e-1\n".into(),
        "| step | loss | acc |\n|---|---|---|\n| 1 | 2.5 | 0.125 |\n| 2 | 1.25 | |\n| 1000 | nan | 0.75 |".into(),
        "tag,step,value\nloss,1,2.5\nacc,1,0.125\nloss,2,1.25\nloss,1000,nan\nacc,1000,0.75".into(),
        "A title\n{\"seed\": 3}\n{\"step\": 1, \"loss\": 2.5, \"acc\": 0.125, \"note\": \"NaN, {\"}\n\n\
         {\"step\": 2, \"loss\": 1.25, \"acc\": null}\n{\"acc\": \"0.75\", \"loss\": NaN, \"step\": 1e3}"
            .into(),
        r#"[{"_step": 1, "loss": 2.5, "acc": 0.125}, {"_step": 2, "loss": 1.25}, {"_step": 1000, "loss": "nan", "acc": 0.75}]"#.into(),
    ];
    let binary = [
        utf16(&format!("\u{feff}{CLEAN}"), u16::to_le_bytes),
        utf16(CLEAN, u16::to_be_bytes),
        [b"R\xe9sultats\n", CLEAN.as_bytes()].concat(),
        gzip.finish().unwrap(),
        zstd::encode_all(CLEAN.as_bytes(), 1).unwrap(),
    ];
    for bytes in texts.map(String::into_bytes).into_iter().chain(binary) {
        assert_eq!(brief(bytes.clone()), CLEAN_READ, "{}", String::from_utf8_lossy(&bytes));
    }
}

#[test]
fn an_ambiguous_file_is_refused_with_its_cause_and_line() {
    for (text, complaint) in [
        ("step,loss\n1,2,5\n", "line 2 has 3 cells"),
        ("title\n\nstep;loss\n1;2,5\n\n2;2.5\n", "line 4 has a decimal comma, and line 6 a decimal point"),
        ("step\tloss\n1\t1,234\n", "1,234 on line 2 may mark decimals or thousands"),
        ("step,loss,Loss\n1,2,3\n", "line 1 has Loss twice"),
        ("step,loss\n1,2\n2,oops\n", "line 3 has oops under loss"),
        ("step,loss\n1,2\n,3\n", "line 3 has a value of loss but no step"),
        ("step,loss\n1,2\n1.5,3\n", "line 3 has 1.5 where a step number belongs"),
        ("epoch,step,loss\n0,0,3\n0,1,2\n1,0,1\n", "at line 4 the steps start again"),
        ("{\"step\": 1, \"loss\": 2}\n{\"step\": 2, \"lo", "cut off in line 2"),
        ("{\"step\": 1, \"loss\": 2}\n{\"step\" 2}\n", "line 2 is malformed"),
        ("1 2.5\n2 2.5 3\n", "line 2 is not a step and a loss"),
        ("{\"type\":\"step\",\"step\":1,\"loss\":2,\"seal\":\"x\"}\n", "edited or damaged"),
        ("step,loss,acc\n1,oops,2\n", "line 2 has oops under loss"),
        ("step,loss\n", "holds no number"),
        ("time,loss\n1,2\n", "with a column named step"),
    ] {
        assert!(brief(text).contains(complaint), "{text}: {}", brief(text));
    }
}

#[test]
fn every_spelling_of_nan_and_infinity_is_read() {
    let value = |text| Reading::parse(text).map(|reading| reading.value);
    for text in "nan NaN NAN -nan +nan nan(0x7ff) -nan(ind) 1.#QNAN -1.#IND00 #NUM! .nan sNaN nan%".split(' ')
    {
        assert!(value(text).unwrap().is_nan(), "{text}");
    }
    for text in "inf +Inf Infinity 1.#INF .inf ∞ 1e999".split(' ') {
        assert_eq!(value(text), Some(f64::INFINITY), "{text}");
    }
    assert_eq!([value("−Infinity"), value("nano"), value("--1")], [Some(f64::NEG_INFINITY), None, None]);
}

#[test]
fn names_tell_results_from_timings_and_counters() {
    let all =
        |names: &str, kind| names.split(',').for_each(|name| assert_eq!(names::kind(name), kind, "{name}"));
    all(
        "lm loss,num-zeros,grad_norm,val_acc_epoch,time_loss,sentiment,train_mse_step,val_ms_ssim,batch_mse",
        Kind::Result,
    );
    all(
        "iteration-time,mem-allocated-bytes,eval_runtime,train_samples_per_second,tokens/s,_timestamp,stepTime,loss_time,it_s",
        Kind::Cost,
    );
    all("epoch,lr-AdamW,learning_rate", Kind::Bookkeeping);
    let loss = |names: &str| names::find_loss(names.split(','));
    assert_eq!(
        [loss("train_loss,eval_loss,loss"), loss("val/loss,loss-scale,ce_loss"), loss("g_loss,d_loss")],
        [Some(2), Some(2), None]
    );
}

#[test]
fn each_text_format_is_recognised_and_read() {
    let console = |host: &str, text: &str| {
        format!("\x1b[0m[2026-01-01 00:00:00,000 {host}:7\x1b[0m][x.py:1][INFO] {text}\n")
    };
    for (text, format, expected) in [
        ("1 8.5\n2 7.25\n".into(), Format::Torchtitan, "loss 1:8.5 2:7.25"),
        (
            r#"{"lm loss": {"start_step": 1, "values": {"1": "nan", "2": 3.5, "3": "nan"}},
                "old": {"start_step": 2, "step_interval": 5, "values": [1, 2]}}"#
                .into(),
            Format::Megatron,
            "lm loss 2:3.5 3:NaN; old 2:1 7:2",
        ),
        (
            r#"{"global_step": 9, "log_history": [{"loss": 2, "step": 5}, {"eval_loss": Infinity, "step": 5}]}"#.into(),
            Format::HuggingFace,
            "loss 5:2; eval_loss 5:inf",
        ),
        (
            "{\"b:x/m/deterministic_loss_rank0\": NaN, \"node\": \"a\"}\n{\"b:x/m/deterministic_loss_rank0\": 2, \"node\": \"b\"}".into(),
            Format::Superbench,
            "a; m/deterministic_loss mean:NaN | b; m/deterministic_loss mean:2",
        ),
        (
            r#"{"name": "m", "return_code": 0, "result": {"deterministic_loss": [2.5]}}"#.into(),
            Format::Superbench,
            "m/deterministic_loss mean:2.5",
        ),
        (
            console("a", "Loss at step 10: 4.5") + &console("b", "ActMean at step 10: nan"),
            Format::SuperbenchConsole,
            "a; loss 10:4.5 | b; actmean 10:NaN",
        ),
        (
            "-- Epoch 0 --\niteration,4\nlayer 2\nmax bw dW value: 1\n-- Epoch 1 --\niteration,0\nfc,fw activation,min,1,avg,2,max,-nan".into(),
            Format::Piranha,
            "layer 2 dw max 4:1; layer 2 fc fw activation min 5:1; layer 2 fc fw activation avg 5:2; layer 2 fc fw activation max 5:NaN",
        ),
        (
            "Step,a - loss,a - loss__MIN,b - loss,b - _step\n1,2,2,3,7\n".into(),
            Format::Table,
            "a; loss 1:2 | b; loss 1:3",
        ),
        ("step,rank,loss\n1,0,2\n1,1,3\n".into(), Format::Table, "loss[rank 0] 1:2; loss[rank 1] 1:3"),
    ] {
        let text: String = text;
        assert_eq!(brief(text.clone()), expected);
        assert_eq!(read(text).unwrap()[0].format, format);
    }
}

#[test]
fn tensorboard_events_are_read_only_while_their_checksums_hold() {
    let field = |tag: u8, bytes: &[u8]| [&[tag << 3 | 2, bytes.len() as u8], bytes].concat();
    let record = |step: u8, value: &[u8]| {
        let event =
            [&[2 << 3, step][..], &field(5, &field(1, &[&field(1, b"loss"), value].concat()))].concat();
        let length = (event.len() as u64).to_le_bytes();
        [&length[..], &tensorboard::checksum(&length), &event, &tensorboard::checksum(&event)].concat()
    };
    let simple = [&[2 << 3 | 5][..], &2.5f32.to_le_bytes()].concat();
    let tensor = field(8, &[&[1 << 3, 2][..], &field(4, &0.1f64.to_le_bytes())].concat());
    let mut events = [record(1, &simple), record(2, &tensor)].concat();
    assert_eq!(brief(events.clone()), "loss 1:2.5 2:0.1");
    assert!(read(&events[..events.len() - 1]).unwrap()[0].failure.as_ref().unwrap().contains("cut off"));
    let last = events.len() - 6;
    events[last] ^= 1;
    assert!(brief(events).contains("record 2 is damaged"));
}
