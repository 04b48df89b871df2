//! Asks for memory before it is read.
//!
//! The processor's own prefetcher follows each page apart, and only a few lines ahead. So one core gets
//! a third more from memory if it asks for eight pages side by side than for one after the other.

use fearless_simd::Simd;

use super::words::ROW_BYTES;

pub const LINE: usize = 64;
const ROWS: usize = 8;
const SHARE: usize = ROW_BYTES / ROWS;

/// While one row is read, an eighth of each of the next rows is fetched: the first of the farthest, and so on.
#[derive(Clone, Copy)]
pub struct Lookahead(*const u8);

impl Lookahead {
    /// Past the tensor's end it fetches what is not needed, which does no harm.
    #[inline(always)]
    pub fn after(row: &[u8]) -> Self {
        Self(row.as_ptr().wrapping_add(ROWS * ROW_BYTES))
    }

    /// To be called for each line of the row.
    #[inline(always)]
    pub fn fetch<S: Simd>(self, simd: S, line: usize) {
        let (share, within) = (line % ROWS, line / ROWS);
        prefetch(simd, self.0.wrapping_sub(share * (ROW_BYTES - SHARE)).wrapping_add(within * LINE));
    }
}

#[inline(always)]
#[allow(unused_variables)]
fn prefetch<S: Simd>(simd: S, address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        fearless_simd::kernel!(
            #[inline(always)]
            fn into_second_level(sse2: Sse2, address: *const u8) {
                _mm_prefetch::<_MM_HINT_T1>(address.cast());
            }
        );
        simd.level().as_sse2().into_iter().for_each(|sse2| into_second_level(sse2, address));
    }
}
