//! Each stated limit is refused under a cap on memory.

use std::io::Write;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD as BASE64;
use sha2::{Digest, Sha256};

use crate::harness::{Folder, answer};

const LOG: &str = include_str!("../data/format-1/log.jsonl");

#[track_caller]
fn refuse(folder: &Folder, complaint: &str) {
    answer(&mut folder.shell("ulimit -d 1500000; \"$SAMERUN\" check file --format json"))
        .assert_refused(complaint);
}

/// A good header, and then this line with a good seal.
fn after_header(body: &str) -> String {
    let header = LOG.split_once(",\"seal\"").unwrap().0;
    let mut previous = [0; 32];
    let seal = |body: &str| {
        previous = Sha256::new().chain_update(previous).chain_update(body).finalize().into();
        format!("{body},\"seal\":\"{}\"}}\n", BASE64.encode(previous))
    };
    [header, body].map(seal).concat()
}

#[test]
fn an_endless_line_is_refused() {
    let folder = Folder::new();
    let header = LOG.split_inclusive('\n').next().unwrap();
    let table = "step,loss\n".repeat(9);
    for (start, complaint) in
        [(&header[..20], "limit of 16 MiB"), (header, "limit of 256 MiB"), (&table, "limit of 256 MiB")]
    {
        folder.write("file", start);
        std::fs::File::options().append(true).open(folder.path("file")).unwrap().set_len(1 << 40).unwrap();
        refuse(&folder, complaint);
    }
}

#[test]
fn too_many_or_too_deep_items_are_refused() {
    let folder = Folder::new();
    let layout = |tensors: usize, shape: &str| {
        let tensor = format!(r#"["a","init","buffer",null,"g","bool",[{shape}]]"#);
        after_header(&format!(
            r#"{{"type":"layout","id":0,"settings":[],"metrics":[],"tensors":[{}]"#,
            vec![tensor; tensors].join(",")
        ))
    };
    let columns: String = (0..1 << 17).map(|column| format!(",\"m{column}\":1")).collect();
    for (content, complaint) in [
        (layout((1 << 20) + 1, ""), "the limit is 1048576"),
        (layout(1, &("1,".repeat(64) + "1")), "65 dimensions"),
        (layout(1, &"1,".repeat(1 << 24)), "more items than the limit"),
        (format!("{{\"step\": {}", "[".repeat(1 << 20)), "nested deeper than the limit"),
        (format!("{{\"step\": [{}", "1,".repeat(1 << 23)), "more items than the limit"),
        (format!("{{\"step\": 1{columns}}}"), "more metrics than the limit"),
    ] {
        folder.write("file", content);
        refuse(&folder, complaint);
    }
}

#[test]
fn a_file_that_expands_without_end_is_refused() {
    let folder = Folder::new();
    let rows = format!("{:255}\n", "1,2").repeat(1 << 12);
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::best());
    gzip.write_all(rows.as_bytes()).unwrap();
    for frame in [gzip.finish().unwrap(), zstd::encode_all(rows.as_bytes(), 1).unwrap()] {
        folder.write("file", frame.repeat(10_000));
        refuse(&folder, "expands beyond the limit");
    }
}
