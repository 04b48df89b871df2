//! Strided and 8-bit tensors equal the reference, and stay out of the careful loop.

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

use super::*;

const FAST: [Dtype; 4] = [Dtype::Float32, Dtype::Bfloat16, Dtype::Float16, Dtype::Float8E4m3fn];
/// It leaves only ordinary values in each of those.
const ORDINARY: u8 = 0xbf;
const CHANNELS_LAST: &[usize] = &[0, 2, 3, 1];

/// `order` names the dimensions as they lie in memory, the outermost first.
fn dense(dtype: Dtype, shape: &[u64], order: &[usize], offset: usize, bytes: &[u8]) -> Owned {
    let (mut strides, mut elements) = (vec![0; shape.len()], 1);
    for &dimension in order.iter().rev() {
        strides[dimension] = elements;
        elements *= shape[dimension];
    }
    Owned::new(dtype, shape.into(), strides, offset, bytes)
}

fn ordinary(dtype: Dtype, shape: &[u64], order: &[usize]) -> Owned {
    dense(dtype, shape, order, 0, &noise(1, element_count(shape) as usize * dtype.size(), ORDINARY))
}

fn careful_bytes(tensor: &Owned, followed: Option<Followed>) -> u64 {
    let mut queue = late_queue();
    tensor.assert_is(&tensor.read(&mut queue, followed));
    assert_eq!(queue.traffic().bytes, element_count(&tensor.shape) * tensor.dtype.size() as u64);
    queue.traffic().careful_bytes
}

prop_compose! {
    /// It may be unaligned, and have a few bytes that make their value a NaN, infinite, large or tiny.
    fn any_dense_tensor()(
        dtype in prop_oneof![3 => select(&FAST[..]), 1 => select(dtypes().collect::<Vec<_>>())],
        sizes in prop::collection::vec(
            (prop_oneof![1u64..9, 1u64..70, select(&[16u64, 32, 49, 64, 196, 256, 512, 1025][..])], any::<u8>()),
            2..8,
        ),
        offset in select(&[0usize, 0, 0, 1, 2, 4, 8][..]),
        mask in select(&[ORDINARY, ORDINARY, ORDINARY, 0xff, 0x87, 0x00][..]),
        odd in prop::collection::vec((any::<Index>(), select(&[0xffu8, 0x7f, 0xfc, 0x80, 0x70][..])), 0..6),
        seed: u64,
    ) -> Owned {
        let (mut shape, mut room) = (Vec::new(), 150_000);
        for &(size, _) in &sizes {
            let size = if size <= room { size } else { room.min(2) };
            shape.insert(0, size);
            room /= size;
        }
        let mut order: Vec<usize> = (0..shape.len()).collect();
        order.sort_by_key(|&dimension| sizes[dimension].1);
        let mut bytes = noise(seed, element_count(&shape) as usize * dtype.size(), mask);
        for (place, byte) in odd {
            let start = place.index(bytes.len());
            bytes[start..].iter_mut().take(2).for_each(|own| *own = byte);
        }
        dense(dtype, &shape, &order, offset, &bytes)
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_order_of_strides_equals_the_reference_with_the_same_bits_each_time(tensor in any_dense_tensor()) {
        let mut queue = late_queue();
        let [first, second] = [(); 2].map(|()| tensor.read(&mut queue, None));
        tensor.assert_is(&first);
        let printed = |observation: Observation| format!("{:?}", observation.outcome().unwrap().fingerprint);
        prop_assert_eq!(printed(first), printed(second));
    }

    #[test]
    fn a_followed_tensor_may_change_its_strides(
        strided in any_dense_tensor(),
        subject in select(&[Subject::Gradient, Subject::Update][..]),
    ) {
        let (mut queue, mut cpu, mut previous_norm) = (late_queue(), Reader::default(), 0.0);
        let followed = Some(Followed { name: "x", subject });
        let in_order = strided.in_logical_order();
        let reversed: Vec<u8> = in_order.rchunks(strided.dtype.size()).flatten().copied().collect();
        for tensor in [&strided, &Owned::contiguous(strided.dtype, &reversed), &strided] {
            let view = TensorView { dtype: tensor.dtype, shape: &tensor.shape, bytes: &tensor.in_logical_order() };
            let (found, right) = (tensor.read(&mut queue, followed), cpu.read_on_host(view, followed).unwrap());
            tensor.assert_is(&found);
            let (found, right) = (found.outcome().unwrap(), right.outcome().unwrap());
            prop_assert!(found.change.agrees_with(&right.change, previous_norm), "{:?} against {:?}", found.change, right.change);
            previous_norm = right.fingerprint.norm();
        }
    }

    #[test]
    fn a_strided_shard_equals_the_cpus(
        tensor in any_dense_tensor(),
        start in select(&[0u64, 3, 32, 992, 1280, 4096, 5 << 32][..]),
        (run, stride) in select(&[(1u64 << 40, 1u64 << 40), (1 << 40, 1 << 40), (4096, 12288), (96, 160)][..]),
    ) {
        let (at, bytes) = (Placement { start, run, stride }, tensor.in_logical_order());
        let right = Fingerprint::of_shard(tensor.dtype, &bytes, at, 1);
        let part = Some(Part { whole: vec![1 << 41], at: Some(at), is_copy: false, is_term: false });
        let found = Owned { part, ..tensor }.read(&mut late_queue(), None).outcome().unwrap().fingerprint;
        prop_assert!(found.agrees_with(&right, bytes.len()), "{found:?} against {right:?}");
    }
}

#[test]
fn the_usual_layouts_leave_nothing_to_the_careful_loop() {
    let layouts: [(&[u64], &[usize]); 11] = [
        (&[8192], &[0]),
        (&[2, 3, 32, 32], CHANNELS_LAST),
        (&[2, 64, 28, 28], CHANNELS_LAST),
        (&[2, 64, 14, 14], CHANNELS_LAST),
        (&[3, 96, 7, 7], CHANNELS_LAST),
        (&[5, 64, 3, 3], CHANNELS_LAST),
        (&[2, 32, 3, 5, 17], &[0, 2, 3, 4, 1]),
        (&[100, 768], &[1, 0]),
        (&[32, 1001], &[1, 0]),
        (&[2, 4, 24, 64], &[0, 2, 1, 3]),
        (&[2, 3, 5, 4, 4, 8], &[0, 2, 4, 1, 3, 5]),
    ];
    for (dtype, (shape, order)) in FAST.into_iter().flat_map(|dtype| layouts.map(|layout| (dtype, layout))) {
        for followed in [None, Some(Followed { name: "x", subject: Subject::Gradient })] {
            assert_eq!(careful_bytes(&ordinary(dtype, shape, order), followed), 0, "{dtype}{shape:?}");
        }
    }
}

#[test]
fn every_byte_of_every_8_bit_type_has_its_value_on_every_route() {
    for (dtype, byte) in
        dtypes().filter(|dtype| dtype.size() == 1).flat_map(|dtype| (0..=255).map(move |byte| (dtype, byte)))
    {
        let magnitude = dtype.decode(u64::from(byte)).abs();
        let is_ordinary = magnitude == 0.0 || (libm::scalbn(1.0, -56)..LARGE).contains(&magnitude);
        for (shape, order) in [([16, 256], [0, 1]), ([16, 256], [1, 0]), ([128, 32], [1, 0])] {
            let careful = careful_bytes(&dense(dtype, &shape, &order, 0, &[byte; 4096]), None);
            assert_eq!(careful, if is_ordinary { 0 } else { 4096 }, "{dtype}: {byte}");
        }
    }
}

#[test]
fn a_lone_nan_is_seen_anywhere_and_sends_only_its_neighbours_to_the_careful_loop() {
    let layouts: [(&[u64], &[usize], u64); 4] = [
        (&[8, 256], &[1, 0], 256),
        (&[32, 60], &[1, 0], 32),
        (&[2, 64, 32], &[1, 0, 2], 64),
        (&[4096], &[0], 64),
    ];
    for (dtype, (shape, order, most)) in
        FAST.into_iter().flat_map(|dtype| layouts.map(|layout| (dtype, layout)))
    {
        for index in (0..element_count(shape) as usize).step_by(37) {
            let mut tensor = ordinary(dtype, shape, order);
            bytemuck::cast_slice_mut::<_, u8>(&mut tensor.memory)[index * dtype.size()..][..dtype.size()]
                .fill(0xff);
            let values = careful_bytes(&tensor, None) / dtype.size() as u64;
            assert!((32..=most).contains(&values), "{dtype}{shape:?}: {values} for a NaN at {index}");
        }
    }
}

#[test]
fn the_norm_of_gathered_values_holds_at_every_scale() {
    let (mut queue, values) = (late_queue(), uniform(2, 2048));
    for (dtype, exponent) in
        (-149..127).step_by(3).flat_map(|exponent| [(Dtype::Float32, exponent), (Dtype::Bfloat16, exponent)])
    {
        let narrow = |&value: &f32| libm::scalbnf(value, exponent).to_le_bytes()[4 - dtype.size()..].to_vec();
        let tensor = dense(dtype, &[32, 64], &[1, 0], 0, &values.iter().flat_map(narrow).collect::<Vec<_>>());
        tensor.assert_is(&tensor.read(&mut queue, None));
    }
}

#[test]
fn a_gathered_tensor_of_two_pieces_equals_the_cpus_fingerprint() {
    // Its outermost dimension is expanded, so that it needs little memory.
    let (dtype, repeats) = (Dtype::Int8, 1360);
    let matrix = ordinary(dtype, &[992, 100], &[1, 0]);
    let right = Fingerprint::of(dtype, &matrix.in_logical_order().repeat(repeats));
    let tensor = Owned { shape: vec![repeats as u64, 992, 100], strides: vec![0, 1, 992], ..matrix };
    let mut queue = late_queue();
    let found = tensor.read(&mut queue, None);
    assert!(found.outcome().unwrap().fingerprint.agrees_with(&right, 1 << 27));
    assert_eq!(queue.traffic().careful_bytes, 0);
}
