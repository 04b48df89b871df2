//! Frames what lies between tildes as fragments with good checksums. The first byte of each is its kind.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut file = b":W&B\xe1\xbe\0".to_vec();
    for fragment in bytes.split(|&byte| byte == b'~').filter(|fragment| !fragment.is_empty()) {
        file.extend(crc32fast::hash(fragment).to_le_bytes());
        file.extend(((fragment.len() - 1) as u16).to_le_bytes());
        file.extend(fragment);
    }
    samerun_fuzz::foreign_log(&file);
});
