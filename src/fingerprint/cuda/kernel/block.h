// What the threads of a block share, and how their sums become one record.
#pragma once
#include "keys.h"
#include "layout.h"

constexpr u32 MOST_ROWS_PER_TILE = 128;

constexpr u32 VECTORS_PER_QUARTER = VECTORS_PER_LANE / 4;
constexpr u64 quarters_of_row(u32 index) { return 15ull << 4 * index; }

struct Block {
  // Each thread has a column of these two. Registers cannot be indexed by a bucket or a bin.
  float sketches[BUCKETS][THREADS];
  u16 histograms[BINS][THREADS];
  // What each thread leaves to the careful loop, with a bit for each quarter of each of its rows.
  u64 unusual_quarters[THREADS];
  bool has_unusual_rows[WARPS];
  // Each warp has a record for its fast loop and one for the careful loop.
  u64 records[2 * WARPS][FIELDS];
  bool is_last;
  // For each of the tile's rows that the main loop takes, the row of the whole tensor that it is.
  u64 whole_rows[MOST_ROWS_PER_TILE];
  // What each byte stands for, in an 8-bit format.
  float byte_values[256];
  Layout layout;
};

INLINE u64 identity_of(u32 field) { return field == NEGATED_MIN || field == MAX ? bits_of(-infinity()) : 0; }

INLINE u64 combine(u32 field, u64 a, u64 b) {
  double left = double_from_bits(a), right = double_from_bits(b);
  return field < NEGATED_MIN ? a + b : bits_of(field >= SUM ? left + right : right > left ? right : left);
}

// One thread's share of a tile. Its warp takes every eighth row, from its own number on.
struct Share {
  Block &block;
  const Piece &piece;
  u64 *record;
  u32 thread, warp;
  u64 first_row;
  u32 rows;

  INLINE u32 lane() const { return thread % LANES; }
  INLINE u64 whole_row(u32 index) const { return block.whole_rows[warp + index * WARPS]; }
  INLINE u64 row(u32 index) const { return first_row + index * WARPS; }
  INLINE u32 run_number(u32 index) const { return u32(row(index)) * LANES + lane(); }

  INLINE void leave_to_careful_loop(u64 quarters) const {
    block.unusual_quarters[thread] = quarters;
    if (quarters != 0)
      block.has_unusual_rows[warp] = true;
  }

  // Every lane of the warp must call this, once for each field.
  INLINE void report(u32 field, u64 value) const {
    fold_lanes(record[field], value, [=](u64 a, u64 b) { return combine(field, a, b); });
  }
  INLINE void report(u32 field, double value) const { report(field, bits_of(value)); }
};
