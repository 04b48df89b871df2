// What a launch is given and what it gives back. `table.rs` and `record.rs` hold the same layouts.
#pragma once
#include "platform.h"

// The real types of Rust's `Dtype`, in its order.
enum Format : u8 {
  BOOL, UINT8, INT8, UINT16, INT16, UINT32, INT32, UINT64, INT64,
  E4M3FN, E4M3FNUZ, E5M2, E5M2FNUZ, E8M0FNU, FLOAT16, BFLOAT16, FLOAT32, FLOAT64,
};

// How a tensor is held against the step before. The first step ignores what `previous` holds.
enum Following : u8 { NOT_FOLLOWED, FIRST_STEP, GRADIENT, UPDATE };

// How a piece is read, which `route.rs` decides and describes.
enum Route : u8 { PLAIN, VECTORS, RUNS, LONG_RUNS };
constexpr u32 RUN = 32, LONG_RUN = 256;

struct Dimension {
  u64 size;
  u64 stride_in_bytes;
};

// A shard's values come in runs of `run`, and run k begins at the whole tensor's value `start + k * stride`.
struct Placement {
  u64 start, run, stride;

  INLINE u64 index(u64 local) const {
    return local < run ? start + local : start + local / run * stride + local % run;
  }
};

// Consecutive rows of one tensor. A row is 1,024 words, or else a run for each lane.
// Each block reads one tile of them.
struct Piece {
  const u8 *tensor;
  u64 value_count;
  // A float32 for each of the tensor's values.
  float *previous;
  u64 *record;
  u64 first_row;
  u32 rows;
  u32 stamp;
  u16 first_tile;
  u8 rows_per_tile;
  Format format;
  u8 value_size : 4;
  u8 route : 2;
  // The dimension along which neighbouring lanes take their runs, unless it is zero.
  u8 across : 2;
  Following following;
  // The innermost comes first. A contiguous tensor has none.
  u8 first_dimension;
  u8 dimension_count : 7;
  // Whether a `Placement` follows its dimensions, in the room of two more.
  u8 is_placed : 1;

  INLINE bool is_gathered() const { return route >= RUNS; }
  INLINE u32 run_length() const { return route == LONG_RUNS ? LONG_RUN : RUN; }
};

constexpr u32 MOST_PIECES = 56;
constexpr u32 MOST_DIMENSIONS = 56;

struct Table {
  // A record for each tile, and a counter for each piece.
  u64 *tile_records;
  u32 *finished_tiles;
  u32 piece_count;
  u32 tile_count;
  Piece pieces[MOST_PIECES];
  Dimension dimensions[MOST_DIMENSIONS];
};

INLINE Placement placement_of(const Table &table, const Piece &piece) {
  const Dimension *at = table.dimensions + piece.first_dimension + piece.dimension_count;
  return piece.is_placed ? Placement{at[0].size, at[0].stride_in_bytes, at[1].size} : Placement{0, 1ull << 62, 1ull << 62};
}

static_assert(sizeof(Table) == 4056, "table.rs asserts the same size");

constexpr u32 BUCKETS = 16;
constexpr u32 BINS = 16;

// The fields of a record, each of 64 bits.
enum Field : u32 {
  // These are integers, which add. Each tile adds its piece's stamp, and two bins share a field.
  STAMPS, DIGEST, WORD_SUM, WEIGHTED, WORD_SQUARES, NAN_COUNT, INFINITE_COUNT, SIGN_FLIPS,
  CAREFUL_BYTES, HISTOGRAM,
  // These are doubles, of which the largest stays.
  NEGATED_MIN = HISTOGRAM + BINS / 2, MAX, CHANGE_PEAK,
  // These are doubles, which add. The sketch of the large band follows that of the ordinary one.
  SUM, TINY_SQUARES, ORDINARY_SQUARES, LARGE_SQUARES, CHANGE_SQUARES, CHANGE_MAGNITUDES, DOT, SKETCHES,
  FIELDS = 64,
};

// The square of a float64 can overflow or vanish, so those of these values are taken after scaling.
constexpr double TINY = 0x1p-500, TINY_SCALE = 0x1p600;
constexpr double LARGE = 8192, LARGE_SCALE = 0x1p-520;
