mod change;
mod digest;
mod paths;
mod specification;
mod values;

use serde_json::json;

use super::*;

const DTYPES: [&str; 21] = [
    "bool",
    "uint8",
    "int8",
    "uint16",
    "int16",
    "uint32",
    "int32",
    "uint64",
    "int64",
    "float8_e4m3fn",
    "float8_e4m3fnuz",
    "float8_e5m2",
    "float8_e5m2fnuz",
    "float8_e8m0fnu",
    "float16",
    "bfloat16",
    "float32",
    "float64",
    "complex32",
    "complex64",
    "complex128",
];

pub(super) fn dtypes() -> impl Iterator<Item = Dtype> {
    DTYPES.into_iter().map(|name| serde_json::from_value(json!(name)).unwrap())
}

/// Byte `i` is the low byte of `mix(seed + i)`, ANDed with `mask`.
pub(super) fn noise(seed: u64, length: usize, mask: u8) -> Vec<u8> {
    (0..length as u64).map(|index| keys::mix(seed.wrapping_add(index)) as u8 & mask).collect()
}

pub(super) fn uniform(seed: u64, count: usize) -> Vec<f32> {
    let draw = |index| (keys::mix(keys::mix(seed).wrapping_add(index)) >> 40) as f32;
    (0..count as u64).map(|index| draw(index) / 8_388_608.0 - 1.0).collect()
}

fn of_f32(values: &[f32]) -> Fingerprint {
    Fingerprint::of(Dtype::Float32, bytemuck::cast_slice(values))
}
