//! Before a device reads a job's tensors, it must give the CPU's results for known ones of every dtype.

use anyhow::{Result, anyhow, bail, ensure};
use serde::Deserialize;

use super::queue::Queue;
use crate::fingerprint::keys::{self, ROW};
use crate::fingerprint::{
    Dtype, Followed, LiveTensor, Location, Observation, Reader, Reading, Round, Subject, TensorView,
    element_count,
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

/// The shapes and strides of tensors that take each route of `route.rs`.
const STRIDED: [([u64; 3], [u64; 3]); 4] = [
    // Channels last, with lines that end within a run.
    ([2, 40, 60], [2400, 1, 40]),
    // A convolution's weight, with runs that cross from one filter to the next.
    ([9, 35, 9], [315, 1, 35]),
    // Transposed, with long runs.
    ([1, 33, 256], [0, 1, 33]),
    // Attention's heads, with whole vectors.
    ([5, 37, 48], [48, 240, 1]),
];

/// Where a tensor's elements lie in the device's memory.
#[derive(Clone, Copy)]
struct Layout<'a> {
    shape: &'a [u64],
    strides: &'a [u64],
}

impl Layout<'_> {
    fn place_of(self, mut index: u64) -> usize {
        let mut place = 0;
        for (size, stride) in self.shape.iter().zip(self.strides).rev() {
            (place, index) = (place + index % size * stride, index / size);
        }
        place as usize
    }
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
            let shape = &[(bytes / dtype.size()) as u64];
            let digest = self
                .check(dtype, &content, Layout { shape, strides: &[1] }, None)?
                .outcome()?
                .fingerprint
                .digest();
            ensure!(sums.first() == Some(&format!("{digest:016x}")), "the digest of {dtype} is wrong");
            self.check_two_steps(
                &format!("vector {index}"),
                dtype,
                content,
                Layout { shape, strides: &[2] },
            )?;
        }
        for dtype in [Dtype::Float32, Dtype::Bfloat16, Dtype::Float16, Dtype::Float8E4m3fn] {
            self.check_fast_loop(dtype, Layout { shape: &[(LONG / dtype.size()) as u64], strides: &[1] })?;
            for (shape, strides) in &STRIDED {
                self.check_fast_loop(dtype, Layout { shape, strides })?;
            }
        }
        Ok(())
    }

    fn check_fast_loop(&mut self, dtype: Dtype, layout: Layout) -> Result<()> {
        // The mask leaves only ordinary values, which the fast loops take, and one word is then a NaN.
        let bytes = element_count(layout.shape) as usize * dtype.size();
        let mut content = noise(bytes, 0xbf);
        content[bytes / 8 * 4..][..4].fill(0xff);
        self.check(dtype, &content, layout, None)?;
        self.check_two_steps(&format!("{dtype}{:?}", layout.shape), dtype, content, layout)?;
        Ok(())
    }

    fn check_two_steps(&mut self, name: &str, dtype: Dtype, content: Vec<u8>, layout: Layout) -> Result<()> {
        let reversed: Vec<u8> = content.rchunks(dtype.size()).flatten().copied().collect();
        for (content, subject) in
            [(&reversed, Subject::Gradient), (&content, Subject::Gradient), (&reversed, Subject::Update)]
        {
            self.check(dtype, content, layout, Some(Followed { name, subject }))?;
        }
        Ok(())
    }

    fn check(
        &mut self,
        dtype: Dtype,
        content: &[u8],
        layout: Layout,
        followed: Option<Followed>,
    ) -> Result<Observation> {
        let right =
            self.cpu.read_on_host(TensorView { dtype, shape: layout.shape, bytes: content }, followed)?;
        let found = self.read_on_device(dtype, content, layout, followed)?;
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
        layout: Layout,
        followed: Option<Followed>,
    ) -> Result<Observation> {
        let mut spaced = Vec::new();
        for (index, element) in (0..).zip(content.chunks(dtype.size())) {
            let start = layout.place_of(index) * element.len();
            spaced.resize(spaced.len().max(start + element.len()), 0x55);
            spaced[start..][..element.len()].copy_from_slice(element);
        }
        ensure!(spaced.len() <= ROOM, "a test vector is too long");
        self.queue.device.upload(self.room, &spaced)?;
        let Layout { shape, strides } = layout;
        let location = Location::Cuda { index: 0, stream: self.queue.device.own_stream().0 };
        // SAFETY: the elements have just been put there, and the launch has ended when this function returns.
        let tensor = unsafe { LiveTensor::new(dtype, shape, Some(strides), self.room as usize, location) };
        let Reading::Started(observation) = self.queue.read(tensor, followed)? else {
            bail!("it has no memory free")
        };
        self.queue.send(Round::default())?;
        self.queue.wait_for(Round::default())?;
        Ok(observation)
    }
}
