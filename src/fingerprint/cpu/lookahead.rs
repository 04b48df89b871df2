//! Asks for memory before it is read. The processor's own prefetcher starts anew on each page.

use fearless_simd::Simd;

use super::words::ROW_BYTES;

pub const LINE: usize = 64;
/// A page's first line waits for the page tables, which in a virtual machine takes as long as several rows.
const ROWS_TO_FIND_A_PAGE: usize = 16;

/// Fetches the next row while one is read. Past the tensor's end that is not needed, and does no harm.
#[derive(Clone, Copy)]
pub struct Lookahead(*const u8);

impl Lookahead {
    #[inline(always)]
    pub fn after<S: Simd>(simd: S, row: &[u8]) -> Self {
        prefetch(simd, row.as_ptr().wrapping_add(ROWS_TO_FIND_A_PAGE * ROW_BYTES));
        Self(row.as_ptr().wrapping_add(ROW_BYTES))
    }

    /// To be called for each line of the row.
    #[inline(always)]
    pub fn fetch<S: Simd>(self, simd: S, line: usize) {
        prefetch(simd, self.0.wrapping_add(line * LINE));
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
