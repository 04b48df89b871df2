//! Frames what lies between tildes as records with good checksums.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let checksum =
        |bytes: &[u8]| crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes();
    let mut records = Vec::new();
    for event in bytes.split(|&byte| byte == b'~') {
        let length = (event.len() as u64).to_le_bytes();
        records.extend([&length[..], &checksum(&length), event, &checksum(event)].concat());
    }
    samerun_fuzz::foreign_log(&records);
});
