//! The patterns with which users pick tensors by name.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Error, Result, ensure};
use regex::Regex;

/// A name in which `*` stands for any text. It also covers what lies under it: `head` matches
/// `head.weight.grad`.
#[derive(Clone, Debug)]
pub struct Pattern {
    text: String,
    regex: Regex,
}

impl Pattern {
    /// The phase that a pattern like `phase:forward` names.
    pub fn phase(&self) -> Option<&str> {
        self.text.strip_prefix("phase:")
    }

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

/// `OLD=NEW`: what lies under one name lies under another. Each `*` of `NEW` is the text of that `*` of `OLD`.
#[derive(Clone, Debug)]
pub struct Rename {
    text: String,
    old: Regex,
    new: Vec<String>,
}

impl Rename {
    /// `None` for a name that is not under `OLD`.
    pub fn apply(&self, name: &str) -> Option<String> {
        let captures = self.old.captures(name)?;
        let texts: Vec<_> =
            captures.iter().skip(1).map(|text| text.map_or("", |text| text.as_str())).collect();
        Some(self.new.iter().zip(texts).flat_map(|(piece, text)| [piece.as_str(), text]).collect())
    }
}

impl FromStr for Rename {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let sides = text.split_once('=').filter(|(old, new)| !old.is_empty() && !new.is_empty());
        let (old, new) =
            sides.context("write the reference's name and the run's, as in 'h.*.ln_1=blocks.*.norm1'")?;
        ensure!(old.matches('*').count() == new.matches('*').count(), "both names need the same number of *");
        let pieces: Vec<_> = old.split('*').map(regex::escape).collect();
        Ok(Self {
            text: text.into(),
            old: Regex::new(&format!(r"(?s)^{}($|[.#\[].*)", pieces.join("(.*?)")))?,
            new: new.split('*').map(String::from).collect(),
        })
    }
}

impl fmt::Display for Rename {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.text)
    }
}
