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

/// Reads and [decodes](decode) a whole file.
pub fn read(path: &std::path::Path) -> Result<String> {
    let bytes = std::fs::read(path).map_err(anyhow::Error::from);
    anyhow::Context::with_context(bytes.and_then(|bytes| decode(&bytes)), || {
        format!("cannot read {}", path.display())
    })
}

/// `; did you mean …?` if one of `known` is close to `name`, else nothing.
pub fn suggestion<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let known: Vec<_> = known.into_iter().collect();
    let closest = similar::get_close_matches(name, &known, 1, 0.6);
    closest.first().map(|closest| format!("; did you mean {closest}?")).unwrap_or_default()
}
