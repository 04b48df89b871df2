use approx::assert_abs_diff_eq;
use fearless_simd::Level;
use proptest::prelude::*;
use serde_json::{Value, json};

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

fn dtypes() -> impl Iterator<Item = Dtype> {
    DTYPES.into_iter().map(|name| serde_json::from_value(json!(name)).unwrap())
}

fn levels() -> Vec<Level> {
    let best = Level::new();
    let mut levels = vec![best, Level::baseline()];
    #[cfg(target_arch = "x86_64")]
    levels
        .extend([best.as_avx2().map(Level::Avx2), best.as_sse4_2().map(Level::Sse4_2)].into_iter().flatten());
    levels.dedup_by_key(|level| std::mem::discriminant(level));
    levels
}

/// Byte `i` is the low byte of `mix(seed + i)`, ANDed with `mask`.
fn noise(seed: u64, length: usize, mask: u8) -> Vec<u8> {
    (0..length as u64).map(|index| keys::mix(seed.wrapping_add(index)) as u8 & mask).collect()
}

fn uniform(seed: u64, count: usize) -> Vec<f32> {
    let draw = |index| (keys::mix(keys::mix(seed).wrapping_add(index)) >> 40) as f32;
    (0..count as u64).map(|index| draw(index) / 8_388_608.0 - 1.0).collect()
}

fn of_f32(values: &[f32]) -> Fingerprint {
    Fingerprint::of(Dtype::Float32, bytemuck::cast_slice(values))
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
                for fast in fast::both_ways(level, dtype, unaligned) {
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
        for fast in fast::both_ways(level, Dtype::Bfloat16, &bytes) {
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
                for fast in levels().into_iter().flat_map(|level| fast::both_ways(level, dtype, &bytes)) {
                    assert_agrees(&fast, &reference, 2048, &format!("{value} at {index} of {dtype}"));
                }
            }
        }
    }
}

fn describe(dtype: Dtype, length: usize, mask: u8) -> Value {
    let Fingerprint { bits, values } = Fingerprint::reference(dtype, &noise(0, length, mask));
    let tag = Fingerprint { bits, values }.tag();
    let mut set = Fingerprint::default();
    set.absorb("layer.weight", &Fingerprint { bits, values });
    let words = [bits.digest, bits.sum, bits.weighted, bits.squares, set.bits.digest];
    json!({
        "dtype": dtype, "bytes": length, "mask": mask, "tag": tag,
        "digest_sum_weighted_squares_set": words.map(|word| format!("{word:016x}")),
        "min": values.min, "max": values.max, "sum": values.sum, "nan": values.nan, "infinite": values.infinite,
        "norms": [values.ordinary.norm, values.large.norm], "sketch": values.ordinary.sketch,
        "first_of_large_and_set_sketch": [values.large.sketch[0], set.values.ordinary.sketch[0]],
    })
}

#[test]
fn the_reference_gives_the_committed_vectors() {
    let vectors = include_str!("../../tests/data/fingerprint-vectors.jsonl");
    let mut covered = Vec::new();
    for line in vectors.lines() {
        let vector: Value = serde_json::from_str(line).unwrap();
        let dtype: Dtype = serde_json::from_value(vector["dtype"].clone()).unwrap();
        let (length, mask) = (vector["bytes"].as_u64().unwrap(), vector["mask"].as_u64().unwrap());
        let computed = describe(dtype, length as usize, mask as u8);
        for (field, expected) in vector.as_object().unwrap() {
            assert_json_close(&computed[field], expected, &format!("{field} of {length} bytes of {dtype}"));
        }
        covered.push(dtype);
    }
    assert!(dtypes().all(|dtype| covered.contains(&dtype)));
}

fn assert_json_close(computed: &Value, expected: &Value, context: &str) {
    match (computed, expected) {
        (Value::Array(computed), Value::Array(expected)) => {
            assert_eq!(computed.len(), expected.len(), "{context}");
            computed.iter().zip(expected).for_each(|(a, b)| assert_json_close(a, b, context));
        }
        (_, Value::Number(number)) if number.is_f64() => {
            let (computed, expected) = (computed.as_f64().unwrap(), number.as_f64().unwrap());
            assert!(
                approx::relative_eq!(computed, expected, epsilon = 0.0, max_relative = 1e-11),
                "{context}"
            );
        }
        _ => assert_eq!(computed, expected, "{context}"),
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 2000, rng_seed: proptest::test_runner::RngSeed::Fixed(1), failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn one_changed_word_is_located(seed: u64, count in 1usize..5000, place: prop::sample::Index, change in 1u32..) {
        let mut words: Vec<u32> = bytemuck::pod_collect_to_vec(&noise(seed, 4 * count, 0xff));
        let before = Fingerprint::of(Dtype::Float32, bytemuck::cast_slice(&words));
        let index = place.index(count);
        let old = words[index];
        // Half of the cases flip one bit, the other half change anything.
        words[index] ^= if seed % 2 == 0 { 1 << (change % 32) } else { change };
        let after = Fingerprint::of(Dtype::Float32, bytemuck::cast_slice(&words));
        let expected = ChangedWord { index: index as u64, old, new: words[index] };
        prop_assert_eq!(locate(&before.bits, &after.bits, count as u64, None), Some(expected));
        prop_assert_ne!(before.tag(), after.tag());

        let in_set = |tensor| {
            let mut set = Fingerprint::default();
            set.absorb("other", &before);
            set.absorb("this", tensor);
            set.bits
        };
        prop_assert_eq!(locate(&in_set(&before), &in_set(&after), count as u64, Some("this")), Some(expected));
        prop_assert_eq!(locate(&in_set(&before), &in_set(&after), count as u64, Some("other")), None);
    }

    #[test]
    fn two_changes_are_caught_and_never_taken_for_one(
        seed: u64, count in 2usize..5000, first: prop::sample::Index, gap: prop::sample::Index, bit in 0u32..32,
    ) {
        let values = uniform(seed, count);
        let i = first.index(count);
        let j = (i + 1 + gap.index(count - 1)) % count;
        let (mut flipped, mut swapped) = (values.clone(), values.clone());
        for index in [i, j] {
            flipped[index] = f32::from_bits(values[index].to_bits() ^ (1 << bit));
        }
        swapped.swap(i, j);
        let before = of_f32(&values);
        for after in [of_f32(&flipped), of_f32(&swapped)] {
            prop_assert_ne!(before.digest(), after.digest());
            prop_assert_eq!(locate(&before.bits, &after.bits, count as u64, None), None);
        }
    }
}

#[test]
fn an_index_beyond_32_bits_is_located() {
    for index in [(1 << 31) + 5, (1 << 33) + 7, (3 << 33) - 1] {
        let (old, new) = (0x3f80_0000u64, 0xbf80_0000u64);
        let bits = |word: u64| Bits {
            digest: keys::for_index(index).0.wrapping_mul(word),
            sum: word,
            weighted: word.wrapping_mul(index + 1),
            squares: word * word,
        };
        let found = locate(&bits(old), &bits(new), 1 << 36, None);
        assert_eq!(found, Some(ChangedWord { index, old: old as u32, new: new as u32 }));
    }
}

#[test]
fn negating_float64_changes_the_digest() {
    let of = |sign: f64| Fingerprint::of(Dtype::Float64, bytemuck::cast_slice(&[sign, 2.0 * sign]));
    assert_ne!(of(1.0).digest(), of(-1.0).digest());
}

/// Estimate over truth, sorted, for 400 tensors of `count` values changed by `change`.
fn estimate_ratios(count: usize, change: impl Fn(u64, &mut [f32])) -> Vec<f64> {
    let mut ratios: Vec<f64> = (0..400)
        .map(|seed| {
            let before = uniform(seed, count);
            let mut after = before.clone();
            change(seed, &mut after);
            let truth = before.iter().zip(&after).map(|(a, b)| f64::from(a - b).powi(2)).sum::<f64>().sqrt();
            let stored = |values: &[f32]| of_f32(values).rounded_to_f32().values;
            Distance::between(&stored(&before), &stored(&after)).absolute / truth
        })
        .collect();
    ratios.sort_by(f64::total_cmp);
    ratios
}

#[test]
fn the_sketch_sizes_differences_within_a_factor_of_two() {
    let perturb = |stride: usize, size: f32| {
        move |seed: u64, values: &mut [f32]| {
            let noise = uniform(!seed, values.len());
            (seed as usize % stride..values.len()).step_by(stride).for_each(|i| values[i] += size * noise[i]);
        }
    };
    let cases = [(50_000, 1, 1e-6), (50_000, 1, 1.0), (1024, 16, 0.1), (1024, 17, 0.1), (65_536, 1024, 0.1)];
    for (count, stride, size) in cases {
        let ratios = estimate_ratios(count, perturb(stride, size));
        let (low, high) = (ratios[4], ratios[395]);
        println!("every {stride} of {count} changed by {size}: {low:.2} to {high:.2}");
        assert!(low > 0.5 && high < 1.6, "every {stride} of {count}: {low} to {high}");
    }
}

#[test]
fn swapped_values_and_rows_never_look_like_rounding() {
    let swap_values = |seed: u64, values: &mut [f32]| values.swap(seed as usize, seed as usize + 1024);
    let swap_rows = |seed: u64, values: &mut [f32]| {
        let (i, j) = (seed as usize % 20, 20 + seed as usize / 20);
        (0..1024).for_each(|column| values.swap(i * 1024 + column, j * 1024 + column));
    };
    assert!(estimate_ratios(2048, swap_values)[0] > 1e-4);
    assert!(estimate_ratios(40 * 1024, swap_rows)[0] > 1e-4);
}

#[test]
fn faults_and_masks_do_not_drown_the_statistics() {
    let mut values = uniform(1, 4096);
    values[..4].copy_from_slice(&[f32::NAN, f32::NEG_INFINITY, 3e38, -3e38]);
    let faulty = of_f32(&values).values;
    assert_eq!((faulty.nan, faulty.infinite, faulty.max), (1, 1, f64::from(3e38f32)));
    assert_abs_diff_eq!(faulty.norm() / 3e38, 2f64.sqrt(), epsilon = 1e-6);

    let masked = |scale: f32| {
        let scores = uniform(2, 4096).into_iter().enumerate();
        of_f32(&scores.map(|(i, score)| if i % 2 == 0 { -1e9 } else { scale * score }).collect::<Vec<_>>())
            .values
    };
    assert_abs_diff_eq!(Distance::between(&masked(1.0), &masked(1.001)).relative(), 1e-3, epsilon = 5e-4);

    let extreme =
        |value: f64| Fingerprint::of(Dtype::Float64, bytemuck::cast_slice(&[value; 4])).norm() / value;
    assert_eq!((extreme(1e300), extreme(1e-300)), (2.0, 2.0));
}

#[test]
fn statistics_leave_out_what_is_not_finite() {
    let tensor = of_f32(&[-7.0, 1.0, f32::NAN, 3.0, 5.0, f32::INFINITY]);
    assert_eq!((tensor.values.max_abs(), tensor.values.non_finite(), tensor.values.mean(6)), (7.0, 2, 0.5));
    assert!(tensor.same_bits(&tensor.rounded_to_f32()) && !tensor.same_bits(&of_f32(&[-7.0])));
}

#[test]
fn a_set_adds_up_its_tensors_with_the_keys_of_their_names() {
    let tensor = of_f32(&uniform(3, 999).iter().map(|value| 3e4 * value).collect::<Vec<_>>());
    let (mut set, key) = (Fingerprint::default(), keys::for_name("b"));
    set.absorb("b", &tensor);
    assert_ne!(key.turn, 0);
    for (set, own) in [(set.values.ordinary, tensor.values.ordinary), (set.values.large, tensor.values.large)]
    {
        assert_eq!(
            set.sketch,
            std::array::from_fn(|bucket| f64::from(key.weight) * own.sketch[bucket ^ key.turn])
        );
    }
    set.absorb("a", &tensor);
    assert_eq!(set.values.sum, 2.0 * tensor.values.sum);
}

#[test]
fn a_distance_holds_across_the_bands_and_against_zeros() {
    let distance = |old: &[f32], new: &[f32]| Distance::between(&of_f32(old).values, &of_f32(new).values);
    assert!(distance(&[8191.5], &[8192.5]).absolute < 1.5);
    assert!(distance(&[9000.0], &[-9000.0]).relative() > 1.5);
    assert_eq!(
        [distance(&[0.0], &[-0.0]).relative(), distance(&[0.0], &[1.0]).relative()],
        [0.0, f64::INFINITY]
    );
    assert_eq!(Distance { absolute: f64::INFINITY, reference_norm: f64::INFINITY }.relative(), f64::INFINITY);
}

#[test]
fn the_largest_change_is_located_but_none_beyond_the_tensor() {
    let [old, new] =
        [0, u32::MAX].map(|word| Fingerprint::of(Dtype::Uint32, bytemuck::cast_slice(&[5, word])).bits);
    assert_eq!(locate(&old, &new, 2, None), Some(ChangedWord { index: 1, old: 0, new: u32::MAX }));
    assert_eq!(locate(&old, &new, 1, None), None);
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
        let widened = to_f32(Dtype::Float16, &raw.to_le_bytes(), &mut [0.0]).to_vec()[0];
        let exact = half::f16::from_bits(raw).to_f32();
        assert!(widened.to_bits() == exact.to_bits() || (widened.is_nan() && exact.is_nan()), "{raw:#x}");
    }
}

#[test]
fn epsilon_is_the_gap_above_one() {
    for dtype in dtypes() {
        let ones = [0x3ff << 52, 0x3f80_0000, 0x3f80, 0x3c00, 0x7f, 0x40, 0x3c, 0x38];
        let one = ones
            .into_iter()
            .find(|&raw| raw >> 1 >> (8 * dtype.real().size() - 1) == 0 && dtype.decode(raw) == 1.0);
        assert_eq!(dtype.epsilon(), one.map(|one| dtype.decode(one + 1) - 1.0), "{dtype}");
    }
}
