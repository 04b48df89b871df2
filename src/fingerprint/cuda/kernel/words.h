// The digest and the locator. Their sums are integers, so their order does not matter.
#pragma once
#include "block.h"

class WordSums {
  u64 digest = 0, sum = 0, weighted = 0, squares = 0;
  // These two lack the factors that a whole row shares.
  u64 row_digest = 0, row_sum = 0;

  INLINE void end(u64 row, u64 first_word) {
    digest += row_digest * key_of_row(row).digest();
    weighted += row_sum * first_word;
    sum += row_sum;
    row_digest = row_sum = 0;
  }

public:
  // `first` counts from this lane's first word of the row or the run.
  INLINE void add(u32 first, const Vector<u32> &words, const Vector<u32> &keys) {
    UNROLLED for (u32 index = 0; index < 4; index++) {
      u64 word = words.at[index];
      row_digest = plus_product(row_digest, word, keys.at[index]);
      row_sum += word;
      weighted += word * (first + index + 1);
      squares += word * word;
    }
  }

  // Adds `more` to the word of this index, whose bits so far are `before`. `lane` is the caller's.
  INLINE void add_to_word(u64 index, u64 before, u64 more, u32 lane) {
    u32 column = index % ROW;
    digest += more * COLUMNS.digests[column / 4].at[column % 4] * key_of_row(index / ROW).digest();
    sum += more;
    weighted += more * (index + 1 - first_word_of(0, lane));
    squares += more * (2 * before + more);
  }

  INLINE void end_row(u64 row) { end(row, row * ROW); }
  INLINE void end_run(u64 first_word, u32 lane) { end(first_word / ROW, first_word - first_word_of(0, lane)); }

  INLINE void report(const Share &share) const {
    share.report(DIGEST, digest);
    share.report(WORD_SUM, sum);
    share.report(WEIGHTED, weighted + sum * first_word_of(0, share.lane()));
    share.report(WORD_SQUARES, squares);
  }
};
