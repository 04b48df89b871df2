// Whole rows of an aligned float32, bfloat16 or float16 tensor: nearly all the bytes of a training step.
#pragma once
#include "change.h"
#include "words.h"

// Scaled by this, the squares of an ordinary value neither overflow float32 nor vanish in it, down to the bound.
constexpr float SQUARE_SCALE = 0x1p44f, SMALLEST_PEAK = 0x1p-100f;

template <Format FORMAT> INLINE float value_in(const Vector<u32> &words, u32 index) {
  if (FORMAT == FLOAT32)
    return float_from_bits(words.at[index]);
  u32 word = words.at[index / 2];
  if (FORMAT == BFLOAT16)
    return float_from_bits(index % 2 ? word & 0xffff0000 : word << 16);
  return widen_float16(index % 2 ? word >> 16 : word);
}

// A row of words holds two rows of 16-bit values.
template <Format FORMAT> constexpr u32 VALUE_ROWS = FORMAT == FLOAT32 ? 1 : 2;
constexpr u32 VALUES_PER_LANE = ROW / LANES;

template <Format FORMAT> INLINE u32 column_of(u32 value, u32 lane) {
  constexpr u32 PER_VECTOR = 4 * VALUE_ROWS<FORMAT>;
  return first_word_of(value / PER_VECTOR, lane) * VALUE_ROWS<FORMAT> + value % PER_VECTOR;
}

// The statistics and the sketch in float32, on the bet that every value is ordinary.
class OrdinarySums {
  // The turns repeat every 256 columns, so a lane's values of a row fall into eight buckets.
  static constexpr u32 BUCKETS_PER_LANE = 8;

  const Share &share;
  float min = infinity(), max = -infinity(), sum = 0, squares = 0;

  INLINE float &sketch(u32 bucket) const { return share.block.sketches[bucket][share.thread]; }

public:
  INLINE explicit OrdinarySums(const Share &share) : share(share) {
    UNROLLED for (u32 bucket = 0; bucket < BUCKETS; bucket++)
      sketch(bucket) = 0;
  }

  // False if the bet was lost, and then nothing of this lane's part of the row has been added.
  template <Format FORMAT>
  INLINE bool add(u64 row, const Vector<u32> (&vectors)[VECTORS_PER_LANE],
                  const Vector<float> (&weights)[VALUES_PER_LANE / 4]) {
    constexpr u32 PER_VECTOR = 4 * VALUE_ROWS<FORMAT>;
    float row_min = infinity(), row_max = -infinity(), row_sum = 0, row_squares = 0;
    float weighted[VALUE_ROWS<FORMAT>][BUCKETS_PER_LANE] = {};
    UNROLLED for (u32 index = 0; index < VALUE_ROWS<FORMAT> * VALUES_PER_LANE; index++) {
      float value = value_in<FORMAT>(vectors[index / PER_VECTOR], index % PER_VECTOR);
      float scaled = value * SQUARE_SCALE, weight = weights[index % VALUES_PER_LANE / 4].at[index % 4];
      row_min = least(row_min, value);
      row_max = largest(row_max, value);
      row_sum += value;
      row_squares += scaled * scaled;
      weighted[index / VALUES_PER_LANE][index % BUCKETS_PER_LANE] += value * weight;
    }
    // The extremes pass over a NaN, and the sum does not.
    float peak = largest(row_max, -row_min);
    if (row_sum != row_sum || peak >= float(LARGE) || (peak < SMALLEST_PEAK && peak != 0))
      return false;

    min = least(min, row_min);
    max = largest(max, row_max);
    sum += row_sum;
    squares += row_squares;
    UNROLLED for (u32 half = 0; half < VALUE_ROWS<FORMAT>; half++) {
      Key key = key_of_row(row * VALUE_ROWS<FORMAT> + half);
      UNROLLED for (u32 index = 0; index < BUCKETS_PER_LANE; index++) {
        u32 first = index - index % PER_VECTOR;
        u32 turn = turn_of_column(column_of<FORMAT>(first, share.lane())) ^ key.turn();
        sketch(turn ^ index % PER_VECTOR) += key.weight() * weighted[half][index];
      }
    }
    return true;
  }

  INLINE void report() const {
    share.report(NEGATED_MIN, double(-min));
    share.report(MAX, double(max));
    share.report(SUM, double(sum));
    share.report(ORDINARY_SQUARES, double(squares) * (1.0 / SQUARE_SCALE / SQUARE_SCALE));
    UNROLLED for (u32 bucket = 0; bucket < BUCKETS; bucket++)
      share.report(SKETCHES + bucket, double(sketch(bucket)));
  }
};

class MainLoop {
  const Share &share;
  WordSums words;
  OrdinarySums values;
  ChangeSums change;
  u32 unusual_rows = 0;

  // The row has just been loaded, so it now comes from the cache. Registers would not hold it that long.
  template <Format FORMAT> INLINE void follow(u64 row, const u8 *start) {
    constexpr u32 HALVES = VALUE_ROWS<FORMAT>, AT_ONCE = 4;
    auto *kept = reinterpret_cast<Vector<float> *>(share.piece.previous) + (row * ROW / 4 + share.lane()) * HALVES;
    ROLLED for (u32 first = 0; first < VECTORS_PER_LANE; first += AT_ONCE / HALVES) {
      auto place = [&](u32 index) { return (first + index / HALVES) * LANES * HALVES + index % HALVES; };
      Vector<float> previous[AT_ONCE];
      UNROLLED for (u32 index = 0; index < AT_ONCE; index++)
        previous[index] = kept[place(index)];
      UNROLLED for (u32 index = 0; index < AT_ONCE; index++) {
        Vector<u32> now = load_words(start + 4 * first_word_of(first + index / HALVES, 0));
        UNROLLED for (u32 value = 0; value < 4; value++)
          change.add(value_in<FORMAT>(now, 4 * (index % HALVES) + value), previous[index].at[value]);
        kept[place(index)] = previous[index];
      }
    }
  }

  template <Format FORMAT, bool FOLLOWS> INLINE void read(u32 rows) {
    Vector<u32> keys[VECTORS_PER_LANE];
    Vector<float> weights[VALUES_PER_LANE / 4];
    UNROLLED for (u32 index = 0; index < VECTORS_PER_LANE; index++) {
      keys[index] = COLUMNS.digests[first_word_of(index, share.lane()) / 4];
      weights[index] = COLUMNS.weights[column_of<FORMAT>(4 * index, share.lane()) / 4];
    }
    ROLLED for (u32 index = 0; index < rows; index++) {
      u64 row = share.row(index);
      const u8 *start = share.piece.tensor + 4 * (row * ROW + first_word_of(0, share.lane()));
      Vector<u32> vectors[VECTORS_PER_LANE];
      UNROLLED for (u32 vector = 0; vector < VECTORS_PER_LANE; vector++)
        vectors[vector] = load_words(start + 4 * first_word_of(vector, 0));
      UNROLLED for (u32 vector = 0; vector < VECTORS_PER_LANE; vector++)
        words.add(vector, vectors[vector], keys[vector]);
      u64 whole_row = share.whole_row(index);
      words.end_row(whole_row);
      if (!values.add<FORMAT>(whole_row, vectors, weights))
        unusual_rows |= 1u << index;
      if (FOLLOWS)
        follow<FORMAT>(row, start);
    }
  }

  template <bool FOLLOWS> INLINE void read_any_format(u32 rows) {
    if (share.piece.format == FLOAT32)
      read<FLOAT32, FOLLOWS>(rows);
    else if (share.piece.format == BFLOAT16)
      read<BFLOAT16, FOLLOWS>(rows);
    else
      read<FLOAT16, FOLLOWS>(rows);
  }

public:
  INLINE explicit MainLoop(const Share &share) : share(share), values(share), change(share) {}

  // Reads the first `rows` of the share, and marks those whose values are left to the careful loop.
  INLINE void run(u32 rows) {
    if (share.piece.following == NOT_FOLLOWED) {
      read_any_format<false>(rows);
    } else {
      read_any_format<true>(rows);
      change.report();
    }
    words.report(share);
    values.report();
    share.block.unusual_rows[share.thread] = unusual_rows;
    if (unusual_rows != 0)
      share.block.has_unusual_rows[share.warp] = true;
  }
};
