//! JSON and JSON Lines as Python writes them, with a bare `NaN`.

use std::sync::LazyLock;

use anyhow::{Result, anyhow, bail, ensure};
use jiter::{Jiter, JiterErrorType, JiterResult, JsonErrorType, Peek};
use regex::Regex;
use serde_json::Value;

use super::rows::Rows;
use super::{Format, Hints, MOST_TITLE_LINES, Scalars, hugging_face, megatron, regex, superbench};
use crate::log::Settings;

const DEEPEST: usize = 64;
const MOST_ITEMS: usize = 1 << 22;

static START: LazyLock<Regex> = LazyLock::new(|| regex(r#"(?m)^[ \t]*(\[\s*)?\{\s*""#));
/// A line that no JSON text has, unless it is damaged.
static OTHER_LINE: LazyLock<Regex> = LazyLock::new(|| {
    regex(
        r#"(?m)^[\[\]{}, \t]*([-+.\d][-+.,eE\d \t\[\]{}]*[^-+.,eE\d\s\[\]{}"]|[^-+.,\d\s\[\]{}"tfnNI]|t[^r]|f[^a]|n[^u]|N[^a]|I[^n])"#,
    )
});

/// An object, and the line or the entry at which it stands.
pub type Record = Result<(usize, Settings)>;

/// Whether all but a title is JSON.
pub fn recognises(text: &str) -> bool {
    let start = START.find(text).map(|found| text.split_at(found.start()));
    start.is_some_and(|(title, rest)| {
        title.matches('\n').count() < MOST_TITLE_LINES && !OTHER_LINE.is_match(rest)
    })
}

pub fn read(text: &str, hints: &Hints) -> Result<Option<Vec<Scalars>>> {
    let Some(start) = START.find(text).map(|found| found.start()) else { return Ok(None) };
    let title_lines = text[..start].matches('\n').count();
    if title_lines >= MOST_TITLE_LINES {
        return Ok(None);
    }
    check_size(&text[start..])?;
    let mut values = values(text, start);
    let Some((_, first)) = values.next().transpose()? else { return Ok(None) };
    let is_alone = values.next().transpose()?.is_none();
    match first {
        Value::Object(object) if is_alone && megatron::recognises(&object) => {
            megatron::read(&object).map(Some)
        }
        Value::Object(object) if is_alone && hugging_face::recognises(&object) => {
            hugging_face::read(object).map(Some)
        }
        Value::Array(items) if is_alone => read_records(|| entries(&items), "entry", hints),
        _ => read_records(|| self::values(text, start).map(|value| as_object(value?, "line")), "line", hints),
    }
}

/// A parsed value takes a hundred times the room of `0,`.
fn check_size(text: &str) -> Result<()> {
    let (mut depth, mut items, mut is_in_string) = (0usize, 0, false);
    let mut bytes = text.bytes();
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => _ = bytes.next(),
            b'"' => is_in_string = !is_in_string,
            _ if is_in_string => {}
            b'{' | b'[' => (depth, items) = (depth + 1, if depth == 0 { 0 } else { items + 1 }),
            b'}' | b']' => depth = depth.saturating_sub(1),
            b',' => items += 1,
            _ => {}
        }
        ensure!(depth <= DEEPEST, "its JSON is nested deeper than the limit of {DEEPEST}");
        ensure!(
            items <= MOST_ITEMS,
            "one JSON value has more items than the limit of {MOST_ITEMS}; save it as JSON Lines"
        );
    }
    Ok(())
}

fn read_records<Records: Iterator<Item = Record>>(
    records: impl Fn() -> Records,
    unit: &'static str,
    hints: &Hints,
) -> Result<Option<Vec<Scalars>>> {
    if records().take(MOST_TITLE_LINES).flatten().any(|(_, record)| superbench::recognises(&record)) {
        return superbench::read(records()).map(Some);
    }
    let mut best: Option<(usize, String)> = None;
    for record in records().take(MOST_TITLE_LINES) {
        let (_, record) = record?;
        let ranked =
            flatten(&record).into_iter().filter_map(|(name, _)| Some((hints.step_rank(&name)?, name)));
        best = ranked.chain(best).min();
    }
    best.map(|(_, step)| read_rows(records(), Rows::new(Format::Table, &step, unit))).transpose()
}

pub fn read_rows(records: impl Iterator<Item = Record>, mut rows: Rows) -> Result<Vec<Scalars>> {
    for record in records {
        let (number, record) = record?;
        let cells = flatten(&record);
        rows.add(number, &cells.iter().map(|(name, text)| (name.as_str(), *text)).collect::<Vec<_>>())?;
    }
    rows.finish()
}

pub fn entries(items: &[Value]) -> impl Iterator<Item = Record> {
    (1..).zip(items.iter().cloned()).map(|entry| as_object(entry, "entry"))
}

fn as_object((number, value): (usize, Value), unit: &str) -> Record {
    match value {
        Value::Object(object) => Ok((number, object)),
        _ => bail!("{unit} {number} is no JSON object; mend or remove it"),
    }
}

/// Each value from `start` on, with the line on which it ends.
fn values(text: &str, start: usize) -> impl Iterator<Item = Result<(usize, Value)>> {
    let bytes = text.as_bytes();
    let mut parser = Jiter::new(&bytes[start..]).with_allow_inf_nan();
    let (mut line, mut counted) = (1, 0);
    std::iter::from_fn(move || {
        let value = parser.peek().ok().map(|first| value(&mut parser, first))?;
        let end = start + value.as_ref().map_or_else(|error| error.index, |_| parser.current_index());
        let end = end.clamp(counted, bytes.len());
        line += memchr::memchr_iter(b'\n', &bytes[counted..end]).count();
        counted = end;
        Some(value.map(|value| (line, value)).map_err(|error| match error.error_type {
            JiterErrorType::JsonError(
                JsonErrorType::EofWhileParsingList
                | JsonErrorType::EofWhileParsingObject
                | JsonErrorType::EofWhileParsingString
                | JsonErrorType::EofWhileParsingValue,
            ) => anyhow!("it is cut off in line {line}; copy it again, or remove the unfinished line"),
            cause => anyhow!("line {line} is malformed JSON ({cause}); mend that line"),
        }))
    })
}

/// Numbers and words become strings, so that they keep the digits that they were printed with.
fn value(parser: &mut Jiter, first: Peek) -> JiterResult<Value> {
    Ok(match first {
        Peek::String => parser.known_str()?.into(),
        Peek::Array => {
            let (mut items, mut next) = (Vec::new(), parser.known_array()?);
            while let Some(first) = next {
                items.push(value(parser, first)?);
                next = parser.array_step()?;
            }
            items.into()
        }
        Peek::Object => {
            let (mut object, mut next) = (Settings::new(), parser.known_object()?.map(String::from));
            while let Some(key) = next {
                let first = parser.peek()?;
                object.insert(key, value(parser, first)?);
                next = parser.next_key()?.map(String::from);
            }
            object.into()
        }
        _ => {
            let start = parser.current_index();
            parser.known_skip(first)?;
            String::from_utf8_lossy(parser.slice_to_current(start)).into()
        }
    })
}

/// Every leaf under a name such as `train.loss` or `norms[2]`.
fn flatten(object: &Settings) -> Vec<(String, &str)> {
    fn descend<'a>(name: String, value: &'a Value, leaves: &mut Vec<(String, &'a str)>) {
        // Each leaf repeats its path, so a long one would multiply the file's size.
        let stem = &name[..name.floor_char_boundary(256)];
        match value {
            Value::Object(inner) => {
                inner.iter().for_each(|(key, value)| descend(format!("{stem}.{key}"), value, leaves))
            }
            Value::Array(items) => {
                (0..).zip(items).for_each(|(index, item)| descend(format!("{stem}[{index}]"), item, leaves))
            }
            leaf => leaves.push((name, leaf.as_str().unwrap_or_default())),
        }
    }
    let mut leaves = Vec::new();
    object.iter().for_each(|(name, value)| descend(name.trim().into(), value, &mut leaves));
    leaves
}

/// Every leaf of one JSON value that is called `name`.
pub fn leaves(name: String, text: &str) -> Result<Vec<(String, String)>> {
    if !text.trim_start().starts_with(['{', '[', '"']) {
        return Ok(vec![(name, text.trim().into())]);
    }
    check_size(text)?;
    let parsed = values(text, 0).next().and_then(Result::ok);
    let (_, value) = parsed.ok_or_else(|| anyhow!("{name} is malformed JSON; copy the file again"))?;
    let object = Settings::from_iter([(name, value)]);
    Ok(flatten(&object).into_iter().map(|(name, text)| (name, text.into())).collect())
}

/// A setting as one value, whether the file has `4` or `4.0`, and `true` or `True`.
pub fn setting(text: &str) -> Value {
    if let Ok(flag) = text.to_ascii_lowercase().parse::<bool>() {
        return flag.into();
    }
    text.parse().map_or_else(|_| text.into(), |number| serde_json::json!(crate::log::Number(number)))
}
