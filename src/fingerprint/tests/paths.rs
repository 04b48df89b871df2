//! The fast paths against the reference.

use fearless_simd::Level;

use super::*;

fn levels() -> Vec<Level> {
    let best = Level::new();
    let mut levels = vec![best, Level::baseline()];
    #[cfg(target_arch = "x86_64")]
    levels
        .extend([best.as_avx2().map(Level::Avx2), best.as_sse4_2().map(Level::Sse4_2)].into_iter().flatten());
    levels.dedup_by_key(|level| std::mem::discriminant(level));
    levels
}

fn assert_agrees(fast: &Fingerprint, reference: &Fingerprint, count: usize, context: &str) {
    assert!(fast.agrees_with(reference, count), "{context}: {fast:?} against {reference:?}");
}

#[test]
fn agreement_is_lost_with_any_field() {
    let right = of_f32(&[1.0, -2.0, 9000.0]);
    let edits: [fn(&mut Fingerprint); 9] = [
        |wrong| wrong.bits.squares += 1,
        |wrong| wrong.values.min -= 1e-9,
        |wrong| wrong.values.max += 1e-9,
        |wrong| wrong.values.nan += 1,
        |wrong| wrong.values.infinite += 1,
        |wrong| wrong.values.sum += 0.1,
        |wrong| wrong.values.ordinary.norm += 1e-5,
        |wrong| wrong.values.ordinary.sketch[3] += 1e-5,
        |wrong| wrong.values.large.sketch[15] += 0.1,
    ];
    for edit in edits {
        let mut wrong = right;
        edit(&mut wrong);
        assert!(!wrong.agrees_with(&right, 3), "{wrong:?}");
    }
    let (mut near, mut overflowed) = (right, right);
    near.values.sum += 0.025;
    overflowed.values.sum = f64::INFINITY;
    assert!(near.agrees_with(&right, 3) && right.agrees_with(&overflowed, 3));
}

#[test]
fn any_number_of_threads_gives_the_same_bits() {
    let bytes = noise(1, (9 << 20) + 8, 0xbf);
    for dtype in [Dtype::Bfloat16, Dtype::Float16, Dtype::Float32] {
        let alone = Fingerprint::of(dtype, &bytes);
        assert_agrees(&alone, &Fingerprint::reference(dtype, &bytes), bytes.len() / 2, "one thread");
        for threads in [0, 2, 3, 64] {
            assert_eq!(Fingerprint::in_threads(dtype, &bytes, threads), alone);
        }
    }
}

#[test]
fn every_path_equals_the_reference_at_boundary_lengths() {
    let counts = [0, 1, 3, 15, 16, 17, 255, 257, 1023, 1024, 1025, 2049, 4097, 16383, 16384, 16401, 33000];
    for (dtype, count) in dtypes().flat_map(|dtype| counts.map(|count| (dtype, count))) {
        // Any bits; floats below 2, which the vector sums take; tiny floats; zeros and ones.
        for mask in [0xff, 0xbf, 0x87, 0x01] {
            let bytes = noise(count as u64, count * dtype.size() + 1, mask);
            let unaligned = &bytes[1..];
            let reference = Fingerprint::reference(dtype, unaligned);
            for level in levels() {
                let context = format!("{level:?}, {count} of {dtype}, mask {mask:#x}");
                for fast in cpu::both_ways(level, dtype, unaligned) {
                    assert_agrees(&fast, &reference, count, &context);
                }
            }
        }
    }
}

#[test]
fn bfloat16_of_one_sign_has_both_its_extremes() {
    for (sign, level) in
        [0, 0x80].into_iter().flat_map(|sign| levels().into_iter().map(move |level| (sign, level)))
    {
        let mut bytes = noise(1, 4096, 0x3f);
        bytes.iter_mut().skip(1).step_by(2).for_each(|high| *high |= sign | 0x20);
        let reference = Fingerprint::reference(Dtype::Bfloat16, &bytes);
        for fast in cpu::both_ways(level, Dtype::Bfloat16, &bytes) {
            assert_agrees(&fast, &reference, 2048, "one sign");
        }
    }
}

#[test]
fn a_lone_odd_value_is_seen_in_every_column() {
    for dtype in [Dtype::Float32, Dtype::Bfloat16] {
        let size = dtype.size();
        let high_bytes = |value: f32| value.to_le_bytes().into_iter().skip(4 - size);
        let ordinary: Vec<u8> = uniform(1, 2048).into_iter().flat_map(high_bytes).collect();
        for value in [f32::NAN, -f32::NAN, f32::INFINITY, f32::NEG_INFINITY, 3.0, -3.0] {
            // Alternately in each of the two rows.
            for index in (0..1024).map(|column| column + column / 2 % 2 * 1024) {
                let mut bytes = ordinary.clone();
                bytes.splice(index * size..(index + 1) * size, high_bytes(value));
                let reference = Fingerprint::reference(dtype, &bytes);
                for fast in levels().into_iter().flat_map(|level| cpu::both_ways(level, dtype, &bytes)) {
                    assert_agrees(&fast, &reference, 2048, &format!("{value} at {index} of {dtype}"));
                }
            }
        }
    }
}

#[test]
fn ordinary_values_are_summed_in_vectors_and_not_by_the_careful_fallback() {
    for dtype in [Dtype::Float32, Dtype::Bfloat16, Dtype::Float16] {
        let bytes = noise(5, 5000 * dtype.size(), 0xbf);
        let ratio = Fingerprint::of(dtype, &bytes).norm() / Fingerprint::reference(dtype, &bytes).norm();
        assert!((1e-12..1e-6).contains(&(ratio - 1.0).abs()), "{dtype}: {ratio}");
    }
}

#[test]
fn every_float16_widens_exactly() {
    for raw in 0..=u16::MAX {
        let widened = cpu::decode::to_f32(Dtype::Float16, &raw.to_le_bytes(), &mut [0.0]).to_vec()[0];
        let exact = half::f16::from_bits(raw).to_f32();
        assert!(widened.to_bits() == exact.to_bits() || (widened.is_nan() && exact.is_nan()), "{raw:#x}");
    }
}
