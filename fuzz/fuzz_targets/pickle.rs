//! Puts the bytes into an archive with good checksums, as the pickle of `torch.save`.
#![no_main]

use std::io::{Cursor, Write};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut archive = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for (name, content) in [("a/data.pkl", bytes), ("a/data/0", &[0x7f; 96]), ("a/data/1", &[0xff; 8])] {
        archive.start_file(name, zip::write::SimpleFileOptions::default()).unwrap();
        archive.write_all(content).unwrap();
    }
    samerun_fuzz::checkpoint(archive.finish().unwrap().get_ref());
});
