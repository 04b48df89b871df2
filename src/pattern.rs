//! The patterns with which users pick tensors by name.

use std::fmt;
use std::str::FromStr;

use anyhow::{Error, Result, ensure};
use regex::Regex;

/// A name in which `*` stands for any text. It also covers what lies under it: `head` matches
/// `head.weight.grad`.
#[derive(Clone, Debug)]
pub struct Pattern {
    text: String,
    regex: Regex,
}

impl Pattern {
    /// Whether the pattern covers `name`.
    pub fn matches(&self, name: &str) -> bool {
        self.regex.is_match(name)
    }
}

impl FromStr for Pattern {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        ensure!(!text.is_empty(), "a pattern cannot be empty");
        let pieces: Vec<_> = text.split('*').map(regex::escape).collect();
        Ok(Self { text: text.into(), regex: Regex::new(&format!(r"(?s)^{}($|[.#\[])", pieces.join(".*")))? })
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.text)
    }
}
