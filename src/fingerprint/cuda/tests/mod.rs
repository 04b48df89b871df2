#![allow(unsafe_code)]

mod kernel;
mod queue;
mod routes;
mod shards;

use super::emulator::Emulator;
use super::*;
use crate::fingerprint::tests::{dtypes, noise, uniform};
use crate::fingerprint::*;

/// A tensor that owns its memory.
#[derive(Debug)]
struct Owned {
    dtype: Dtype,
    shape: Vec<u64>,
    strides: Vec<u64>,
    /// It is aligned for vectors, and the tensor begins `offset` bytes into it.
    memory: Vec<u128>,
    offset: usize,
    part: Option<Part>,
}

impl Owned {
    fn new(dtype: Dtype, shape: Vec<u64>, strides: Vec<u64>, offset: usize, bytes: &[u8]) -> Self {
        let mut memory = vec![0; (offset + bytes.len()).div_ceil(16)];
        bytemuck::cast_slice_mut(&mut memory)[offset..][..bytes.len()].copy_from_slice(bytes);
        Self { dtype, shape, strides, memory, offset, part: None }
    }

    fn contiguous(dtype: Dtype, bytes: &[u8]) -> Self {
        Self::new(dtype, vec![(bytes.len() / dtype.size()) as u64], vec![1], 0, bytes)
    }

    fn floats(values: &[f32]) -> Self {
        Self::contiguous(Dtype::Float32, bytemuck::cast_slice(values))
    }

    fn in_logical_order(&self) -> Vec<u8> {
        let bytes = &bytemuck::cast_slice::<_, u8>(&self.memory)[self.offset..];
        let element = |mut index: u64| {
            let mut place = 0;
            for (size, stride) in self.shape.iter().zip(&self.strides).rev() {
                (place, index) = (place + index % size * stride, index / size);
            }
            &bytes[place as usize * self.dtype.size()..][..self.dtype.size()]
        };
        (0..element_count(&self.shape)).flat_map(element).copied().collect()
    }

    fn start(&self, queue: &mut Queue, stream: u64, followed: Option<Followed>) -> Observation {
        let address = self.memory.as_ptr().expose_provenance() + self.offset;
        let location = Location::Cuda { index: 0, stream };
        // SAFETY: every test keeps its tensors until it has waited for them.
        let live =
            unsafe { LiveTensor::new(self.dtype, &self.shape, Some(&self.strides), address, location) };
        let Reading::Started(observation) = queue.read(live.as_part(self.part.as_ref()), followed).unwrap()
        else {
            panic!("refused")
        };
        observation
    }

    fn read(&self, queue: &mut Queue, followed: Option<Followed>) -> Observation {
        let observation = self.start(queue, 0, followed);
        finish(queue);
        observation
    }

    #[track_caller]
    fn assert_is(&self, observation: &Observation) {
        let bytes = self.in_logical_order();
        let (found, right) =
            (observation.outcome().unwrap().fingerprint, Fingerprint::reference(self.dtype, &bytes));
        let Self { dtype, shape, strides, offset, .. } = self;
        assert!(
            found.agrees_with(&right, bytes.len() / dtype.real().size()),
            "{dtype}{shape:?}, strides {strides:?}, offset {offset}: {found:?} against {right:?}"
        );
    }
}

/// Its launches run only when a transfer depends on them.
fn late_queue() -> Queue {
    let mut emulator = Emulator::default();
    emulator.puts_off_launches = true;
    Queue::new("the emulator", Box::new(emulator)).unwrap()
}

fn finish(queue: &mut Queue) {
    queue.send(Round::default()).unwrap();
    queue.wait_for(Round::default()).unwrap();
}
