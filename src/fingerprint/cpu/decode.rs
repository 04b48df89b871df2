//! Widens or narrows a row of any dtype to float32.

use fearless_simd::prelude::*;

use crate::fingerprint::Dtype;

/// Fills the start of `out` with the values in `bytes`, and returns that part.
#[inline(always)]
pub fn to_f32<'a>(dtype: Dtype, bytes: &'a [u8], out: &'a mut [f32]) -> &'a [f32] {
    let count = bytes.len() / dtype.real().size();
    let out = &mut out[..count];
    match dtype.real() {
        Dtype::Float32 => match bytemuck::try_cast_slice(bytes) {
            Ok(in_place) if cfg!(target_endian = "little") => return in_place,
            _ => convert(bytes, out, f32::from_le_bytes),
        },
        Dtype::Bfloat16 => {
            convert(bytes, out, |raw| f32::from_bits(u32::from(u16::from_le_bytes(raw)) << 16))
        }
        Dtype::Float16 => convert(bytes, out, |raw| from_f16(u16::from_le_bytes(raw))),
        Dtype::Bool | Dtype::Uint8 => convert(bytes, out, |[raw]| f32::from(raw)),
        Dtype::Int64 => convert(bytes, out, |raw| i64::from_le_bytes(raw) as f32),
        _ => {
            for (slot, value) in out.iter_mut().zip(dtype.values(bytes)) {
                *slot = value as f32;
            }
        }
    }
    out
}

#[inline(always)]
pub fn even_and_odd_bfloat16<S: Simd, F: SimdFloat<S, Element = f32>>(pairs: F::Bits) -> [F; 2] {
    [F::from_bits(pairs << 16), F::from_bits(pairs & 0xffff_0000)]
}

#[inline(always)]
fn convert<const SIZE: usize>(bytes: &[u8], out: &mut [f32], decode: impl Fn([u8; SIZE]) -> f32) {
    for (slot, raw) in out.iter_mut().zip(bytes.as_chunks().0) {
        *slot = decode(*raw);
    }
}

/// Without branches or subnormal intermediates, so that it vectorises and stays fast.
#[inline(always)]
fn from_f16(raw: u16) -> f32 {
    let magnitude = u32::from(raw & 0x7fff);
    let bits = match magnitude {
        ..0x0400 => (magnitude as i32 as f32 / 16_777_216.0).to_bits(),
        0x7c00.. => magnitude << 13 | 0x7f80_0000,
        _ => (magnitude << 13) + ((127 - 15) << 23),
    };
    f32::from_bits(bits | u32::from(raw & 0x8000) << 16)
}
