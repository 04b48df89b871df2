// Whole rows of float32, bfloat16, float16 or an 8-bit type, in aligned vectors: most bytes of a training step.
#pragma once
#include "change.h"
#include "ordinary.h"
#include "words.h"

constexpr u32 VALUES_PER_LANE = ROW / LANES;

// A row of words holds as many rows of values as a word holds values.
template <Format FORMAT> INLINE u32 column_of(u32 value, u32 lane) {
  constexpr u32 PER_VECTOR = 4 * VALUES_PER_WORD<FORMAT>;
  return first_word_of(value / PER_VECTOR, lane) * VALUES_PER_WORD<FORMAT> + value % PER_VECTOR;
}

class MainLoop {
  const Share &share;
  WordSums words;
  OrdinarySums values;
  ChangeSums change;
  u64 unusual_quarters = 0;

  // Adds `ROWS` rows of values. False if the bet was lost, and then nothing of this lane's part has been added.
  template <Format FORMAT, u32 ROWS>
  INLINE bool add_values(u64 first_row, const Vector<u32> *vectors, const Vector<float> *weights) {
    // The turns repeat every 256 columns, so a lane's values of a row fall into few buckets.
    constexpr u32 PER_VECTOR = 4 * VALUES_PER_WORD<FORMAT>, BUCKETS_PER_LANE = FORMAT == ANY_BYTE ? 16 : 8;
    constexpr u32 PER_WORD = VALUES_PER_WORD<FORMAT>;
    Bet<FORMAT, FORMAT == FLOAT32 || FORMAT == BFLOAT16> bet;
    float weighted[ROWS][BUCKETS_PER_LANE] = {};
    UNROLLED for (u32 word = 0; word < ROWS * VALUES_PER_LANE / PER_WORD; word++) {
      float own[PER_WORD];
      bet.add(share.block, vectors[word / 4].at[word % 4], own);
      UNROLLED for (u32 place = 0; place < PER_WORD; place++) {
        u32 index = word * PER_WORD + place;
        float weight = weights[index % VALUES_PER_LANE / 4].at[index % 4];
        weighted[index / VALUES_PER_LANE][index % BUCKETS_PER_LANE] += own[place] * weight;
      }
    }
    if (bet.is_lost())
      return false;
    values.add(bet);
    UNROLLED for (u32 row = 0; row < ROWS; row++) {
      Key key = key_of_row(first_row + row);
      UNROLLED for (u32 first = 0; first < BUCKETS_PER_LANE; first += PER_VECTOR)
        values.add_to_sketch<PER_VECTOR>(key, column_of<FORMAT>(first, share.lane()), weighted[row] + first);
    }
    return true;
  }

  // The row has just been loaded, so it now comes from the cache. Registers would not hold it that long.
  template <Format FORMAT> INLINE void follow(u64 row, const u8 *start) {
    constexpr u32 PARTS = VALUES_PER_WORD<FORMAT>, AT_ONCE = 4;
    auto *kept = reinterpret_cast<Vector<float> *>(share.piece.previous) + (row * ROW / 4 + share.lane()) * PARTS;
    ROLLED for (u32 first = 0; first < VECTORS_PER_LANE; first += AT_ONCE / PARTS) {
      auto place = [&](u32 index) { return (first + index / PARTS) * LANES * PARTS + index % PARTS; };
      Vector<float> previous[AT_ONCE];
      UNROLLED for (u32 index = 0; index < AT_ONCE; index++)
        previous[index] = kept[place(index)];
      UNROLLED for (u32 index = 0; index < AT_ONCE; index++) {
        Vector<u32> now = load_words(start + 4 * first_word_of(first + index / PARTS, 0));
        UNROLLED for (u32 value = 0; value < 4; value++)
          change.add(value_in<FORMAT>(share.block, now, 4 * (index % PARTS) + value), previous[index].at[value]);
        kept[place(index)] = previous[index];
      }
    }
  }

  template <Format FORMAT> INLINE const u8 *address_of_strided(u32 word) const {
    constexpr u32 PER_WORD = VALUES_PER_WORD<FORMAT>;
    return share.piece.tensor + u64(share.block.layout.offset_of<AXES_OF_VECTORS>(word * PER_WORD)) * (4 / PER_WORD);
  }

  template <Format FORMAT, Route ROUTE, bool FOLLOWS> INLINE void read(u32 rows) {
    constexpr u32 PER_WORD = VALUES_PER_WORD<FORMAT>;
    Vector<u32> keys[VECTORS_PER_LANE];
    Vector<float> weights[VALUES_PER_LANE / 4];
    UNROLLED for (u32 index = 0; index < VECTORS_PER_LANE; index++) {
      keys[index] = COLUMNS.digests[first_word_of(index, share.lane()) / 4];
      weights[index] = COLUMNS.weights[column_of<FORMAT>(4 * index, share.lane()) / 4];
    }
    ROLLED for (u32 index = 0; index < rows; index++) {
      u64 row = share.row(index), first_word = row * ROW + first_word_of(0, share.lane());
      const u8 *start = share.piece.tensor + 4 * first_word;
      Vector<u32> vectors[VECTORS_PER_LANE];
      UNROLLED for (u32 vector = 0; vector < VECTORS_PER_LANE; vector++) {
        u32 word = first_word_of(vector, 0);
        const u8 *address = ROUTE == VECTORS ? address_of_strided<FORMAT>(first_word + word) : start + 4 * word;
        vectors[vector] = load_words(address);
      }
      UNROLLED for (u32 vector = 0; vector < VECTORS_PER_LANE; vector++)
        words.add(first_word_of(vector, 0), vectors[vector], keys[vector]);
      u64 whole_row = share.whole_row(index);
      words.end_row(whole_row);
      // Registers would not hold the sums of four rows of values, so each of those is a bet of its own.
      if constexpr (FORMAT == ANY_BYTE) {
        UNROLLED for (u32 quarter = 0; quarter < 4; quarter++) {
          if (!add_values<FORMAT, 1>(4 * whole_row + quarter, vectors + quarter * VECTORS_PER_QUARTER, weights))
            unusual_quarters |= 1ull << (4 * index + quarter);
        }
      } else if (!add_values<FORMAT, PER_WORD>(whole_row * PER_WORD, vectors, weights)) {
        unusual_quarters |= quarters_of_row(index);
      }
      if (FOLLOWS)
        follow<FORMAT>(row, start);
    }
  }

  template <Route ROUTE, bool FOLLOWS> INLINE void read_any_format(u32 rows) {
    if (share.piece.format == FLOAT32)
      read<FLOAT32, ROUTE, FOLLOWS>(rows);
    else if (share.piece.format == BFLOAT16)
      read<BFLOAT16, ROUTE, FOLLOWS>(rows);
    else if (share.piece.format == FLOAT16)
      read<FLOAT16, ROUTE, FOLLOWS>(rows);
    else
      read<ANY_BYTE, ROUTE, FOLLOWS>(rows);
  }

public:
  INLINE explicit MainLoop(const Share &share) : share(share), values(share), change(share) {}

  // Reads the first `rows` of the share, and marks those whose values are left to the careful loop.
  INLINE void run(u32 rows) {
    if (share.piece.route == VECTORS) {
      read_any_format<VECTORS, false>(rows);
    } else if (share.piece.following == NOT_FOLLOWED) {
      read_any_format<PLAIN, false>(rows);
    } else {
      read_any_format<PLAIN, true>(rows);
      change.report();
    }
    words.report(share);
    values.report();
    share.leave_to_careful_loop(unusual_quarters);
  }
};
