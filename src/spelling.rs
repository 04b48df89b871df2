//! Helps with a name that was mistyped.

use std::fmt;

/// The known name that is closest to a mistyped one. It prints as the end of an error, or as nothing.
#[derive(Debug)]
pub struct Suggestion(Option<String>);

impl Suggestion {
    pub fn new<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> Self {
        let known: Vec<_> = known.into_iter().collect();
        Self(similar::get_close_matches(name, &known, 1, 0.6).first().map(|&closest| closest.into()))
    }
}

impl fmt::Display for Suggestion {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match &self.0 {
            Some(closest) => write!(formatter, "; did you mean {closest}?"),
            None => Ok(()),
        }
    }
}
