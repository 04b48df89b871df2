// A gradient beside the previous one, or a parameter's update: the sums of `change.rs`.
#pragma once
#include "block.h"

class ChangeSums {
  const Share &share;
  double squares = 0, magnitudes = 0, dot = 0;
  float peak = 0;
  u32 sign_flips = 0;

  INLINE u16 &count_in(u32 bin) const { return share.block.histograms[bin][share.thread]; }

public:
  INLINE explicit ChangeSums(const Share &share) : share(share) {
    if (share.piece.following != NOT_FOLLOWED) {
      UNROLLED for (u32 bin = 0; bin < BINS; bin++)
        count_in(bin) = 0;
    }
  }

  // `previous` is left holding `now`.
  INLINE void add(float now, float &previous) {
    Following following = share.piece.following;
    float value = following == UPDATE ? now - previous : now;
    double product = following == GRADIENT ? double(now) * previous : 0;
    sign_flips += product < 0;
    dot += is_finite(product) ? product : 0;
    previous = now;

    u32 exponent = bits_of(value) >> 23 & 0xff;
    float magnitude = exponent == 0xff ? 0 : float_from_bits(bits_of(value) & 0x7fffffff);
    squares += double(magnitude) * magnitude;
    magnitudes += magnitude;
    peak = largest(peak, magnitude);
    // Bin k starts at 2^(3k - 39), whose exponent field is 88 + 3k.
    u32 above_first = exponent < 88 ? 0 : exponent - 88;
    count_in((above_first < 3 * BINS ? above_first : 3 * BINS - 1) / 3) += exponent != 0xff;
  }

  INLINE void report() const {
    share.report(SIGN_FLIPS, u64(sign_flips));
    share.report(CHANGE_PEAK, double(peak));
    share.report(CHANGE_SQUARES, squares);
    share.report(CHANGE_MAGNITUDES, magnitudes);
    share.report(DOT, dot);
    ROLLED for (u32 pair = 0; pair < BINS / 2; pair++)
      share.report(HISTOGRAM + pair, count_in(2 * pair) | u64(count_in(2 * pair + 1)) << 32);
  }
};
