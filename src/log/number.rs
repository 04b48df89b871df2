//! Floating-point numbers in JSON, which has no spelling of its own for NaN and the infinities.

use std::fmt;

use serde::de::{self, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// A JSON number, or one of the strings `NaN`, `Infinity` and `-Infinity`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Number(pub f64);

/// Every whole number below this is exact in a float64.
const EXACT_INTEGERS: f64 = (1u64 << 53) as f64;

impl Number {
    fn as_integer(self) -> Option<i64> {
        let integer = self.0 as i64;
        (self.0.abs() < EXACT_INTEGERS && (integer as f64).to_bits() == self.0.to_bits()).then_some(integer)
    }

    /// Six significant digits, which is all that a metric needs. Whole numbers stay exact.
    pub fn rounded(value: f64) -> Self {
        if Self(value).as_integer().is_some() {
            return Self(value);
        }
        Self(format!("{value:.5e}").parse().unwrap_or(value))
    }

    fn spelled_out(self) -> Option<&'static str> {
        match self.0 {
            f64::INFINITY => Some("Infinity"),
            f64::NEG_INFINITY => Some("-Infinity"),
            value => value.is_nan().then_some("NaN"),
        }
    }
}

/// With a precision, that many significant digits at most; without, every digit that matters.
impl fmt::Display for Number {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        if let Some(word) = self.spelled_out() {
            return formatter.write_str(word);
        }
        let value = match formatter.precision() {
            Some(digits) => format!("{:.*e}", digits.saturating_sub(1), self.0).parse().unwrap_or(self.0),
            None => self.0,
        };
        if value == 0.0 || (1e-4..1e7).contains(&value.abs()) {
            write!(formatter, "{value}")
        } else {
            write!(formatter, "{value:e}")
        }
    }
}

impl Serialize for Number {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match (self.spelled_out(), self.as_integer()) {
            (Some(word), _) => serializer.serialize_str(word),
            (_, Some(integer)) => serializer.serialize_i64(integer),
            _ => serializer.serialize_f64(self.0),
        }
    }
}

impl<'de> Deserialize<'de> for Number {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(NumberVisitor).map(Self)
    }
}

struct NumberVisitor;

impl Visitor<'_> for NumberVisitor {
    type Value = f64;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a number, NaN, Infinity or -Infinity")
    }

    fn visit_f64<E>(self, value: f64) -> Result<f64, E> {
        Ok(value)
    }

    fn visit_i64<E>(self, value: i64) -> Result<f64, E> {
        Ok(value as f64)
    }

    fn visit_u64<E>(self, value: u64) -> Result<f64, E> {
        Ok(value as f64)
    }

    fn visit_str<E: de::Error>(self, word: &str) -> Result<f64, E> {
        match word {
            "NaN" => Ok(f64::NAN),
            "Infinity" => Ok(f64::INFINITY),
            "-Infinity" => Ok(f64::NEG_INFINITY),
            _ => Err(E::invalid_value(de::Unexpected::Str(word), &self)),
        }
    }
}
