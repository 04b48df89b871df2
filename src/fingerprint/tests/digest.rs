//! What the digest notices, and what the locator finds.

use proptest::prelude::*;

use super::*;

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

#[test]
fn the_largest_change_is_located_but_none_beyond_the_tensor() {
    let [old, new] =
        [0, u32::MAX].map(|word| Fingerprint::of(Dtype::Uint32, bytemuck::cast_slice(&[5, word])).bits);
    assert_eq!(locate(&old, &new, 2, None), Some(ChangedWord { index: 1, old: 0, new: u32::MAX }));
    assert_eq!(locate(&old, &new, 1, None), None);
}
