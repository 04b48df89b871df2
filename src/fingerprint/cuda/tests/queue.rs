//! What the queue launches, sends and waits for.

use super::*;
use crate::fingerprint::cuda::device::{PAGES, RECORDS_PER_PAGE};
use crate::fingerprint::cuda::table::MOST_PIECES;

fn counts(queue: &Queue) -> [u64; 3] {
    let Traffic { launches, transfers, waits, .. } = queue.traffic();
    [launches, transfers, waits]
}

#[test]
fn a_step_shares_its_launches_and_comes_back_in_one_transfer_without_a_wait() {
    let (mut queue, tensor) = (late_queue(), Owned::floats(&uniform(1, 100)));
    let observations: Vec<_> = (0..=2 * MOST_PIECES).map(|_| tensor.start(&mut queue, 0, None)).collect();
    queue.send(Round::default()).unwrap();
    assert!(!queue.has_arrived(Round::default()).unwrap() && !observations[0].has_arrived());
    assert!(queue.has_arrived(Round::default()).unwrap());
    observations.iter().for_each(|observation| tensor.assert_is(observation));
    assert_eq!(counts(&queue), [3, 1, 0]);
}

#[test]
fn the_transfer_waits_for_every_stream_though_they_outnumber_the_workspaces() {
    let mut queue = late_queue();
    let tensors: Vec<_> = (0..23).map(|seed| Owned::floats(&uniform(seed, 40_000))).collect();
    let on_stream = |(stream, tensor): (u64, &Owned)| tensor.start(&mut queue, stream % 11, None);
    let observations: Vec<_> = (0..).zip(&tensors).map(on_stream).collect();
    finish(&mut queue);
    tensors.iter().zip(&observations).for_each(|(tensor, observation)| tensor.assert_is(observation));
    assert_eq!(counts(&queue), [23, 1, 1]);
}

#[test]
fn the_host_waits_only_once_it_is_all_pages_ahead_and_no_record_is_overwritten() {
    let mut queue = late_queue();
    let tensors: Vec<_> = (0..7).map(|value| Owned::floats(&[value as f32])).collect();
    let mut observations = Vec::new();
    for tensor in tensors.iter().cycle().take((PAGES + 2) * RECORDS_PER_PAGE) {
        assert_eq!(queue.traffic().waits == 0, observations.len() <= PAGES * RECORDS_PER_PAGE);
        observations.push(tensor.start(&mut queue, 0, None));
    }
    finish(&mut queue);
    for (index, observation) in observations.iter().enumerate() {
        assert_eq!(observation.number().unwrap(), (index % 7) as f64);
    }
}

#[test]
fn a_followed_tensor_that_changes_its_size_starts_anew() {
    let mut queue = late_queue();
    let followed = Some(Followed { name: "x", subject: Subject::Update });
    let tensors = [&[1.0; 3][..], &[2.0; 3], &[5.0; 4], &[7.0; 4]].map(Owned::floats);
    let observations = tensors.each_ref().map(|tensor| {
        let observation = tensor.start(&mut queue, 0, followed);
        queue.launch().unwrap();
        observation
    });
    finish(&mut queue);
    assert_eq!(observations.map(|seen| seen.outcome().unwrap().change.squares), [0.0, 3.0, 0.0, 16.0]);
}

#[test]
fn a_round_arrives_apart_from_the_next() {
    let mut reader = Reader::new(KernelUse::Always);
    let read = |reader: &mut Reader, value: &f32| {
        let address = std::ptr::from_ref(value).expose_provenance();
        // SAFETY: the value outlives the launch that sending starts.
        let tensor = unsafe { LiveTensor::new(Dtype::Float32, &[], None, address, Location::Cpu) };
        let Reading::Started(observation) = reader.read(tensor, None).unwrap() else { panic!("refused") };
        (observation, reader.send().unwrap())
    };
    let [(first, early), (second, late)] = [1.0, 2.0].map(|value| read(&mut reader, &value));
    reader.wait_for(early).unwrap();
    assert_eq!((first.number().unwrap(), second.has_arrived()), (1.0, false));
    reader.wait_for(late).unwrap();
    assert_eq!((second.number().unwrap(), reader.take_warnings()), (2.0, vec![]));
}
