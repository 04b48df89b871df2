// The fingerprint of a table of tensors in one launch. `ARCHITECTURE.md` describes the design.
//
// Each block reads one tile. The last block of a piece to finish adds the tiles' records in their own order,
// so the sums of floats have the same bits however the blocks were scheduled.
#include "careful_loop.h"
#include "gathering_loop.h"
#include "main_loop.h"

INLINE u32 piece_of_tile(const Table &table, u32 tile) {
  u32 low = 0, high = table.piece_count;
  while (high - low > 1) {
    u32 middle = (low + high) / 2;
    if (table.pieces[middle].first_tile <= tile)
      low = middle;
    else
      high = middle;
  }
  return low;
}

// How many of the rows before `end` fall to the warp that starts at `first`.
INLINE u32 rows_of_warp(u64 first, u64 end) { return end > first ? u32(end - first + WARPS - 1) / WARPS : 0; }

// The main loop takes the rows before this one.
INLINE u64 end_of_main_loop(const Piece &piece, const Placement &at) {
  bool is_common = piece.format == FLOAT32 || piece.format == BFLOAT16 || piece.format == FLOAT16 ||
                   piece.value_size == 1;
  bool has_vectors = (piece.dimension_count == 0 || piece.route == VECTORS) &&
                     reinterpret_cast<u64>(piece.tensor) % 16 == 0 &&
                     (piece.following == NOT_FOLLOWED || reinterpret_cast<u64>(piece.previous) % 16 == 0);
  bool has_whole_rows = (at.start | at.run | at.stride) * piece.value_size % (4 * ROW) == 0;
  return is_common && has_vectors && has_whole_rows ? piece.value_count * piece.value_size / (4 * ROW) : 0;
}

// Leaves the sums of each warp in the block's records.
INLINE void read_tile(const Table &table, const Piece &piece, u32 tile, Block &block) {
  u64 first = piece.first_row + tile * piece.rows_per_tile, end_of_piece = piece.first_row + piece.rows;
  u64 end = first + piece.rows_per_tile < end_of_piece ? first + piece.rows_per_tile : end_of_piece;
  u64 fast_end = piece.is_gathered() ? end : end_of_main_loop(piece, placement_of(table, piece));
  fast_end = fast_end < end ? fast_end : end;
  auto share_of = [&](u32 thread, u32 first_record) {
    u32 warp = warp_of(thread);
    u64 *record = block.records[first_record + warp];
    return Share{block, piece, record, thread, warp, first + warp, rows_of_warp(first + warp, end)};
  };

  each_thread([&](u32 thread) {
    UNROLLED for (u32 record = thread / FIELDS; record < 2 * WARPS; record += THREADS / FIELDS)
      block.records[record][thread % FIELDS] = identity_of(thread % FIELDS);
    block.unusual_quarters[thread] = 0;
    if (thread < WARPS)
      block.has_unusual_rows[thread] = false;
    if (thread < MOST_ROWS_PER_TILE) {
      u32 values_per_row = 4 * ROW / piece.value_size;
      u64 row = first + thread;
      block.whole_rows[thread] =
          piece.is_placed ? placement_of(table, piece).index(row * values_per_row) / values_per_row : row;
    }
    if (piece.value_size == 1)
      block.byte_values[thread] = decode(piece.format, thread);
    if (piece.route != PLAIN)
      block.layout.set(table, piece, thread);
    if (thread == STAMPS)
      block.records[0][STAMPS] = piece.stamp;
  });
  each_thread([&](u32 thread) {
    Share share = share_of(thread, 0);
    u32 rows = rows_of_warp(share.first_row, fast_end);
    if (rows > 0 && piece.is_gathered())
      GatheringLoop(share, placement_of(table, piece).start).run();
    else if (rows > 0)
      MainLoop(share).run(rows);
  });
  each_thread([&](u32 thread) {
    Share share = share_of(thread, WARPS);
    u32 rows_done = rows_of_warp(share.first_row, fast_end);
    if (rows_done < share.rows || block.has_unusual_rows[share.warp])
      careful_loop(table, share, rows_done);
  });
}

// Adds the first `count` of the block's records.
INLINE void write_record(Block &block, u32 count, u64 *record) {
  each_thread([&](u32 field) {
    if (field < FIELDS) {
      u64 total = block.records[0][field];
      for (u32 index = 1; index < count; index++)
        total = combine(field, total, block.records[index][field]);
      record[field] = total;
      fence();
    }
  });
}

INLINE void run_block(const Table &table, u32 block_index, Block &block) {
  u32 piece_index = piece_of_tile(table, block_index);
  const Piece &piece = table.pieces[piece_index];
  u32 tiles = (piece.rows + piece.rows_per_tile - 1) / piece.rows_per_tile;
  read_tile(table, piece, block_index - piece.first_tile, block);
  write_record(block, 2 * WARPS, tiles == 1 ? piece.record : table.tile_records + block_index * FIELDS);
  if (tiles == 1)
    return;

  each_thread([&](u32 thread) {
    if (thread == 0) {
      fence();
      block.is_last = is_last_to_arrive(table.finished_tiles + piece_index, tiles);
      fence();
    }
  });
  if (!block.is_last)
    return;
  constexpr u32 GROUPS = THREADS / FIELDS, AT_ONCE = 16;
  each_thread([&](u32 thread) {
    u32 field = thread % FIELDS, group = thread / FIELDS;
    const u64 *of_tiles = table.tile_records + piece.first_tile * FIELDS + field;
    u64 total = identity_of(field);
    // All other blocks have left by now, so several loads are started at once to shorten the wait.
    ROLLED for (u32 first = group; first < tiles; first += GROUPS * AT_ONCE) {
      u64 loaded[AT_ONCE];
      UNROLLED for (u32 index = 0; index < AT_ONCE; index++) {
        u32 tile = first + index * GROUPS;
        loaded[index] = tile < tiles ? load_from_other_block(of_tiles + tile * FIELDS) : identity_of(field);
      }
      UNROLLED for (u32 index = 0; index < AT_ONCE; index++)
        total = combine(field, total, loaded[index]);
    }
    block.records[group][field] = total;
  });
  write_record(block, GROUPS, piece.record);
}

#ifdef __CUDACC_RTC__

// Without this promise, each thread might copy the whole table in order to take its address.
#if __CUDA_ARCH__ >= 700
#define IN_PLACE __grid_constant__
#else
#define IN_PLACE
#endif

extern "C" __global__ void __launch_bounds__(THREADS, 2) samerun_fingerprint(const IN_PLACE Table table) {
  __shared__ Block block;
  run_block(table, blockIdx.x, block);
}

#else

// The blocks run last to first or first to last, which must make no difference.
extern "C" void samerun_fingerprint(const Table *table, bool is_backwards) {
  Block block;
  for (u32 index = 0; index < table->tile_count; index++)
    run_block(*table, is_backwards ? table->tile_count - 1 - index : index, block);
}

#endif
