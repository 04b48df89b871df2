// One value at a time, in float64, for any dtype, strides and values.
#pragma once
#include "change.h"
#include "words.h"

INLINE double power_of_two(int exponent) { return double_from_bits(u64(exponent + 1023) << 52); }

INLINE double small_float(u32 raw, int mantissa_bits, int bias) {
  int exponent = (raw & 0x7f) >> mantissa_bits;
  u32 mantissa = (raw & ((1 << mantissa_bits) - 1)) | u32(exponent > 0) << mantissa_bits;
  double magnitude = mantissa * power_of_two((exponent > 0 ? exponent : 1) - bias - mantissa_bits);
  return raw & 0x80 ? -magnitude : magnitude;
}

INLINE double decode(Format format, u64 raw) {
  double nan = double_from_bits(0x7ff8ull << 48);
  switch (format) {
  case INT8: return static_cast<signed char>(raw);
  case INT16: return static_cast<short>(raw);
  case INT32: return static_cast<int>(raw);
  case INT64: return static_cast<long long>(raw);
  case E4M3FN: return (raw & 0x7f) == 0x7f ? nan : small_float(raw, 3, 7);
  case E4M3FNUZ: return raw == 0x80 ? nan : small_float(raw, 3, 8);
  case E5M2: return widen_float16(raw << 8);
  case E5M2FNUZ: return raw == 0x80 ? nan : small_float(raw, 2, 16);
  case E8M0FNU: return raw == 0xff ? nan : power_of_two(int(raw) - 127);
  case FLOAT16: return widen_float16(raw);
  case BFLOAT16: return float_from_bits(u32(raw) << 16);
  case FLOAT32: return float_from_bits(raw);
  case FLOAT64: return double_from_bits(raw);
  default: return raw;
  }
}

// Walks a tensor's values in row-major order. It divides only where the innermost dimension begins anew.
class Cursor {
  const Piece &piece;
  const Dimension *dimensions;
  const u8 *address = nullptr;
  u64 left_in_run = 0;

  INLINE void seek(u64 index) {
    if (piece.dimension_count == 0) {
      address = piece.tensor + index * piece.value_size;
      left_in_run = piece.value_count - index;
      return;
    }
    address = piece.tensor;
    left_in_run = dimensions[0].size - index % dimensions[0].size;
    ROLLED for (u32 dimension = 0; dimension < piece.dimension_count; dimension++) {
      address += index % dimensions[dimension].size * dimensions[dimension].stride_in_bytes;
      index /= dimensions[dimension].size;
    }
  }

public:
  INLINE Cursor(const Table &table, const Piece &piece)
      : piece(piece), dimensions(table.dimensions + piece.first_dimension) {}

  // The bits of the value at `index`, which must follow the index of the last call.
  INLINE u64 next(u64 index) {
    if (left_in_run-- == 0) {
      seek(index);
      left_in_run--;
    }
    const u8 *at = address;
    address += piece.dimension_count == 0 ? piece.value_size : dimensions[0].stride_in_bytes;
    // A tensor made from a buffer need not even be aligned to its own values.
    if (reinterpret_cast<u64>(at) & (piece.value_size - 1)) {
      u64 raw = 0;
      ROLLED for (u32 byte = 0; byte < piece.value_size; byte++)
        raw |= u64(at[byte]) << 8 * byte;
      return raw;
    }
    switch (piece.value_size) {
    case 1: return *at;
    case 2: return *reinterpret_cast<const u16 *>(at);
    case 4: return *reinterpret_cast<const u32 *>(at);
    default: return *reinterpret_cast<const u64 *>(at);
    }
  }
};

class CarefulSums {
  double min = infinity(), max = -infinity(), sum = 0;
  double tiny_squares = 0, ordinary_squares = 0, large_squares = 0;
  u32 nan_count = 0, infinite_count = 0;
  // It lies apart, since an array that is indexed at run time would take the other sums out of their registers.
  double (&sketches)[2 * BUCKETS];

public:
  INLINE explicit CarefulSums(double (&zeros)[2 * BUCKETS]) : sketches(zeros) {}

  INLINE void add(double value, Key row, u32 column) {
    if (!is_finite(value)) {
      nan_count += value != value;
      infinite_count += value == value;
      return;
    }
    min = value < min ? value : min;
    max = value > max ? value : max;
    sum += value;
    double magnitude = magnitude_of(value);
    bool is_large = magnitude >= LARGE, is_tiny = magnitude < TINY;
    double scaled = magnitude * (is_large ? LARGE_SCALE : is_tiny ? TINY_SCALE : 1), square = scaled * scaled;
    large_squares += is_large ? square : 0;
    tiny_squares += is_tiny ? square : 0;
    ordinary_squares += is_large || is_tiny ? 0 : square;
    double weight = double(row.weight()) * COLUMNS.weights[column / 4].at[column % 4];
    sketches[is_large * BUCKETS + (row.turn() ^ turn_of_column(column))] += weight * value;
  }

  INLINE void report(const Share &share) const {
    share.report(NAN_COUNT, u64(nan_count));
    share.report(INFINITE_COUNT, u64(infinite_count));
    share.report(NEGATED_MIN, -min);
    share.report(MAX, max);
    share.report(SUM, sum);
    share.report(TINY_SQUARES, tiny_squares);
    share.report(ORDINARY_SQUARES, ordinary_squares);
    share.report(LARGE_SQUARES, large_squares);
    ROLLED for (u32 band = 0; band < 2 * BUCKETS; band += BUCKETS) {
      UNROLLED for (u32 bucket = 0; bucket < BUCKETS; bucket++)
        share.report(SKETCHES + band + bucket, sketches[band + bucket]);
    }
  }
};

// A value that is read by itself may lie anywhere in a word of the whole tensor, beside earlier values of its own run.
INLINE void add_by_value(const Table &table, const Share &share, WordSums &words, u64 local, u64 whole, u64 raw) {
  u32 size = share.piece.value_size, byte = whole * size % 4;
  u64 before = 0, run = placement_of(table, share.piece).run;
  ROLLED for (u32 back = 1; back * size <= byte && back <= local % run; back++)
    before |= Cursor(table, share.piece).next(local - back) << 8 * (byte - back * size);
  ROLLED for (u32 half = 0; 4 * half < size; half++)
    words.add_to_word(whole * size / 4 + half, before, u32(raw >> 32 * half << 8 * byte), share.lane());
}

// Reads all of the rows from `rows_done` on, and what a fast loop has left of those before them.
INLINE void careful_loop(const Table &table, const Share &share, u32 rows_done) {
  const Piece &piece = share.piece;
  u64 unusual_quarters = share.block.unusual_quarters[share.thread];
  u32 values_per_vector = 16 / piece.value_size, values_read = 0;
  bool is_by_value = piece.is_placed || piece.is_gathered();
  double sketches[2 * BUCKETS] = {};
  CarefulSums values(sketches);
  WordSums words;
  ChangeSums change(share);

  ROLLED for (u32 index = 0; index < share.rows; index++) {
    bool is_new = index >= rows_done;
    u32 quarters = is_new ? 15 : unusual_quarters >> 4 * index & 15;
    if (quarters == 0)
      continue;
    u64 row = share.row(index), start = (row * ROW + first_word_of(0, share.lane())) / 4 * values_per_vector;
    u32 vectors = VECTORS_PER_LANE, step = LANES * values_per_vector;
    if (piece.is_gathered()) {
      Run run = share.block.layout.run_of(share.run_number(index), piece.run_length(), piece.value_count);
      is_new = !run.is_plain;
      start = run.first;
      vectors = piece.run_length() / values_per_vector;
      step = values_per_vector;
    }
    ROLLED for (u32 vector = 0; vector < vectors; vector++) {
      if (!(quarters >> vector / VECTORS_PER_QUARTER % 4 & 1))
        continue;
      u64 first = start + vector * step, low = 0, high = 0;
      Key key = key_of_row(first / ROW);
      Cursor cursor(table, piece);
      ROLLED for (u32 offset = 0; offset < values_per_vector && first + offset < piece.value_count; offset++) {
        u64 raw = cursor.next(first + offset);
        values_read++;
        u32 bit = 8 * piece.value_size * offset;
        low |= bit < 64 ? raw << bit : 0;
        high |= bit < 64 ? 0 : raw << (bit - 64);
        double value = decode(piece.format, raw);
        u64 whole = placement_of(table, piece).index(first + offset);
        values.add(value, piece.is_placed ? key_of_row(whole / ROW) : key, whole % ROW);
        if (is_new && is_by_value)
          add_by_value(table, share, words, first + offset, whole, raw);
        if (is_new && piece.following != NOT_FOLLOWED)
          change.add(float(value), piece.previous[first + offset]);
      }
      if (is_new && !is_by_value)
        words.add(first_word_of(vector, 0), {{u32(low), u32(low >> 32), u32(high), u32(high >> 32)}},
                  COLUMNS.digests[first_word_of(vector, share.lane()) / 4]);
    }
    words.end_row(row);
  }

  share.report(CAREFUL_BYTES, u64(values_read) * piece.value_size);
  words.report(share);
  values.report(share);
  if (piece.following != NOT_FOLLOWED)
    change.report();
}
