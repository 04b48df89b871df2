//! The kernel's one argument, and how tensors are cut up to fill it. `kernel/table.h` holds the same layouts.

use std::ops::Range;

use super::device::Address;
use super::route::Route;
use crate::fingerprint::keys::ROW;
use crate::fingerprint::{LiveTensor, Placement, Subject, element_count};

/// A kernel's arguments may have 4 KiB. As an argument, the table needs no transfer of its own.
pub const MOST_PIECES: usize = 56;
const MOST_DIMENSIONS: usize = 56;
pub const MOST_TILES: u32 = 4096;

/// Fewer rows would not repay a block's start and end. With more, its float32 sums would lose digits.
const ROWS_PER_TILE: (u64, u64) = (32, 128);
/// A large GPU runs about this many blocks at once.
const TILES_TO_FILL_A_GPU: u64 = 256;
const WARPS: u64 = 8;
/// One block adds up a piece's tiles while the others have left, so a piece must not have too many.
const MOST_ROWS_PER_PIECE: u64 = 1024 * ROWS_PER_TILE.1;

/// Set in a piece's count of dimensions if two more follow them, which hold its placement.
const IS_PLACED: u8 = 0x80;

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Dimension {
    pub size: u64,
    pub stride_in_bytes: u64,
}

#[repr(u8)]
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Following {
    #[default]
    NotFollowed,
    FirstStep,
    Gradient,
    Update,
}

impl From<Subject> for Following {
    fn from(subject: Subject) -> Self {
        match subject {
            Subject::Gradient => Self::Gradient,
            Subject::Update => Self::Update,
        }
    }
}

/// Consecutive rows of one tensor. Keyed by their place in the whole tensor, its pieces add up to it.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Piece {
    tensor: Address,
    value_count: u64,
    pub previous: Address,
    pub record: Address,
    first_row: u64,
    rows: u32,
    pub stamp: u32,
    first_tile: u16,
    rows_per_tile: u8,
    format: u8,
    /// The size takes the low four bits.
    value_size_and_route: u8,
    pub following: Following,
    first_dimension: u8,
    dimension_count: u8,
}

/// Consecutive values of a tensor, with all that a table holds for them beside their pieces.
pub struct Span {
    pub values: Range<u64>,
    pub dimensions: Vec<Dimension>,
    is_placed: bool,
    route: Route,
}

/// A contiguous shard is cut where it first meets a row of its whole tensor, so that the main loop can take the rest.
pub fn spans_of(tensor: &LiveTensor, dimensions: Vec<Dimension>, is_followed: bool) -> Vec<Span> {
    let (count, size) = (tensor.value_count(), tensor.dtype.real().size());
    let at = tensor.part.and_then(|part| part.at);
    let at = at.map(|at| at.in_units(element_count(tensor.shape), tensor.dtype.size() / size));
    let route = Route::of(tensor, &dimensions, at, is_followed);
    let Some(at) = at else { return vec![Span { values: 0..count, dimensions, is_placed: false, route }] };
    let is_contiguous = dimensions.is_empty() && at.run == Placement::WHOLE.run;
    let head = if is_contiguous { count.min(at.start.wrapping_neg() % (4 * ROW / size) as u64) } else { 0 };
    let span = |values: Range<u64>| {
        // One run that is longer than any tensor counts as whole rows.
        let [run, stride] = [at.run, at.stride].map(|length| length.min(1 << 62));
        let placement = [(at.start + values.start, run), (stride, 0)];
        let placement = placement.map(|(size, stride_in_bytes)| Dimension { size, stride_in_bytes });
        Span { values, dimensions: [&dimensions[..], &placement].concat(), is_placed: true, route }
    };
    [0..head, head..count].into_iter().filter(|values| !values.is_empty()).map(span).collect()
}

impl Piece {
    #[cfg(test)]
    pub fn all_of(tensor: &LiveTensor) -> impl ExactSizeIterator<Item = Self> + use<> {
        Self::of_span(
            tensor,
            &Span {
                values: 0..tensor.value_count(),
                dimensions: Vec::new(),
                is_placed: false,
                route: Route::Plain,
            },
        )
    }

    pub fn of_span(tensor: &LiveTensor, span: &Span) -> impl ExactSizeIterator<Item = Self> + use<> {
        let (value, value_count) = (tensor.dtype.real(), span.values.end - span.values.start);
        let (rows, row_bytes) = span.route.rows_and_their_bytes(value_count, value.size() as u64);
        let fewest_rows = ROWS_PER_TILE.0 * 4 * ROW as u64 / row_bytes;
        let rows_per_tile =
            rows.div_ceil(TILES_TO_FILL_A_GPU).next_multiple_of(WARPS).clamp(fewest_rows, ROWS_PER_TILE.1);
        let whole = Self {
            tensor: tensor.address as Address + span.values.start * value.size() as u64,
            dimension_count: if span.is_placed { IS_PLACED } else { 0 },
            value_count,
            rows_per_tile: rows_per_tile as u8,
            format: value as u8,
            value_size_and_route: value.size() as u8 | span.route.bits(),
            ..Self::default()
        };
        (0..rows as usize).step_by(MOST_ROWS_PER_PIECE as usize).map(move |first_row| Self {
            first_row: first_row as u64,
            rows: (rows - first_row as u64).min(MOST_ROWS_PER_PIECE) as u32,
            ..whole
        })
    }

    /// The first piece of a span stands for all its bytes.
    pub fn bytes_of_span(&self) -> u64 {
        if self.first_row == 0 { self.value_count * u64::from(self.value_size_and_route % 16) } else { 0 }
    }

    pub fn tiles(&self) -> u32 {
        self.rows.div_ceil(self.rows_per_tile.into())
    }
}

/// The fewest dimensions that reach the tensor's values in order, innermost first. Contiguous ones need none.
///
/// `None` if a table cannot hold them.
pub fn dimensions_of(tensor: &LiveTensor) -> Option<Vec<Dimension>> {
    let Some(strides) = tensor.strides else { return Some(Vec::new()) };
    let (element_size, value_size) = (tensor.dtype.size() as u64, tensor.dtype.real().size() as u64);
    let within_element = Dimension { size: element_size / value_size, stride_in_bytes: value_size };
    let of_elements = tensor.shape.iter().zip(strides).rev();
    let of_elements = of_elements
        .map(|(&size, stride)| Dimension { size, stride_in_bytes: stride.wrapping_mul(element_size) });

    let mut merged: Vec<Dimension> = Vec::new();
    for outer in [within_element].into_iter().chain(of_elements).filter(|dimension| dimension.size > 1) {
        match merged.last_mut() {
            Some(inner) if inner.size * inner.stride_in_bytes == outer.stride_in_bytes => {
                inner.size *= outer.size;
            }
            _ => merged.push(outer),
        }
    }
    if matches!(merged[..], [only] if only.stride_in_bytes == value_size) {
        merged.clear();
    }
    (merged.len() + 2 <= MOST_DIMENSIONS).then_some(merged)
}

#[repr(C)]
#[derive(Clone)]
pub struct Table {
    pub tile_records: Address,
    pub finished_tiles: Address,
    piece_count: u32,
    tile_count: u32,
    pieces: [Piece; MOST_PIECES],
    dimensions: [Dimension; MOST_DIMENSIONS],
}

const _: () = assert!(size_of::<Table>() == 4056, "kernel/table.h asserts the same size");

impl Default for Table {
    fn default() -> Self {
        Self {
            tile_records: 0,
            finished_tiles: 0,
            piece_count: 0,
            tile_count: 0,
            pieces: [Piece::default(); MOST_PIECES],
            dimensions: [Dimension::default(); MOST_DIMENSIONS],
        }
    }
}

impl Table {
    /// A launch has a block for each.
    pub fn tiles(&self) -> u32 {
        self.tile_count
    }

    pub fn has_room_for(&self, piece: &Piece, dimensions: &[Dimension]) -> bool {
        (self.piece_count as usize) < MOST_PIECES
            && self.tile_count + piece.tiles() <= MOST_TILES
            && self.dimensions_in_use() + dimensions.len() <= MOST_DIMENSIONS
    }

    pub fn push(&mut self, piece: Piece, dimensions: &[Dimension]) {
        let first_dimension = self.dimensions_in_use();
        self.dimensions[first_dimension..][..dimensions.len()].copy_from_slice(dimensions);
        self.pieces[self.piece_count as usize] = Piece {
            first_tile: self.tile_count as u16,
            first_dimension: first_dimension as u8,
            dimension_count: dimensions.len() as u8 + piece.dimension_count
                - 2 * (piece.dimension_count / IS_PLACED),
            ..piece
        };
        self.piece_count += 1;
        self.tile_count += piece.tiles();
    }

    pub fn clear(&mut self) {
        (self.piece_count, self.tile_count) = (0, 0);
    }

    fn dimensions_in_use(&self) -> usize {
        let last = self.pieces[..self.piece_count as usize].last();
        let end = |last: &Piece| {
            last.first_dimension + last.dimension_count % IS_PLACED + 2 * (last.dimension_count / IS_PLACED)
        };
        last.map_or(0, end).into()
    }
}
