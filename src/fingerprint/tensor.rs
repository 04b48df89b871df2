//! A tensor as it is handed over to be read.

use anyhow::{Result, ensure};

use super::{Dtype, Part};

/// A tensor's dimensions.
pub type Shape = Vec<u64>;

/// The number of elements in a tensor of this shape.
pub fn element_count(shape: &[u64]) -> u64 {
    shape.iter().fold(1, |count, &size| count.saturating_mul(size))
}

/// A tensor's elements, little-endian and in row-major order.
#[derive(Clone, Copy)]
pub struct TensorView<'a> {
    pub dtype: Dtype,
    pub shape: &'a [u64],
    pub bytes: &'a [u8],
}

impl TensorView<'_> {
    /// Refuses bytes that do not fit the dtype and the shape.
    pub fn check(&self) -> Result<()> {
        let Self { dtype, shape, bytes } = self;
        let expected = element_count(shape).checked_mul(dtype.size() as u64);
        ensure!(expected == Some(bytes.len() as u64), "{} bytes do not fit {dtype}{shape:?}", bytes.len());
        Ok(())
    }
}

/// Whose memory a tensor is in.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Location {
    Cpu,
    /// `stream` is the handle of the stream that the tensor is to be read on.
    Cuda {
        index: u32,
        stream: u64,
    },
}

/// A tensor in a running job's own memory.
#[derive(Clone, Copy)]
pub struct LiveTensor<'a> {
    pub(super) dtype: Dtype,
    pub(super) shape: &'a [u64],
    pub(super) strides: Option<&'a [u64]>,
    pub(super) address: usize,
    pub(super) location: Location,
    pub(super) part: Option<&'a Part>,
}

#[allow(unsafe_code)]
impl<'a> LiveTensor<'a> {
    /// `strides` count elements, and are `None` for a contiguous tensor.
    ///
    /// # Safety
    ///
    /// Every element must lie in memory of `location`. That memory must not be freed or written until the
    /// [`Reader`](super::Reader) that is given the tensor has next been told to launch. On a GPU, work that is
    /// put on the same stream after that may free or write it.
    pub unsafe fn new(
        dtype: Dtype,
        shape: &'a [u64],
        strides: Option<&'a [u64]>,
        address: usize,
        location: Location,
    ) -> Self {
        Self { dtype, shape, strides, address, location, part: None }
    }

    /// The same, as this part of a larger tensor.
    pub fn as_part(self, part: Option<&'a Part>) -> Self {
        Self { part, ..self }
    }

    /// Its bytes, if it is contiguous and on the CPU.
    pub fn view(&self) -> Option<TensorView<'a>> {
        if self.location != Location::Cpu || self.strides.is_some() {
            return None;
        }
        let bytes = match element_count(self.shape) as usize * self.dtype.size() {
            0 => &[][..],
            // SAFETY: the caller of `new` has promised these bytes.
            length => unsafe {
                std::slice::from_raw_parts(std::ptr::with_exposed_provenance(self.address), length)
            },
        };
        Some(TensorView { dtype: self.dtype, shape: self.shape, bytes })
    }

    /// How many real values it holds.
    pub(super) fn value_count(&self) -> u64 {
        element_count(self.shape).saturating_mul((self.dtype.size() / self.dtype.real().size()) as u64)
    }
}
