//! Before a device reads a job's tensors, it must give the CPU's results for known ones of every dtype.

use anyhow::{Result, anyhow, bail, ensure};
use serde::Deserialize;

use super::queue::Queue;
use crate::fingerprint::keys::{self, ROW};
use crate::fingerprint::{
    Dtype, Followed, LiveTensor, Location, Observation, Reader, Reading, Round, Subject, TensorView,
};

const VECTORS: &str = include_str!("../../../tests/data/fingerprint-vectors.jsonl");
/// Three tiles and a broken row.
const LONG: usize = 70 * 4 * ROW + 12;
/// The vectors are shorter even with gaps between their elements.
const ROOM: usize = LONG;

/// One of the committed test vectors.
#[derive(Deserialize)]
struct TestVector {
    dtype: Dtype,
    bytes: usize,
    mask: u8,
    digest_sum_weighted_squares_set: Vec<String>,
}

/// Returns the queue as it was, unless it fails.
pub fn run(mut queue: Queue) -> Result<Queue> {
    let room = queue.device.require(ROOM)?;
    let outcome = Test { queue: &mut queue, room, cpu: Reader::default() }.all();
    outcome.map_err(|error| queue.failure().map_or(error, |cause| anyhow!(cause.to_owned())))?;
    // What the test has allocated stays, since to free it would wait for the job's own work.
    queue.previous = Default::default();
    queue.transfers.traffic = Default::default();
    Ok(queue)
}

fn noise(length: usize, mask: u8) -> Vec<u8> {
    (0..length as u64).map(|index| keys::mix(index) as u8 & mask).collect()
}

struct Test<'a> {
    queue: &'a mut Queue,
    room: u64,
    cpu: Reader,
}

impl Test<'_> {
    fn all(&mut self) -> Result<()> {
        for (index, line) in VECTORS.lines().enumerate() {
            let TestVector { dtype, bytes, mask, digest_sum_weighted_squares_set: sums } =
                serde_json::from_str(line)?;
            let content = noise(bytes, mask);
            let digest = self.check(dtype, &content, 1, None)?.outcome()?.fingerprint.digest();
            ensure!(sums.first() == Some(&format!("{digest:016x}")), "the digest of {dtype} is wrong");
            self.check_two_steps(&format!("vector {index}"), dtype, content, 2)?;
        }
        for dtype in [Dtype::Float32, Dtype::Bfloat16, Dtype::Float16] {
            // The mask leaves only ordinary values, which the main loop takes, and one word is then a NaN.
            let mut content = noise(LONG, 0xbf);
            content[LONG / 8 * 4..][..4].fill(0xff);
            self.check(dtype, &content, 1, None)?;
            self.check_two_steps(&dtype.to_string(), dtype, content, 1)?;
        }
        Ok(())
    }

    fn check_two_steps(&mut self, name: &str, dtype: Dtype, content: Vec<u8>, stride: usize) -> Result<()> {
        let reversed: Vec<u8> = content.rchunks(dtype.size()).flatten().copied().collect();
        for (content, subject) in
            [(&reversed, Subject::Gradient), (&content, Subject::Gradient), (&reversed, Subject::Update)]
        {
            self.check(dtype, content, stride, Some(Followed { name, subject }))?;
        }
        Ok(())
    }

    fn check(
        &mut self,
        dtype: Dtype,
        content: &[u8],
        stride: usize,
        followed: Option<Followed>,
    ) -> Result<Observation> {
        let shape = [(content.len() / dtype.size()) as u64];
        let right = self.cpu.read_on_host(TensorView { dtype, shape: &shape, bytes: content }, followed)?;
        let found = self.read_on_device(dtype, content, stride, followed)?;
        let (own, right) = (found.outcome()?, right.outcome()?);
        ensure!(
            own.fingerprint.same_bits(&right.fingerprint),
            "the digest or the locator of {dtype} is wrong"
        );
        let values = content.len() / dtype.real().size();
        ensure!(own.fingerprint.agrees_with(&right.fingerprint, values), "a statistic of {dtype} is wrong");
        ensure!(
            own.change.agrees_with(&right.change, right.fingerprint.norm()),
            "a sum over the change of {dtype} since the step before is wrong"
        );
        Ok(found)
    }

    #[allow(unsafe_code)]
    fn read_on_device(
        &mut self,
        dtype: Dtype,
        content: &[u8],
        stride: usize,
        followed: Option<Followed>,
    ) -> Result<Observation> {
        let mut spaced = vec![0x55; content.len() * stride];
        for (place, element) in spaced.chunks_mut(dtype.size() * stride).zip(content.chunks(dtype.size())) {
            place[..element.len()].copy_from_slice(element);
        }
        ensure!(spaced.len() <= ROOM, "a test vector is too long");
        self.queue.device.upload(self.room, &spaced)?;
        let (shape, strides) = ([(content.len() / dtype.size()) as u64], [stride as u64]);
        let location = Location::Cuda { index: 0, stream: self.queue.device.own_stream().0 };
        // SAFETY: the elements have just been put there, and the launch has ended when this function returns.
        let tensor = unsafe { LiveTensor::new(dtype, &shape, Some(&strides), self.room as usize, location) };
        let Reading::Started(observation) = self.queue.read(tensor, followed)? else {
            bail!("it has no memory free")
        };
        self.queue.send(Round::default())?;
        self.queue.wait_for(Round::default())?;
        Ok(observation)
    }
}
