// A tensor whose neighbours in memory are far apart in its own order, as when it is channels last or transposed.
//
// A warp's loads go across the tensor's lines, in the order of memory. Over several loads each lane gathers a run
// of one line, whose words and values share a row's keys.
#pragma once
#include "change.h"
#include "ordinary.h"
#include "words.h"

constexpr bool is_each_twist_two_swaps() {
  for (u32 column = 0; column < ROW; column += RUN) {
    u32 twist = twist_of_run(column);
    if (twist != (turn_of_column(column) ^ turn_of_column(column + BUCKETS)) ||
        twist != (3 ^ (twist & 4) ^ (twist & 8 ? 10 : 0)))
      return false;
  }
  return true;
}
static_assert(is_each_twist_two_swaps(), "a twist is 3, perhaps with 4 and perhaps with 10");

// If `swaps`, moves each of sixteen values from its place `i` to `i ^ BITS`.
template <u32 BITS, u32 WORDS> INLINE void swap_values(bool swaps, u32 (&words)[WORDS]) {
  constexpr u32 PER_WORD = BUCKETS / WORDS;
  static_assert(BITS % PER_WORD == 0 || (PER_WORD == 4 && BITS % 4 == 2), "only the halves of a word can swap");
  u32 moved[WORDS];
  UNROLLED for (u32 index = 0; index < WORDS; index++) {
    u32 other = words[index ^ BITS / PER_WORD];
    moved[index] = BITS % PER_WORD == 0 ? other : other << 16 | other >> 16;
  }
  UNROLLED for (u32 index = 0; index < WORDS; index++)
    words[index] = swaps ? moved[index] : words[index];
}

template <u32 COUNT> INLINE u32 word_of(const u32 (&bits)[COUNT]) {
  if constexpr (COUNT == 4)
    return join_halves(join_bytes(bits[0], bits[1]), join_bytes(bits[2], bits[3]));
  else if constexpr (COUNT == 2)
    return join_halves(bits[0], bits[1]);
  else
    return bits[0];
}

class GatheringLoop {
  const Share &share;
  const Layout &layout;
  // A shard's first value has this index in its whole tensor.
  u32 start;
  WordSums words;
  OrdinarySums values;
  u64 unusual_quarters = 0;

  template <u32 LENGTH> INLINE Run run_of(u32 index) const {
    return layout.run_of(share.run_number(index), LENGTH, share.piece.value_count);
  }

  // The bits of one of the run's values. A long run never meets the end of the innermost dimension.
  template <Format FORMAT, u32 LENGTH> INLINE u32 load(const Run &run, u32 index) const {
    constexpr u32 SIZE = 4 / VALUES_PER_WORD<FORMAT>;
    const u8 *first = share.piece.tensor + u64(run.offset) * SIZE;
    const u32 *steps = layout.steps + run.first_step;
    // Neither factor is known before the loop, or the compiler would spend more instructions on their product.
    if (LENGTH == LONG_RUN)
      return load_value<SIZE>(first, steps[1] - steps[0], index);
    return load_value<SIZE>(first - u64(steps[0]) * SIZE, steps[index], share.piece.value_size);
  }

  // Sixteen of the run's values, which fall into the sixteen buckets.
  template <Format FORMAT, u32 LENGTH, u32 WORDS>
  INLINE void gather(const Run &run, u32 group, u32 (&gathered)[WORDS]) const {
    constexpr u32 PER_WORD = VALUES_PER_WORD<FORMAT>;
    UNROLLED for (u32 word = 0; word < WORDS; word++) {
      u32 bits[PER_WORD];
      UNROLLED for (u32 place = 0; place < PER_WORD; place++)
        bits[place] = load<FORMAT, LENGTH>(run, group * BUCKETS + word * PER_WORD + place);
      gathered[word] = word_of(bits);
    }
  }

  // False if a value is unusual, and then only the words have been added.
  template <Format FORMAT, u32 LENGTH> INLINE bool add_run(const Run &run) {
    constexpr u32 PER_WORD = VALUES_PER_WORD<FORMAT>, WORDS = BUCKETS / PER_WORD;
    u32 first = start + run.first, first_word = first / PER_WORD;
    const Vector<u32> *keys = COLUMNS_BY_RUN.digests + place_by_run(first_word % ROW / 4);
    const Vector<float> *weights = COLUMNS_BY_RUN.weights + place_by_run(first % ROW / 4);
    // A long run spans the whole period of the turns, so the compiler knows each one.
    u32 column = LENGTH == RUN ? first : 0;
    Bet<FORMAT, FORMAT == FLOAT32> bet;
    float weighted[BUCKETS];
    UNROLLED for (u32 group = 0; group < LENGTH / BUCKETS; group++) {
      u32 gathered[WORDS];
      gather<FORMAT, LENGTH>(run, group, gathered);
      UNROLLED for (u32 word = 0; word < WORDS; word += 4) {
        const u32 *own = gathered + word, in_run = group * WORDS + word;
        words.add(in_run, {{own[0], own[1], own[2], own[3]}}, vector_after(keys, in_run / 4));
      }
      // The first of two groups is put in the order of the second, so that their sums can share registers.
      bool is_twisted = group % 2 == 0;
      if (u32 twist = twist_of_run(column + group * BUCKETS); is_twisted) {
        swap_values<4>(twist & 4, gathered);
        swap_values<10>(twist & 8, gathered);
      }
      Vector<float> own_weights[BUCKETS / 4];
      UNROLLED for (u32 vector = 0; vector < BUCKETS / 4; vector++)
        own_weights[vector] = vector_after(weights, 4 * group + vector);
      u32 turn = turn_of_column((group | 1) * BUCKETS) ^ turn_of_column(BUCKETS);
      UNROLLED for (u32 word = 0; word < WORDS; word++) {
        float own[PER_WORD];
        bet.add(share.block, gathered[word], own);
        UNROLLED for (u32 place = 0; place < PER_WORD; place++) {
          u32 index = (word * PER_WORD + place) ^ (is_twisted ? 3 : 0);
          float term = own[place] * own_weights[index / 4].at[index % 4];
          weighted[index ^ turn] = group == 0 ? term : weighted[index ^ turn] + term;
        }
      }
    }
    words.end_run(first_word, share.lane());
    if (bet.is_lost())
      return false;
    values.add(bet);
    values.add_to_sketch<BUCKETS>(key_of_row(first / ROW), column + BUCKETS, weighted);
    return true;
  }

  // The tile has just been read, so it now comes from the cache.
  template <Format FORMAT> INLINE void follow() const {
    ChangeSums change(share);
    ROLLED for (u32 index = 0; index < share.rows; index++) {
      Run run = run_of<RUN>(index);
      if (!run.exists || !run.is_plain)
        continue;
      auto *kept = reinterpret_cast<Vector<float> *>(share.piece.previous + run.first);
      ROLLED for (u32 vector = 0; vector < RUN / 4; vector++) {
        Vector<float> previous = kept[vector];
        UNROLLED for (u32 place = 0; place < 4; place++) {
          u32 bits = load<FORMAT, RUN>(run, 4 * vector + place);
          change.add(value_in<FORMAT>(share.block, bits, 0), previous.at[place]);
        }
        kept[vector] = previous;
      }
    }
    change.report();
  }

  template <Format FORMAT, u32 LENGTH> INLINE void read() {
    ROLLED for (u32 index = 0; index < share.rows; index++) {
      Run run = run_of<LENGTH>(index);
      if (run.exists && !(run.is_plain && add_run<FORMAT, LENGTH>(run)))
        unusual_quarters |= quarters_of_row(index);
    }
    if (LENGTH == RUN && share.piece.following != NOT_FOLLOWED)
      follow<FORMAT>();
  }

public:
  INLINE GatheringLoop(const Share &share, u32 start)
      : share(share), layout(share.block.layout), start(start), values(share) {}

  // Reads all of the share, and marks the runs that are left to the careful loop.
  INLINE void run() {
    if (share.piece.route == LONG_RUNS)
      read<ANY_BYTE, LONG_RUN>();
    else if (share.piece.format == FLOAT32)
      read<FLOAT32, RUN>();
    else if (share.piece.format == BFLOAT16)
      read<BFLOAT16, RUN>();
    else if (share.piece.format == FLOAT16)
      read<FLOAT16, RUN>();
    else
      read<ANY_BYTE, RUN>();
    words.report(share);
    values.report();
    share.leave_to_careful_loop(unusual_quarters);
  }
};
