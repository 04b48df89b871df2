//! Parses a step's line. Nine tenths of it are base64 and metrics, which the JSON parser need not scan.

use std::sync::LazyLock;

use anyhow::Result;
use memchr::memmem::Finder;
use memchr::{memchr, memchr_iter};

use super::wire::{StepLine, Text};

static METRICS: LazyLock<Finder> = LazyLock::new(|| Finder::new(",\"metrics\":["));
const TAGS: &str = "],\"tags\":\"";
const NORMS: &str = ",\"norms\":\"";
const ROLES: &str = "\",\"roles\":[";

/// With `skips_metrics`, the list of metrics may come back empty. `scratch` is overwritten.
pub fn parse<'a>(text: &'a str, skips_metrics: bool, scratch: &'a mut String) -> Result<StepLine<'a>> {
    if let Some(parts) = Parts::of(text) {
        scratch.clear();
        scratch.extend([parts.head, if skips_metrics { "" } else { parts.metrics }, TAGS, ROLES]);
        let norms =
            parts.tail.split_once(NORMS).and_then(|(before, rest)| Some((before, rest.split_once('"')?)));
        match norms {
            Some((before, (_, after))) => scratch.extend([before, NORMS, "\"", after]),
            None => scratch.push_str(parts.tail),
        }
        // The parts may have been those of a field that a later version added.
        if let Ok(line) = serde_json::from_str::<StepLine>(scratch)
            && line.tags.0.is_empty()
            && line.roles.is_empty()
            && line.norms.as_ref().map(|norms| norms.0.len()) == norms.map(|_| 0)
        {
            let norms = norms.map(|(_, (text, _))| Text(text.into()));
            return Ok(StepLine { tags: Text(parts.tags.into()), roles: parts.roles, norms, ..line });
        }
    }
    Ok(serde_json::from_str(text)?)
}

struct Parts<'a> {
    head: &'a str,
    metrics: &'a str,
    tags: &'a str,
    roles: Vec<Text<'a>>,
    tail: &'a str,
}

impl<'a> Parts<'a> {
    /// `None` unless the line is spelled as samerun writes it.
    fn of(text: &'a str) -> Option<Self> {
        let split = |text: &'a str, end: u8| text.split_at_checked(memchr(end, text.as_bytes())?);
        let (head, rest) = text.split_at_checked(METRICS.find(text.as_bytes())? + METRICS.needle().len())?;
        let (metrics, rest) = split(rest, b']')?;
        if memchr(b'\\', rest.as_bytes()).is_some() {
            return None;
        }
        let (tags, rest) = split(rest.strip_prefix(TAGS)?, b'"')?;
        let (mut listed, tail) = split(rest.strip_prefix(ROLES)?, b']')?;
        let mut roles = Vec::with_capacity(memchr_iter(b',', listed.as_bytes()).count() + 1);
        loop {
            let (role, rest) = split(listed.strip_prefix('"')?, b'"')?;
            roles.push(Text(role.into()));
            match rest {
                "\"" => return Some(Self { head, metrics, tags, roles, tail }),
                _ => listed = rest.strip_prefix("\",")?,
            }
        }
    }
}
