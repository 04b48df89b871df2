//! Which of the kernel's loops reads a tensor, and how it is dealt out. `kernel/layout.h` follows these routes.

use super::table::Dimension;
use crate::fingerprint::keys::ROW;
use crate::fingerprint::{Dtype, LiveTensor, Placement};

const LANES: u64 = 32;
const VECTOR_BYTES: u64 = 16;
const ROW_BYTES: u64 = 4 * ROW as u64;
const RUN: u64 = 32;
const LONG_RUN: u64 = 256;
const AXES_OF_VECTORS: usize = 4;
const AXES_OF_RUNS: usize = 6;
/// A piece has two bits for the dimension that its lanes go across.
const AXES_TO_GO_ACROSS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Route {
    /// The main loop takes the whole rows of a contiguous tensor if it can, and the careful loop all else.
    Plain,
    /// The innermost dimension holds whole vectors, so the main loop only has to find each one.
    Vectors,
    /// Each lane gathers runs of values. Neighbouring lanes are neighbours along the dimension `across`, or take
    /// neighbouring runs if that is zero. `count` includes the runs for which a lane is idle.
    Runs { length: u64, across: u8, count: u64 },
}

impl Route {
    /// `at` counts values.
    pub fn of(
        tensor: &LiveTensor,
        dimensions: &[Dimension],
        at: Option<Placement>,
        is_followed: bool,
    ) -> Self {
        let (value, address) = (tensor.dtype.real(), tensor.address as u64);
        let (size, values) = (value.size() as u64, tensor.value_count());
        let Some((inner, outer)) = dimensions.split_first() else { return Self::Plain };
        let is_common = size == 1 || matches!(value, Dtype::Float32 | Dtype::Bfloat16 | Dtype::Float16);
        let reach = dimensions.iter().map(|own| (own.size - 1).saturating_mul(own.stride_in_bytes / size));
        let fits_32_bits = values < 1 << 31 && reach.fold(0, u64::saturating_add) < 1 << 32;
        if !is_common || !fits_32_bits || !address.is_multiple_of(size) || dimensions.len() > AXES_OF_RUNS {
            return Self::Plain;
        }

        let at = at.unwrap_or(Placement::WHOLE);
        let is_one_run = at.run == Placement::WHOLE.run;
        let edges = if is_one_run { at.start } else { at.start | at.run | at.stride };
        let starts = outer.iter().fold(address | (inner.size * size), |all, own| all | own.stride_in_bytes);
        let has_vectors = inner.stride_in_bytes == size && starts.is_multiple_of(VECTOR_BYTES);
        let has_whole_rows = edges.is_multiple_of(ROW_BYTES / size);
        if has_vectors && has_whole_rows && !is_followed && dimensions.len() <= AXES_OF_VECTORS {
            return Self::Vectors;
        }
        if !is_one_run || !at.start.is_multiple_of(RUN) || at.start.saturating_add(values) > 1 << 32 {
            return Self::Plain;
        }
        let has_long_runs = size == 1 && !is_followed && (inner.size | at.start).is_multiple_of(LONG_RUN);
        Self::in_runs_of(if has_long_runs { LONG_RUN } else { RUN }, dimensions, values)
    }

    fn in_runs_of(length: u64, dimensions: &[Dimension], values: u64) -> Self {
        let moving =
            dimensions.iter().take(AXES_TO_GO_ACROSS).enumerate().filter(|(_, own)| own.stride_in_bytes > 0);
        let across = moving.min_by_key(|(_, own)| own.stride_in_bytes).map_or(0, |(index, _)| index);
        let line: u64 = dimensions[..across].iter().map(|own| own.size).product();
        // Where over an eighth of the lanes would idle, lines are so short that a block reads many whole ones at once.
        match 8 * line >= 7 * line.next_multiple_of(length) {
            true => Self::Runs { length, across: across as u8, count: values / line * line.div_ceil(length) },
            false => Self::Runs { length, across: 0, count: values.div_ceil(length) },
        }
    }

    /// How many rows the warps have to take, and how many bytes each holds.
    pub fn rows_and_their_bytes(self, values: u64, value_size: u64) -> (u64, u64) {
        match self {
            Self::Plain | Self::Vectors => (values.div_ceil(ROW_BYTES / value_size), ROW_BYTES),
            Self::Runs { length, count, .. } => (count.div_ceil(LANES), LANES * length * value_size),
        }
    }

    /// The fields `route` and `across` of a piece in `kernel/table.h`, as they lie in their byte.
    pub fn bits(self) -> u8 {
        match self {
            Self::Plain => 0,
            Self::Vectors => 1 << 4,
            Self::Runs { length, across, .. } => (2 + u8::from(length == LONG_RUN)) << 4 | across << 6,
        }
    }
}
