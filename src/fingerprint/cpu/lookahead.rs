//! Asks for memory before it is read. The processor's own prefetcher starts anew on each page.

use fearless_simd::Simd;

use super::words::ROW_BYTES;

pub const LINE: usize = 64;
/// A page's first line waits for the page tables, which in a virtual machine takes as long as several rows.
const ROWS_TO_FIND_A_PAGE: usize = 16;

/// Intel's cores get a quarter more from memory if they are asked for this many pages side by side.
const PAGES_AT_ONCE: usize = 8;

/// Fetches a row's worth of what is to come while one row is read. Past the tensor's end that does no harm.
#[derive(Clone, Copy)]
pub struct Lookahead {
    first: *const u8,
    /// The distance between consecutive fetches, and between runs of [`PAGES_AT_ONCE`] of them.
    steps: [usize; 2],
}

impl Lookahead {
    #[inline(always)]
    pub fn after<S: Simd>(simd: S, row: &[u8]) -> Self {
        let row = row.as_ptr();
        prefetch(simd, row.wrapping_add(ROWS_TO_FIND_A_PAGE * ROW_BYTES));
        if prefers_next_row() {
            return Self { first: row.wrapping_add(ROW_BYTES), steps: [LINE, PAGES_AT_ONCE * LINE] };
        }
        // Each row of a group of pages fetches its own share of every page in the next group.
        let (group, share) = (PAGES_AT_ONCE * ROW_BYTES, ROW_BYTES / PAGES_AT_ONCE);
        let first =
            row.map_addr(|at| (at / group * group).wrapping_add(group + at % group / ROW_BYTES * share));
        Self { first, steps: [ROW_BYTES, LINE] }
    }

    /// To be called for each line of the row.
    #[inline(always)]
    pub fn fetch<S: Simd>(self, simd: S, line: usize) {
        let offset = line % PAGES_AT_ONCE * self.steps[0] + line / PAGES_AT_ONCE * self.steps[1];
        prefetch(simd, self.first.wrapping_add(offset));
    }
}

/// AMD's cores do, and only they have this extension.
#[inline(always)]
fn prefers_next_row() -> bool {
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("sse4a");
    #[cfg(not(target_arch = "x86_64"))]
    true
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
