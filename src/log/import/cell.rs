//! Numbers as tools print them, and how precise that is.

use anyhow::{Context, Result};
use sha2::{Digest, Sha256};

const BLANKS: [&str; 8] = ["", "-", "--", "null", "none", "na", "n/a", "#n/a"];
/// Every whole number up to this is exact in a float64.
const LAST_STEP: f64 = (1u64 << 53) as f64;

/// The finest that a series was written with.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Precision {
    /// Places after the point.
    pub decimals: i32,
    /// Significant ones.
    pub digits: i32,
    /// Stored as a binary float32.
    pub is_float32: bool,
}

impl Precision {
    const FULL: Self = Self { decimals: 400, digits: 17, is_float32: false };
    const NONE: Self = Self { decimals: 0, digits: 0, is_float32: false };

    pub(super) fn finer(self, other: Self) -> Self {
        Self {
            decimals: self.decimals.max(other.decimals),
            digits: self.digits.max(other.digits),
            is_float32: self.is_float32 && other.is_float32,
        }
    }

    /// The worth of the last printed digit of `value`, whether the format fixed the decimals or the digits.
    pub fn quantum(self, value: f64) -> f64 {
        let by_digits = value.abs().log10().floor() + 1.0 - f64::from(self.digits);
        10f64.powf(by_digits.max(-f64::from(self.decimals)))
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Reading {
    pub value: f64,
    pub precision: Precision,
    /// Of a whole number: how far it is above `value`, which a hash can be.
    pub excess: Option<i32>,
}

impl Reading {
    pub fn float64(value: f64) -> Self {
        Self { value, precision: Precision::FULL, excess: None }
    }

    pub fn float32(value: f32) -> Self {
        Self {
            value: value.into(),
            precision: Precision { is_float32: true, ..Precision::FULL },
            excess: None,
        }
    }

    /// For a format that prints every digit, so that `2.5` is exactly that.
    pub fn unrounded(self) -> Self {
        Self { precision: Precision::FULL, ..self }
    }

    /// A number that stands for the text of a hash. It is whole, and too large to be taken for another.
    pub fn of_hash(text: &str) -> Self {
        let digest = Sha256::digest(text.trim().to_lowercase());
        let whole = digest.iter().take(8).fold(0, |whole: u64, &byte| whole << 8 | u64::from(byte)) | 1 << 63;
        Self::parse(&whole.to_string()).unwrap_or(Self::float64(f64::NAN))
    }

    /// `None` for text.
    pub fn parse(text: &str) -> Option<Self> {
        let text = unwrapped(text.trim()).trim_end_matches('%');
        let (sign, text) = match text.strip_prefix(['-', '\u{2212}']) {
            Some(rest) => (-1.0, rest),
            None => (1.0, text.strip_prefix('+').unwrap_or(text)),
        };
        let is_numeral = text.starts_with(|first: char| first.is_ascii_digit() || first == '.');
        let Some(value) = text.parse::<f64>().ok().filter(|_| is_numeral) else {
            return Some(Self { value: sign * non_finite(text)?, precision: Precision::NONE, excess: None });
        };
        let (mantissa, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
        let exponent = exponent.parse::<i16>().unwrap_or(0);
        let count = |count: usize| count.min(400) as i32;
        let decimals = count(mantissa.split_once('.').map_or(0, |(_, fraction)| fraction.len()));
        let digits = mantissa.trim_start_matches(['0', '.']).bytes().filter(u8::is_ascii_digit).count();
        let precision =
            Precision { decimals: decimals - i32::from(exponent), digits: count(digits), is_float32: false };
        let excess =
            text.parse::<u64>().ok().map(|whole| (i128::from(whole) - value as i128) as i32 * sign as i32);
        Some(Self { value: sign * value, precision, excess })
    }

    pub fn require(text: &str, line: usize) -> Result<Self> {
        Self::parse(text)
            .with_context(|| format!("line {line} has {text:.40} where a number belongs; mend that line"))
    }
}

/// The number in `tensor(2.5, device='cuda:0')` and the like.
fn unwrapped(text: &str) -> &str {
    let call = text.strip_suffix(')').and_then(|text| text.split_once('('));
    let call = call.filter(|(name, _)| is_wrapper(name));
    let number = call.and_then(|(_, arguments)| arguments.split(',').next()).unwrap_or(text).trim();
    // Of a list of several numbers, the first has no closing bracket.
    let inner = number.trim_start_matches('[').trim_end_matches(']');
    if call.is_some() && number.starts_with('[') == number.ends_with(']') { inner } else { number }
}

/// Whether a library prints its numbers inside a call of this name.
pub fn is_wrapper(name: &str) -> bool {
    ["tensor", "array", "Array", "DeviceArray", "Tensor", "tf.Tensor"].contains(&name)
        || name.starts_with("np.")
}

/// The spellings of C, Python, JavaScript, YAML, Windows and spreadsheets.
fn non_finite(text: &str) -> Option<f64> {
    let word = text.to_lowercase();
    let word = word.strip_suffix(')').and_then(|word| word.split_once('(')).map_or(&*word, |(word, _)| word);
    match word.trim_start_matches("1.#").trim_start_matches('.').trim_end_matches('0') {
        "nan" | "qnan" | "snan" | "nanq" | "ind" | "#num!" | "#div/0!" => Some(f64::NAN),
        "inf" | "infinity" | "∞" => Some(f64::INFINITY),
        _ => None,
    }
}

pub fn is_blank(text: &str) -> bool {
    BLANKS.iter().any(|blank| text.trim().eq_ignore_ascii_case(blank))
}

/// Spreadsheets and pandas write steps as `3.0` and `1e3`.
pub fn step(text: &str) -> Option<u64> {
    let value = Reading::parse(text)?.value;
    is_step(value).then_some(value as u64)
}

pub fn is_step(value: f64) -> bool {
    value.fract() == 0.0 && (0.0..=LAST_STEP).contains(&value)
}

pub fn require_step(text: &str, line: usize) -> Result<u64> {
    step(text).with_context(|| {
        let remedy = if Reading::parse(text).is_some() {
            "add a step column of whole numbers"
        } else {
            "mend or remove that line"
        };
        format!("line {line} has {text:.40} where a step number belongs; {remedy}")
    })
}
