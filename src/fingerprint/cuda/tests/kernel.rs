//! The kernel, as it is compiled for the host, against the definition.

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use super::*;
use crate::fingerprint::cuda::device::{Device, Stream};
use crate::fingerprint::cuda::record::Record;
use crate::fingerprint::cuda::table::{Piece, Table, dimensions_of};

const COMMON: [Dtype; 3] = [Dtype::Float32, Dtype::Bfloat16, Dtype::Float16];
/// Any bits; floats below 2, which the main loop takes; tiny floats; zeros and ones.
const MASKS: [u8; 4] = [0xff, 0xbf, 0x87, 0x01];

fn any_dtype() -> impl Strategy<Value = Dtype> {
    prop_oneof![select(&COMMON[..]), select(dtypes().collect::<Vec<_>>())]
}

prop_compose! {
    /// Its dimensions lie in memory in any order, with gaps, or on top of each other as an expanded one's do.
    fn any_layout()(
        dtype in any_dtype(),
        dimensions in prop::collection::vec((0u64..24, select(&[1u64, 1, 1, 0, 2, 3][..]), any::<u8>()), 0..4),
        offset in prop_oneof![Just(0), 0usize..32],
        mask in select(&MASKS[..]),
        seed: u64,
    ) -> Owned {
        let mut innermost_first: Vec<usize> = (0..dimensions.len()).collect();
        innermost_first.sort_by_key(|&index| dimensions[index].2);
        let (mut strides, mut elements) = (vec![0; dimensions.len()], 1);
        for index in innermost_first {
            let (size, step, _) = dimensions[index];
            strides[index] = elements * step;
            elements *= (size * step).max(1);
        }
        let shape = dimensions.iter().map(|dimension| dimension.0).collect();
        Owned::new(dtype, shape, strides, offset, &noise(seed, elements as usize * dtype.size(), mask))
    }
}

prop_compose! {
    /// Up to three tiles, with a few bytes overwritten that may make their value a NaN, infinite, large or tiny.
    fn any_long_tensor()(
        dtype in any_dtype(),
        bytes in prop_oneof![0usize..300_000, (0usize..70).prop_map(|rows| rows * 4096)],
        mask in select(&[0xbf, 0xbf, 0x3f, 0xff, 0x87, 0x00][..]),
        odd in prop::collection::vec((any::<prop::sample::Index>(), select(&[0xffffu16, 0x7f80, 0xfc00, 0x7000][..])), 0..4),
        seed: u64,
    ) -> Owned {
        let mut content = noise(seed, bytes / dtype.size() * dtype.size(), mask);
        let halves = content.as_chunks_mut::<2>().0;
        for (place, bits) in odd.into_iter().filter(|_| bytes >= 16) {
            halves[place.index(halves.len())] = bits.to_le_bytes();
        }
        Owned::contiguous(dtype, &content)
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_table_of_any_layouts_equals_the_reference(tensors in prop::collection::vec(any_layout(), 1..8)) {
        let mut queue = late_queue();
        let observations: Vec<_> = tensors.iter().map(|tensor| tensor.start(&mut queue, 0, None)).collect();
        finish(&mut queue);
        tensors.iter().zip(&observations).for_each(|(tensor, observation)| tensor.assert_is(observation));
    }

    #[test]
    fn a_long_tensor_equals_the_reference_with_the_same_bits_in_any_order_of_blocks(tensor in any_long_tensor()) {
        let mut queue = late_queue();
        // The emulator reverses the order of the blocks with each launch.
        let [first, second] = [(); 2].map(|()| tensor.read(&mut queue, None));
        tensor.assert_is(&first);
        let printed = |observation: Observation| format!("{:?}", observation.outcome().unwrap().fingerprint);
        prop_assert_eq!(printed(first), printed(second));
    }

    #[test]
    fn a_change_equals_the_cpus(
        mut tensor in prop_oneof![any_long_tensor(), any_layout()],
        subject in select(&[Subject::Gradient, Subject::Update][..]),
    ) {
        let (mut queue, mut cpu, mut previous_norm) = (late_queue(), Reader::default(), 0.0);
        let followed = Some(Followed { name: "x", subject });
        for _ in 0..3 {
            let view = TensorView { dtype: tensor.dtype, shape: &tensor.shape, bytes: &tensor.in_logical_order() };
            let (found, right) = (tensor.read(&mut queue, followed), cpu.read_on_host(view, followed).unwrap());
            tensor.assert_is(&found);
            let (found, right) = (found.outcome().unwrap(), right.outcome().unwrap());
            prop_assert!(found.change.agrees_with(&right.change, previous_norm), "{:?} against {:?}", found.change, right.change);
            previous_norm = right.fingerprint.norm();
            tensor.memory.reverse();
        }
    }
}

#[test]
fn a_lone_unusual_value_is_seen_in_every_column() {
    let mut queue = late_queue();
    let narrow = |dtype, value: f32| match dtype {
        Dtype::Float16 => half::f16::from_f32(value).to_le_bytes().to_vec(),
        _ => value.to_le_bytes()[4 - dtype.size()..].to_vec(),
    };
    for dtype in COMMON {
        let ordinary: Vec<u8> = uniform(1, 2048).into_iter().flat_map(|value| narrow(dtype, value)).collect();
        let values = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, 8192.0, -8192.0, 8000.0, -3.0];
        for (index, value) in (0..2048).zip(values.into_iter().cycle()) {
            let mut bytes = ordinary.clone();
            bytes[index * dtype.size()..][..dtype.size()].copy_from_slice(&narrow(dtype, value));
            let tensor = Owned::contiguous(dtype, &bytes);
            tensor.assert_is(&tensor.read(&mut queue, None));
        }
    }
}

#[test]
fn the_norm_holds_at_every_scale() {
    let mut queue = late_queue();
    let values = uniform(2, 2048);
    for exponent in (-149..127).step_by(3) {
        let scaled: Vec<f32> = values.iter().map(|&value| libm::scalbnf(value, exponent)).collect();
        let tensor = Owned::floats(&scaled);
        tensor.assert_is(&tensor.read(&mut queue, None));
    }
    for exponent in (-1040..1015).step_by(13) {
        let scaled: Vec<f64> =
            values[..64].iter().map(|&value| libm::scalbn(value.into(), exponent)).collect();
        let tensor = Owned::contiguous(Dtype::Float64, bytemuck::cast_slice(&scaled));
        tensor.assert_is(&tensor.read(&mut queue, None));
    }
}

#[test]
fn ordinary_values_take_the_main_loop() {
    for dtype in COMMON {
        let bytes = noise(5, 3 * 4096, 0xbf);
        let record = run_last_piece(
            dtype,
            &[(bytes.len() / dtype.size()) as u64],
            None,
            &Owned::contiguous(dtype, &bytes),
            0,
        );
        // Only float32 sums are this far from the reference's.
        let ratio = record.fingerprint().norm() / Fingerprint::reference(dtype, &bytes).norm();
        assert!((1e-13..1e-7).contains(&(ratio - 1.0).abs()), "{dtype}: {ratio}");
    }
}

/// `memory` holds what that piece reads, which lies `skipped` bytes into the tensor.
fn run_last_piece(
    dtype: Dtype,
    shape: &[u64],
    strides: Option<&[u64]>,
    memory: &Owned,
    skipped: usize,
) -> Record {
    let address = memory.memory.as_ptr().expose_provenance().wrapping_sub(skipped);
    // SAFETY: only the last piece is launched.
    let tensor = unsafe { LiveTensor::new(dtype, shape, strides, address, Location::Cpu) };
    let (mut device, mut table) = (Emulator::default(), Table::default());
    let mut piece = Piece::all_of(&tensor).last().unwrap();
    piece.record = device.allocate(size_of::<Record>()).unwrap().unwrap();
    table.push(piece, &dimensions_of(&tensor).unwrap());
    device.launch(Stream(0), &table).unwrap();
    let event = device.new_event().unwrap();
    device.download(piece.record, 1, 0).unwrap();
    device.mark(event, device.own_stream()).unwrap();
    device.wait(event).unwrap();
    device.page(0)[0]
}

#[test]
fn the_end_of_a_tensor_of_over_four_billion_words_has_its_own_keys() {
    const TAIL: u64 = 3 * 4096;
    for (dtype, is_expanded) in [(Dtype::Float32, false), (Dtype::Bfloat16, false), (Dtype::Uint8, true)] {
        let (size, skipped) = (dtype.size() as u64, 3 << 34);
        let bytes = noise(7, TAIL as usize, 0xbf);
        let memory = Owned::contiguous(dtype, &bytes);
        let record = match is_expanded {
            true => run_last_piece(dtype, &[skipped / TAIL + 1, TAIL], Some(&[0, 1]), &memory, 0),
            false => run_last_piece(dtype, &[(skipped + TAIL) / size], None, &memory, skipped as usize),
        };

        let (mut digest, mut weighted, mut sketch) = (0u64, 0u64, [0.0; BUCKETS]);
        for (index, word) in
            (skipped / 4..).zip(bytes.as_chunks().0.iter().map(|word| u32::from_le_bytes(*word)))
        {
            digest = digest.wrapping_add(keys::for_index(index).0.wrapping_mul(word.into()));
            weighted = weighted.wrapping_add((index + 1).wrapping_mul(word.into()));
        }
        for (index, value) in (skipped / size..).zip(dtype.values(&bytes)) {
            let (_, weight, bucket) = keys::for_index(index);
            sketch[bucket] += weight * value;
        }
        let found = record.fingerprint();
        assert_eq!((found.bits.digest, found.bits.weighted), (digest, weighted), "{dtype}");
        for (found_sum, sum) in found.values.ordinary.sketch.into_iter().zip(sketch) {
            approx::assert_abs_diff_eq!(found_sum, sum, epsilon = 1e-6 * found.norm());
        }
    }
}

#[test]
fn a_tensor_of_two_pieces_equals_the_cpus_fingerprint() {
    let block = noise(3, 4096 * 129 + 16, 0xbf);
    let mut memory: Vec<u128> = bytemuck::pod_collect_to_vec(&block).repeat(1020);
    memory.truncate((1 << 25) + 1000);
    let tensor = Owned { memory, shape: vec![(1 << 27) + 4000], ..Owned::floats(&[]) };
    let found = tensor.read(&mut late_queue(), None);
    let right = Fingerprint::of(Dtype::Float32, bytemuck::cast_slice(&tensor.memory));
    assert!(found.outcome().unwrap().fingerprint.agrees_with(&right, 1 << 27));
}

#[test]
fn a_single_value_is_given_back_exactly() {
    let mut queue = late_queue();
    for (dtype, seed) in dtypes()
        .filter(|&dtype| dtype == dtype.real())
        .flat_map(|dtype| (0..50).map(move |seed| (dtype, 9 * seed)))
    {
        let bytes = noise(seed, dtype.size(), 0xff);
        let found = Owned::contiguous(dtype, &bytes).read(&mut queue, None).number().unwrap();
        assert_eq!(Some(found.to_bits()), dtype.values(&bytes).next().map(f64::to_bits), "{dtype}");
    }
    assert!(Owned::floats(&[1.0, 2.0]).read(&mut queue, None).number().is_err());
}
