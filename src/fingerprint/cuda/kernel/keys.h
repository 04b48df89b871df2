// The keys of `keys.rs`, and the way in which a row is dealt out to the lanes of a warp.
#pragma once
#include "table.h"

constexpr u32 ROW = 1024;
constexpr u32 VECTORS_PER_LANE = ROW / (4 * LANES);

// Neighbouring lanes take neighbouring vectors, so that a warp loads 512 consecutive bytes at once.
constexpr u32 first_word_of(u32 vector, u32 lane) { return 4 * (vector * LANES + lane); }

constexpr u64 mix(u64 state) {
  u64 z = state + 0x9e3779b97f4a7c15;
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
  z = (z ^ z >> 27) * 0x94d049bb133111eb;
  return z ^ z >> 31;
}

struct Key {
  u64 draw;

  constexpr float weight() const {
    float magnitude = 0.875f + float(u32(draw) >> 4 & 0xffff) * 0x1p-18f;
    return draw >> 20 & 1 ? -magnitude : magnitude;
  }
  constexpr u32 turn() const { return draw & 15; }
  constexpr u64 digest() const { return draw | 1; }
};

constexpr Key key_of_row(u64 row) { return {mix(ROW + row)}; }

// The sixteen `TURNS` are the digits of one number, the first at its low end.
constexpr u32 turn_of_column(u32 column) {
  return (0x21748fe3da09b65cull >> 4 * (column / BUCKETS % BUCKETS) ^ column) & 15;
}

struct Columns {
  Vector<u32> digests[ROW / 4];
  Vector<float> weights[ROW / 4];
};

constexpr Columns draw_columns() {
  Columns columns{};
  for (u32 column = 0; column < ROW; column++) {
    Key key{mix(column)};
    columns.digests[column / 4].at[column % 4] = key.draw >> 32 | 1;
    columns.weights[column / 4].at[column % 4] = key.weight();
  }
  return columns;
}

STATIC_DATA Columns COLUMNS = draw_columns();
