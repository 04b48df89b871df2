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

// In the run of this column, place `i` of the second half shares its bucket with this much xor `i` of the first.
constexpr u32 twist_of_run(u32 column) { return 0x337d79d9 >> 4 * (column / RUN % 8) & 15; }

struct Columns {
  Vector<u32> digests[ROW / 4];
  Vector<float> weights[ROW / 4];
};

// Where lanes take runs, the vectors that they load at once lie side by side, in few lines of the cache.
constexpr u32 place_by_run(u32 vector) { return vector % (RUN / 4) * (ROW / RUN) + vector / (RUN / 4); }

// The vector that comes `count` after a run's first.
template <class Element> INLINE Vector<Element> vector_after(const Vector<Element> *first, u32 count) {
  return *reinterpret_cast<const Vector<Element> *>(reinterpret_cast<const u8 *>(first) + 16 * place_by_run(count));
}

// By run, the weights of each first half are twisted, as the gathering loop twists its values.
constexpr Columns draw_columns(bool is_by_run) {
  Columns columns{};
  for (u32 column = 0; column < ROW; column++) {
    Key key{mix(column)};
    auto place = [=](u32 own) { return is_by_run ? place_by_run(own / 4) : own / 4; };
    u32 twisted = is_by_run && column % RUN < RUN / 2 ? column ^ twist_of_run(column) : column;
    columns.digests[place(column)].at[column % 4] = key.draw >> 32 | 1;
    columns.weights[place(twisted)].at[twisted % 4] = key.weight();
  }
  return columns;
}

STATIC_DATA Columns COLUMNS = draw_columns(false), COLUMNS_BY_RUN = draw_columns(true);
