//! Fingerprints and tags as base64, without loss. In decimal they would take three times the room.

use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};
use base64::Engine;
use base64::engine::Simd;
use base64::engine::general_purpose::NO_PAD;
use fearless_simd::{Level, dispatch};
use smallvec::SmallVec;

use super::{Calibration, Noise};
use crate::fingerprint::{BUCKETS, Band, Bits, Fingerprint};

static BASE64: LazyLock<Simd> = LazyLock::new(|| Simd::standard(NO_PAD));

const WIDE: u8 = 1;
const HAS_NON_FINITE: u8 = 2;
const HAS_LARGE: u8 = 4;
/// Flags, four sums, two counts, three statistics and two whole bands, all wide.
const MOST_BYTES: usize = 1 + 32 + 16 + 24 + 2 * (2 + 17 * 8);

pub fn pack_tags(tags: &[u32]) -> String {
    let bytes: Vec<u8> = tags.iter().flat_map(|tag| tag.to_be_bytes().into_iter().skip(1)).collect();
    BASE64.encode(bytes)
}

pub fn unpack_tags(text: &str) -> Result<Vec<u32>> {
    let bytes = BASE64.decode(text).context("the tags are not base64")?;
    let (packed, rest) = bytes.as_chunks();
    ensure!(rest.is_empty(), "the last tag is too short");
    let mut tags = vec![0; packed.len()];
    dispatch!(Level::new(), _simd => {
        for (tag, &[high, middle, low]) in tags.iter_mut().zip(packed) {
            *tag = u32::from(high) << 16 | u32::from(middle) << 8 | u32::from(low);
        }
    });
    Ok(tags)
}

pub fn pack_norms(norms: impl Iterator<Item = f32>) -> String {
    BASE64.encode(norms.flat_map(f32::to_le_bytes).collect::<Vec<_>>())
}

pub fn unpack_norms(text: &str) -> Result<Vec<f32>> {
    let bytes = BASE64.decode(text).context("the norms are not base64")?;
    let (norms, rest) = bytes.as_chunks();
    ensure!(rest.is_empty(), "the last norm is too short");
    Ok(norms.iter().copied().map(f32::from_le_bytes).collect())
}

pub fn pack_calibration(Calibration { norms, roles, distances }: &Calibration) -> [String; 3] {
    [norms, roles, distances].map(|list| BASE64.encode(list.iter().map(|noise| noise.0).collect::<Vec<_>>()))
}

pub fn unpack_calibration([norms, roles, distances]: &[String; 3]) -> Result<Calibration> {
    let unpack = |text| -> Result<_> {
        Ok(BASE64.decode(text).context("the noise is not base64")?.into_iter().map(Noise).collect())
    };
    Ok(Calibration { norms: unpack(norms)?, roles: unpack(roles)?, distances: unpack(distances)? })
}

pub fn pack(fingerprint: &Fingerprint) -> String {
    let mut text = String::new();
    pack_onto(fingerprint, &mut text);
    text
}

/// Appends to `text`. A step has hundreds of fingerprints, which can then share one allocation.
pub fn pack_onto(Fingerprint { bits, values }: &Fingerprint, text: &mut String) {
    let has_large = values.large != Band::default();
    let bands = &[&values.ordinary, &values.large][..1 + usize::from(has_large)];
    let mut floats = SmallVec::<[f64; 64]>::from_slice(&[values.min, values.max, values.sum]);
    for band in bands {
        floats.push(band.norm);
        floats.extend(band.sketch.into_iter().filter(|&sum| sum != 0.0));
    }
    let wide = floats.iter().fold(false, |wide, &value| wide | (f64::from(value as f32) != value));
    let has_non_finite = values.non_finite() > 0;

    let (mut bytes, mut length) = ([0; MOST_BYTES], 0);
    let mut put = |more: &[u8]| {
        bytes[length..][..more.len()].copy_from_slice(more);
        length += more.len();
    };
    let flag = |is_set: bool, flag: u8| if is_set { flag } else { 0 };
    put(&[flag(wide, WIDE) | flag(has_non_finite, HAS_NON_FINITE) | flag(has_large, HAS_LARGE)]);
    put([bits.digest, bits.sum, bits.weighted, bits.squares].map(u64::to_le_bytes).as_flattened());
    if has_non_finite {
        put([values.nan, values.infinite].map(u64::to_le_bytes).as_flattened());
    }
    for band in bands {
        put(&band.sketch.iter().rfold(0u16, |mask, &sum| mask << 1 | u16::from(sum != 0.0)).to_le_bytes());
    }
    for value in floats {
        if wide { put(&value.to_le_bytes()) } else { put(&(value as f32).to_le_bytes()) }
    }
    let mut encoded = [0; MOST_BYTES.div_ceil(3) * 4];
    let size = BASE64.encode_slice(&bytes[..length], &mut encoded).unwrap_or_default();
    text.push_str(str::from_utf8(&encoded[..size]).unwrap_or_default());
}

/// Fills in a default fingerprint, which is too large to return cheaply.
pub fn unpack(text: &str, fingerprint: &mut Fingerprint) -> Result<()> {
    let mut buffer = [0; MOST_BYTES];
    let length = BASE64.decode_slice(text, &mut buffer).context("a fingerprint is too long or not base64")?;
    let mut cursor = Cursor(&buffer[..length]);
    let read = cursor.fingerprint(fingerprint).filter(|()| cursor.0.is_empty());
    read.with_context(|| format!("the fingerprint {text} is malformed"))
}

struct Cursor<'a>(&'a [u8]);

impl Cursor<'_> {
    fn take<const SIZE: usize>(&mut self) -> Option<[u8; SIZE]> {
        let (bytes, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(*bytes)
    }

    fn integer(&mut self) -> Option<u64> {
        self.take().map(u64::from_le_bytes)
    }

    fn float(&mut self, wide: bool) -> Option<f64> {
        if wide {
            self.take().map(f64::from_le_bytes)
        } else {
            self.take().map(f32::from_le_bytes).map(f64::from)
        }
    }

    fn band(&mut self, band: &mut Band, mask: u16, wide: bool) -> Option<()> {
        band.norm = self.float(wide)?;
        // The usual case, in one piece.
        if mask == u16::MAX && !wide {
            let sums = self.take::<{ 4 * BUCKETS }>()?;
            band.sketch = std::array::from_fn(|bucket| f32::from_le_bytes(sums.as_chunks().0[bucket]).into());
            return Some(());
        }
        for (bucket, sum) in band.sketch.iter_mut().enumerate() {
            if mask >> bucket & 1 == 1 {
                *sum = self.float(wide)?;
            }
        }
        Some(())
    }

    fn fingerprint(&mut self, Fingerprint { bits, values }: &mut Fingerprint) -> Option<()> {
        let [flags] = self.take().filter(|[flags]| flags & !(WIDE | HAS_NON_FINITE | HAS_LARGE) == 0)?;
        let wide = flags & WIDE != 0;
        *bits = Bits {
            digest: self.integer()?,
            sum: self.integer()?,
            weighted: self.integer()?,
            squares: self.integer()?,
        };
        if flags & HAS_NON_FINITE != 0 {
            (values.nan, values.infinite) = (self.integer()?, self.integer()?);
        }
        let ordinary_mask = u16::from_le_bytes(self.take()?);
        let large_mask = if flags & HAS_LARGE != 0 { Some(u16::from_le_bytes(self.take()?)) } else { None };
        (values.min, values.max, values.sum) = (self.float(wide)?, self.float(wide)?, self.float(wide)?);
        self.band(&mut values.ordinary, ordinary_mask, wide)?;
        large_mask.map_or(Some(()), |mask| self.band(&mut values.large, mask, wide))
    }
}
