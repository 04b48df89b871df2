//! Reads text as people save it.

use anyhow::{Result, bail, ensure};

/// UTF-8, or UTF-16 with a byte-order mark, without the mark and with `\n` for every line end.
pub fn decode(bytes: &[u8]) -> Result<String> {
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        let (units, rest) = bytes.as_chunks();
        match String::from_utf16(&units.iter().copied().map(unit).collect::<Vec<_>>()) {
            Ok(text) if rest.is_empty() => Ok(text),
            _ => bail!("it starts as UTF-16 but is not; save it as UTF-8"),
        }
    };
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes)?,
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes)?,
        _ => match std::str::from_utf8(bytes) {
            Ok(text) => text.trim_start_matches('\u{feff}').to_owned(),
            Err(error) => {
                let line = 1 + memchr::memchr_iter(b'\n', &bytes[..error.valid_up_to()]).count();
                bail!("line {line} is not UTF-8 text; save the file as UTF-8");
            }
        },
    };
    ensure!(
        !text.contains('\0'),
        "it holds NUL bytes, so it is binary or UTF-16 without a mark; save it as UTF-8"
    );
    Ok(if text.contains('\r') { text.replace("\r\n", "\n").replace('\r', "\n") } else { text })
}

/// Whether a file that starts so is neither UTF-16 nor text of single bytes.
pub fn is_binary(start: &[u8]) -> bool {
    start.contains(&0) && utf16_mark(start).is_none()
}

/// The byte-order mark that UTF-16 has, or lacks though its first characters are ASCII.
pub fn utf16_mark(start: &[u8]) -> Option<[u8; 2]> {
    match *start {
        [0xff, 0xfe, ..] | [1..128, 0, 1..128, 0, 1..128, 0, ..] => Some([0xff, 0xfe]),
        [0xfe, 0xff, ..] | [0, 1..128, 0, 1..128, 0, 1..128, ..] => Some([0xfe, 0xff]),
        _ => None,
    }
}

/// Also takes UTF-16 without a mark, and what Excel saves in a Western code page.
pub fn decode_leniently(bytes: &[u8]) -> Result<String> {
    match utf16_mark(bytes) {
        Some(mark) if !bytes.starts_with(&mark) => decode(&[&mark, bytes].concat()),
        None if std::str::from_utf8(bytes).is_err() => {
            let mut text = String::new();
            for chunk in bytes.utf8_chunks() {
                text.extend(chunk.valid().chars().chain(chunk.invalid().iter().copied().map(char::from)));
            }
            decode(text.as_bytes())
        }
        _ => decode(bytes),
    }
}

/// Reads and [decodes](decode) a whole file.
pub fn read(path: &std::path::Path) -> Result<String> {
    let bytes = std::fs::read(path).map_err(anyhow::Error::from);
    anyhow::Context::with_context(bytes.and_then(|bytes| decode(&bytes)), || {
        format!("cannot read {}", path.display())
    })
}

/// The first few of these names, each once, and how many more there are.
pub fn listing(mut names: Vec<&str>) -> String {
    const MOST_LISTED: usize = 6;
    let mut seen = std::collections::HashSet::new();
    names.retain(|name| seen.insert(*name));
    match names.split_at_checked(MOST_LISTED) {
        Some((first, rest @ [_, ..])) => format!("{} and {} more", first.join(", "), rest.len()),
        _ => names.join(", "),
    }
}

/// `; did you mean …?` if one of `known` is close to `name`, else nothing.
pub fn suggestion<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let known: Vec<_> = known.into_iter().collect();
    let closest = similar::get_close_matches(name, &known, 1, 0.6);
    closest.first().map(|closest| format!("; did you mean {closest}?")).unwrap_or_default()
}
