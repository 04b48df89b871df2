//! The values of a checkpoint that are neither tensors nor numbers.

use std::fmt;

use sha2::{Digest, Sha256};

/// A longer text is shown by its start.
const LONGEST_SHOWN: usize = 60;

/// A value that is either the same or not. It prints as Python would write it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Literal {
    None,
    Text(String),
    Bytes(Vec<u8>),
    /// A whole number that a float64 cannot hold, in little-endian two's complement.
    Integer(Vec<u8>),
    /// A class, a function or a dtype.
    Name(String),
}

impl fmt::Display for Literal {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        // The digest tells apart two long values that start alike.
        let digest = |bytes: &[u8]| {
            Sha256::digest(bytes)[..4].iter().map(|byte| format!("{byte:02x}")).collect::<String>()
        };
        match self {
            Self::None => formatter.write_str("None"),
            Self::Name(name) => formatter.write_str(name),
            Self::Text(text) if text.chars().count() <= LONGEST_SHOWN => write!(formatter, "'{text}'"),
            Self::Text(text) => {
                write!(formatter, "'{text:.LONGEST_SHOWN$}…' (SHA-256 {}…)", digest(text.as_bytes()))
            }
            Self::Bytes(bytes) => write!(formatter, "{} bytes (SHA-256 {}…)", bytes.len(), digest(bytes)),
            Self::Integer(bytes) => match as_i128(bytes) {
                Some(number) => number.fmt(formatter),
                None => write!(formatter, "a number of {} bytes (SHA-256 {}…)", bytes.len(), digest(bytes)),
            },
        }
    }
}

/// Reads a little-endian two's complement number, if it fits.
pub(super) fn as_i128(bytes: &[u8]) -> Option<i128> {
    let sign = if bytes.last().is_some_and(|&top| top >= 0x80) { -1 } else { 0 };
    (bytes.len() <= size_of::<i128>())
        .then(|| bytes.iter().rfold(sign, |number, &byte| number << 8 | i128::from(byte)))
}
