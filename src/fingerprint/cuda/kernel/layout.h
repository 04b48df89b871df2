// Where a strided tensor's values lie, found without a division. `route.rs` says which tensors are fit for it.
#pragma once
#include "table.h"

constexpr u32 AXES_OF_VECTORS = 4, AXES_OF_RUNS = 6;

// A dimension that divides indices below 2^31 by its size, with a product and a shift.
struct alignas(16) Axis {
  u32 negated_size, multiplier, shift;
  // How many values further the next place of the next axis lies than this one's stride would lead. It wraps.
  u32 leap;

  static INLINE Axis of(u32 size, u32 leap) {
    u32 shift = 31;
    ROLLED while (1u << (shift - 31) < size)
      shift++;
    return {0 - size, u32(((1ull << shift) + size - 1) / size), shift, leap};
  }

  INLINE u32 quotient(u32 index) const { return u64(index) * multiplier >> shift; }
  INLINE u32 remainder(u32 index) const { return index + quotient(index) * negated_size; }
};

// Values that follow one another in the tensor's own order, and that one lane reads.
struct Run {
  u32 first;
  // It may lie beyond its line or its tensor, and then the lane is idle.
  bool exists;
  // The gathering loop takes only a whole run that stays within the two innermost dimensions.
  bool is_plain;
  u32 offset;
  // Where its steps begin in `Layout::steps`.
  u32 first_step;
};

struct Layout {
  // The outermost dimension needs no division.
  Axis axes[AXES_OF_RUNS - 1];
  // A line holds all that lies inside the dimension whose values are neighbours in memory. So lanes that take the
  // same run of neighbouring lines load neighbouring values.
  Axis lines, runs_of_line;
  u32 line_length;
  // The stride of the innermost dimension, and the last start of a run that stays within the two innermost.
  u32 inner_stride;
  int last_plain_start;
  // The offsets of the values around the end of the innermost dimension, from its value `first_with_step` on.
  u32 first_with_step;
  u32 steps[2 * RUN];

  // Each thread of the block sets its own part.
  INLINE void set(const Table &table, const Piece &piece, u32 thread) {
    auto size = [&](u32 axis) {
      return axis < piece.dimension_count ? u32(table.dimensions[piece.first_dimension + axis].size) : 1;
    };
    auto stride = [&](u32 axis) {
      const Dimension *dimensions = table.dimensions + piece.first_dimension;
      return axis < piece.dimension_count ? u32(dimensions[axis].stride_in_bytes >> piece.value_size / 2) : 0;
    };
    u32 first = size(0) > RUN ? size(0) - RUN : 0;
    if (thread < 2 * RUN) {
      steps[thread] = (first + thread) % size(0) * stride(0) + (first + thread) / size(0) * stride(1);
      return;
    }
    constexpr u32 OWN = AXES_OF_RUNS - 1;
    u32 axis = thread - 2 * RUN;
    if (axis >= OWN + 2)
      return;
    // Without a dimension to go across, each run is a line of its own.
    u32 run = piece.run_length(), length = piece.across == 0 ? run : 1;
    ROLLED for (u32 inner = 0; inner < piece.across; inner++)
      length *= size(inner);
    u32 count = axis < OWN ? size(axis) : axis == OWN ? size(piece.across) : (length + run - 1) / run;
    Axis &own = axis < OWN ? axes[axis] : axis == OWN ? lines : runs_of_line;
    own = Axis::of(count, stride(axis + 1) - count * stride(axis));
    if (axis == 0) {
      line_length = length;
      inner_stride = stride(0);
      last_plain_start = int(size(0) * size(1)) - int(run);
      first_with_step = first;
    }
  }

  // How many values lie between the tensor's address and its value of this index.
  template <u32 AXES> INLINE u32 offset_of(u32 index) const {
    u32 offset = index * inner_stride;
    UNROLLED for (u32 axis = 0; axis < AXES - 1; axis++) {
      index = axes[axis].quotient(index);
      offset += index * axes[axis].leap;
    }
    return offset;
  }

  // The runs are numbered in the order of memory. Each belongs to the line in which it begins.
  INLINE Run run_of(u32 number, u32 length, u32 value_count) const {
    u32 pass = lines.quotient(number), group = runs_of_line.quotient(pass);
    u32 start = (lines.remainder(number) - group * lines.negated_size) * line_length;
    u32 first = ((start + length - 1) & ~(length - 1)) + runs_of_line.remainder(pass) * length;
    u32 inner = axes[0].remainder(first), middle = axes[1].remainder(axes[0].quotient(first));
    return {first, first < start + line_length && first < value_count,
            int(inner - middle * axes[0].negated_size) <= last_plain_start, offset_of<AXES_OF_RUNS>(first),
            inner > first_with_step ? inner - first_with_step : 0};
  }
};
