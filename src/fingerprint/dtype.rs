//! Element types, and how their bits read as numbers.

use half::{bf16, f16};
use serde::{Deserialize, Serialize};

/// A tensor's element type. Logs and [`Display`](std::fmt::Display) use PyTorch's names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Dtype {
    Bool,
    Uint8,
    Int8,
    Uint16,
    Int16,
    Uint32,
    Int32,
    Uint64,
    Int64,
    Float8E4m3fn,
    Float8E4m3fnuz,
    Float8E5m2,
    Float8E5m2fnuz,
    Float8E8m0fnu,
    Float16,
    Bfloat16,
    Float32,
    Float64,
    Complex32,
    Complex64,
    Complex128,
}

impl Dtype {
    /// The size of one element in bytes.
    pub fn size(self) -> usize {
        use Dtype::*;
        match self {
            Bool | Uint8 | Int8 | Float8E4m3fn | Float8E4m3fnuz | Float8E5m2 | Float8E5m2fnuz
            | Float8E8m0fnu => 1,
            Uint16 | Int16 | Float16 | Bfloat16 => 2,
            Uint32 | Int32 | Float32 | Complex32 => 4,
            Uint64 | Int64 | Float64 | Complex64 => 8,
            Complex128 => 16,
        }
    }

    /// The type of one value: a complex element counts as two real values.
    pub(crate) fn real(self) -> Self {
        match self {
            Self::Complex32 => Self::Float16,
            Self::Complex64 => Self::Float32,
            Self::Complex128 => Self::Float64,
            real => real,
        }
    }

    /// The gap between 1 and the next number, for floating-point types.
    pub(crate) fn epsilon(self) -> Option<f64> {
        let mantissa_bits = match self.real() {
            Self::Float8E8m0fnu => 0,
            Self::Float8E5m2 | Self::Float8E5m2fnuz => 2,
            Self::Float8E4m3fn | Self::Float8E4m3fnuz => 3,
            Self::Bfloat16 => 7,
            Self::Float16 => 10,
            Self::Float32 => 23,
            Self::Float64 => 52,
            _ => return None,
        };
        Some(power_of_two(-mantissa_bits))
    }

    /// Whether sums over this type deserve more digits than float32 has.
    pub(crate) fn needs_f64(self) -> bool {
        self.real() == Self::Float64
    }

    /// The number that the low bits of `raw` stand for, in the [real](Self::real) type.
    #[inline(always)]
    pub(crate) fn decode(self, raw: u64) -> f64 {
        use Dtype::*;
        match self {
            Bool | Uint8 | Uint16 | Uint32 | Uint64 => raw as f64,
            Int8 => f64::from(raw as i8),
            Int16 => f64::from(raw as i16),
            Int32 => f64::from(raw as i32),
            Int64 => raw as i64 as f64,
            Float8E4m3fn if raw & 0x7f == 0x7f => f64::NAN,
            Float8E4m3fn => small_float(raw, 3, 7),
            Float8E4m3fnuz | Float8E5m2fnuz if raw == 0x80 => f64::NAN,
            Float8E4m3fnuz => small_float(raw, 3, 8),
            Float8E5m2fnuz => small_float(raw, 2, 16),
            Float8E5m2 => f16::from_bits((raw << 8) as u16).to_f64(),
            Float8E8m0fnu if raw == 0xff => f64::NAN,
            Float8E8m0fnu => power_of_two(raw as i32 - 127),
            Float16 | Complex32 => f16::from_bits(raw as u16).to_f64(),
            Bfloat16 => bf16::from_bits(raw as u16).to_f64(),
            Float32 | Complex64 => f64::from(f32::from_bits(raw as u32)),
            Float64 | Complex128 => f64::from_bits(raw),
        }
    }

    /// Every value in `bytes`, in order.
    pub(crate) fn values(self, bytes: &[u8]) -> impl Iterator<Item = f64> + Clone {
        bytes.chunks_exact(self.real().size()).map(move |value| self.decode(little_endian(value)))
    }
}

impl std::fmt::Display for Dtype {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.serialize(formatter)
    }
}

/// Up to eight bytes as a number.
#[inline(always)]
pub(super) fn little_endian(bytes: &[u8]) -> u64 {
    bytes.iter().rfold(0, |raw, &byte| raw << 8 | u64::from(byte))
}

fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}

fn small_float(raw: u64, mantissa_bits: i32, bias: i32) -> f64 {
    let exponent = (raw as i32 & 0x7f) >> mantissa_bits;
    let implicit_one = i32::from(exponent > 0) << mantissa_bits;
    let mantissa = raw as i32 & ((1 << mantissa_bits) - 1) | implicit_one;
    let magnitude = f64::from(mantissa) * power_of_two(exponent.max(1) - bias - mantissa_bits);
    if raw & 0x80 == 0 { magnitude } else { -magnitude }
}
