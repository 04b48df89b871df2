//! The fingerprint's speed beside a bare read and SHA-256 of the same bytes.

use std::hint::black_box;
use std::time::Instant;

use fearless_simd::{Level, dispatch, prelude::*, u8x64};
use samerun::{Dtype, Fingerprint};
use sha2::{Digest, Sha256};

const ROUNDS: usize = 21;

fn main() {
    println!("dtype     bytes from  GB/s  × bare read  × SHA-256");
    for dtype in [Dtype::Float32, Dtype::Bfloat16] {
        for (place, size, repeats) in [("cache", 1 << 18, 128), ("memory", 1 << 28, 1)] {
            let storage = weights(dtype, size);
            let bytes: &[u8] = bytemuck::cast_slice(&storage);
            let jobs: [&dyn Fn(); 4] = [
                &|| _ = black_box(Fingerprint::of(dtype, black_box(bytes))),
                &|| _ = black_box(memchr::memchr(0xff, black_box(bytes))),
                &|| _ = black_box(read_pages_side_by_side(black_box(bytes))),
                &|| _ = black_box(Sha256::digest(black_box(bytes))),
            ];
            let mut best = [f64::INFINITY; 4];
            for _ in 0..ROUNDS {
                for (job, best) in jobs.iter().zip(&mut best) {
                    let start = Instant::now();
                    (0..repeats).for_each(|_| job());
                    *best = best.min(start.elapsed().as_secs_f64());
                }
            }
            let [own, in_order, side_by_side, sha] = best;
            let read = in_order.min(side_by_side);
            let speed = (size * repeats) as f64 / own / 1e9;
            let dtype = dtype.to_string();
            println!("{dtype:9} {place:10} {speed:5.1} {:12.2} {:10.1}", read / own, sha / own);
        }
    }
}

/// From memory this can be faster than a read in order.
fn read_pages_side_by_side(bytes: &[u8]) -> u8 {
    dispatch!(Level::new(), simd => {
        let mut total = u8x64::splat(simd, 0);
        for pages in bytes.as_chunks::<4096>().0.as_chunks::<8>().0 {
            for line in 0..64 {
                for page in pages {
                    total ^= u8x64::from_slice(simd, &page.as_chunks::<64>().0[line]);
                }
            }
        }
        total.as_slice().iter().fold(0, |total, byte| total ^ byte)
    })
}

/// Small values of both signs, without the byte 0xff, so that searching for it reads everything.
fn weights(dtype: Dtype, size: usize) -> Vec<u32> {
    let (mask, exponent) = match dtype {
        Dtype::Bfloat16 => (0x817f_817f, 0x3c00_3c00),
        _ => (0x817f_7f7f, 0x3c00_0000),
    };
    (0..size as u32 / 4).map(|index| index.wrapping_mul(0x9e37_79b9) & mask | exponent).collect()
}
