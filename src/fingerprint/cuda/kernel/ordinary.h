// The statistics and the sketch in float32, on the bet that every value is ordinary.
#pragma once
#include "block.h"

// This stands for every 8-bit format, since the block's table of values tells them apart.
constexpr Format ANY_BYTE = UINT8;

template <Format FORMAT> constexpr u32 VALUES_PER_WORD = FORMAT == FLOAT32 ? 1 : FORMAT == ANY_BYTE ? 4 : 2;

// The value at this place in a word.
template <Format FORMAT> INLINE float value_in(const Block &block, u32 word, u32 place) {
  if (FORMAT == FLOAT32)
    return float_from_bits(word);
  if (FORMAT == ANY_BYTE)
    return look_up(block.byte_values, word, place);
  return widen_half<FORMAT == BFLOAT16>(word, place);
}

template <Format FORMAT> INLINE float value_in(const Block &block, const Vector<u32> &words, u32 index) {
  return value_in<FORMAT>(block, words.at[index / VALUES_PER_WORD<FORMAT>], index % VALUES_PER_WORD<FORMAT>);
}

// Scaled by this, the squares of an ordinary value neither overflow float32 nor vanish in it, down to the bound.
constexpr float SQUARE_SCALE = 0x1p44f, SMALLEST_SCALED_PEAK = 0x1p-56f;

// The sums of a few words' values, which count only once they have all proved ordinary. Without the scale, a value
// takes one instruction less, and the bet is lost already where all are below 2^-56.
template <Format FORMAT, bool IS_SCALED> class Bet {
  // Every value of an 8-bit format is also a bfloat16.
  PairedExtremes<FORMAT != FLOAT16> pairs;
  float lowest = infinity(), highest = -infinity();

public:
  static constexpr float SCALE = IS_SCALED ? SQUARE_SCALE : 1;
  float sum = 0, squares = 0;

  // Gives the word's values back.
  INLINE void add(const Block &block, u32 word, float (&values)[VALUES_PER_WORD<FORMAT>]) {
    UNROLLED for (u32 place = 0; place < VALUES_PER_WORD<FORMAT>; place++) {
      values[place] = value_in<FORMAT>(block, word, place);
      float scaled = values[place] * SCALE;
      sum += values[place];
      squares += scaled * scaled;
    }
    if constexpr (FORMAT == FLOAT32) {
      lowest = least(lowest, values[0]);
      highest = largest(highest, values[0]);
    } else if constexpr (FORMAT == ANY_BYTE) {
      pairs.add(join_high_halves(bits_of(values[0]), bits_of(values[1])));
      pairs.add(join_high_halves(bits_of(values[2]), bits_of(values[3])));
    } else {
      pairs.add(word);
    }
  }

  INLINE float min() const { return FORMAT == FLOAT32 ? lowest : pairs.min(); }
  INLINE float max() const { return FORMAT == FLOAT32 ? highest : pairs.max(); }

  INLINE bool is_lost() const {
    // The extremes pass over a NaN, and the sum does not.
    float peak = largest(max(), -min());
    return sum != sum || peak >= float(LARGE) || (peak < SMALLEST_SCALED_PEAK / SCALE && peak != 0);
  }
};

class OrdinarySums {
  const Share &share;
  float min = infinity(), max = -infinity(), sum = 0, squares = 0;

  INLINE float &sketch(u32 bucket) const { return share.block.sketches[bucket][share.thread]; }

public:
  INLINE explicit OrdinarySums(const Share &share) : share(share) {
    UNROLLED for (u32 bucket = 0; bucket < BUCKETS; bucket++)
      sketch(bucket) = 0;
  }

  template <Format FORMAT, bool IS_SCALED> INLINE void add(const Bet<FORMAT, IS_SCALED> &won) {
    min = least(min, won.min());
    max = largest(max, won.max());
    sum += won.sum;
    squares += won.squares * (SQUARE_SCALE / won.SCALE * (SQUARE_SCALE / won.SCALE));
  }

  // `weighted` holds sums for neighbouring columns from `column` on, which lack only their row's weight.
  template <u32 COUNT> INLINE void add_to_sketch(Key row, u32 column, const float *weighted) {
    // To flip a bit of the bucket is to step up or down, so each address takes one addition to an earlier one.
    u32 turn = turn_of_column(column) ^ row.turn();
    float *sums[COUNT];
    sums[0] = &sketch(turn);
    UNROLLED for (u32 index = 0; index < COUNT; index++) {
      if (u32 bit = index & -index)
        sums[index] = sums[index ^ bit] + (turn & bit ? -int(bit * THREADS) : int(bit * THREADS));
      *sums[index] += row.weight() * weighted[index];
    }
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
