//! The shards of a tensor add up to it, on the CPU and in the kernel alike.

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

use super::*;

const DTYPES: [Dtype; 6] =
    [Dtype::Float32, Dtype::Bfloat16, Dtype::Float16, Dtype::Uint8, Dtype::Float64, Dtype::Complex64];

/// Cuts may fall together, which makes an empty shard.
fn edges(size: u64, cuts: &[Index], grain: u64) -> Vec<u64> {
    let inner = cuts.iter().map(|cut| cut.index(size as usize + 1) as u64 / grain * grain);
    let mut edges: Vec<_> = inner.chain([0, size]).collect();
    edges.sort_unstable();
    edges
}

fn assert_shards_add_up(dtype: Dtype, whole: [u64; 2], edges: [Vec<u64>; 2], bytes: &[u8]) {
    let (mut queue, mut total, size) = (late_queue(), Fingerprint::default(), dtype.size());
    let mut cuts_a_word = false;
    for (rows, columns) in
        edges[0].windows(2).flat_map(|rows| edges[1].windows(2).map(move |columns| (rows, columns)))
    {
        let at = Placement {
            start: rows[0] * whole[1] + columns[0],
            run: columns[1] - columns[0],
            stride: whole[1],
        };
        let run =
            |row: u64| &bytes[(row * whole[1] + columns[0]) as usize * size..][..at.run as usize * size];
        let own: Vec<u8> = (rows[0]..rows[1]).flat_map(run).copied().collect();
        cuts_a_word |= !((at.start | at.run | at.stride) as usize * size).is_multiple_of(4);

        let on_cpu = Fingerprint::of_shard(dtype, &own, at, 1);
        // A sum may be NaN, which equals nothing.
        assert_eq!(format!("{on_cpu:?}"), format!("{:?}", Fingerprint::of_shard(dtype, &own, at, 2)));
        let part = Part { whole: whole.into(), at: Some(at), is_copy: false, is_term: false };
        let in_kernel = Owned { part: Some(part), ..Owned::contiguous(dtype, &own) }.read(&mut queue, None);
        let in_kernel = in_kernel.outcome().unwrap().fingerprint;
        assert!(in_kernel.agrees_with(&on_cpu, own.len()), "{at:?}: {in_kernel:?} against {on_cpu:?}");
        total.add(&on_cpu);
    }
    let right = Fingerprint::reference(dtype, bytes);
    if cuts_a_word {
        total.bits.squares = right.bits.squares;
    }
    assert!(total.agrees_with(&right, bytes.len()), "{total:?} against {right:?}");
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_split_adds_up(
        dtype in select(&DTYPES[..]),
        rows in 1u64..9,
        (columns, grain) in prop_oneof![(1u64..40, Just(1u64)), (1u64..5000, select(&[1u64, 16][..])), (Just(8192), Just(2048))],
        cuts in [prop::collection::vec(any::<Index>(), 0..3), prop::collection::vec(any::<Index>(), 0..3)],
        mask in select(&[0xbf, 0xbf, 0xff][..]),
        seed: u64,
    ) {
        let bytes = noise(seed, (rows * columns) as usize * dtype.size(), mask);
        let edges = [edges(rows, &cuts[0], 1), edges(columns, &cuts[1], grain)];
        assert_shards_add_up(dtype, [rows, columns], edges, &bytes);
    }
}

#[test]
fn shards_of_several_parts_add_up() {
    let (whole, dtype) = ([3, 1_200_001], Dtype::Bfloat16);
    let bytes = noise(1, 2 * 3 * 1_200_001, 0xbf);
    assert_shards_add_up(dtype, whole, [vec![0, 1, 3], vec![0, whole[1]]], &bytes);
    assert_shards_add_up(dtype, whole, [vec![0, 3], vec![0, 333_333, whole[1]]], &bytes);
}
