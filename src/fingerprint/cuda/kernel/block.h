// What the threads of a block share, and how their sums become one record.
#pragma once
#include "keys.h"

constexpr u32 MOST_ROWS_PER_TILE = 128;

struct Block {
  // Each thread has a column of these two. Registers cannot be indexed by a bucket or a bin.
  float sketches[BUCKETS][THREADS];
  u16 histograms[BINS][THREADS];
  // Each thread's rows that hold a value which float32 cannot sum, one bit for each.
  u32 unusual_rows[THREADS];
  bool has_unusual_rows[WARPS];
  // Each warp has a record for the main loop and one for the careful loop.
  u64 records[2 * WARPS][FIELDS];
  bool is_last;
  // For each of the tile's rows that the main loop takes, the row of the whole tensor that it is.
  u64 whole_rows[MOST_ROWS_PER_TILE];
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

  // Every lane of the warp must call this, once for each field.
  INLINE void report(u32 field, u64 value) const {
    fold_lanes(record[field], value, [=](u64 a, u64 b) { return combine(field, a, b); });
  }
  INLINE void report(u32 field, double value) const { report(field, bits_of(value)); }
};
