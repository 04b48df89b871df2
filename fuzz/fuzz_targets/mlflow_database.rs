//! Changes bytes of a real store, since a fuzzer would not find a schema by itself.
#![no_main]

use std::io::Read;
use std::sync::LazyLock;

static STORE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let (packed, mut store) = (include_bytes!("../../tests/data/trackers/mlflow.db.gz"), Vec::new());
    flate2::read::GzDecoder::new(&packed[..]).read_to_end(&mut store).unwrap();
    store
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut store = STORE.clone();
    for &[low, middle, high, byte] in bytes.as_chunks().0 {
        store[u32::from_le_bytes([low, middle, high, 0]) as usize % STORE.len()] = byte;
    }
    samerun_fuzz::foreign_log(&store);
});
