// A matrix of halves in shared memory, row after row, that threads fill by copies and warps read with ldmatrix.
#pragma once
#include <tilewright/detail/async_copy.cuh>
#include <tilewright/detail/fragment.cuh>
#include <tilewright/detail/numeric.cuh>

namespace tw {

constexpr int CHUNK_COLUMNS = CHUNK_BYTES / HALF_BYTES;

// ldmatrix reads the same 16-byte chunk of eight rows, which a row length of 128 bytes puts in the same banks.
// SWIZZLED permutes each GROUP of a row's chunks by the row's number, so that the eight share no bank.
template <int ROWS, int COLUMNS, bool SWIZZLED>
struct alignas(128) RowTile {
  static_assert(ROWS % FRAGMENT_ROWS == 0 && COLUMNS % SLICE_COLUMNS == 0);
  static constexpr int CHUNKS = COLUMNS / CHUNK_COLUMNS;
  static constexpr int GROUP = CHUNKS % 8 == 0 ? 8 : CHUNKS % 4 == 0 ? 4 : 2;
  static constexpr int ROW_BYTES = COLUMNS * HALF_BYTES;

  char bytes[ROWS * ROW_BYTES];

  // A place is the sum of a thread's own and an offset that all share, in multiples of eight rows. Kept apart like
  // this, the second becomes part of the instruction and costs no register. The two chunks must share no bit.
  TW_DEVICE char* at(int own_row, int own_chunk, int row, int chunk) {
    const int permutation = SWIZZLED ? own_row / (8 / GROUP) % GROUP : 0;
    const int in_group = chunk % GROUP * CHUNK_BYTES;
    const u32 own = (own_row * ROW_BYTES + (own_chunk ^ permutation) * CHUNK_BYTES) ^ (SWIZZLED ? in_group : 0);
    return bytes + opaque(own) + row * ROW_BYTES + chunk * CHUNK_BYTES - (SWIZZLED ? in_group : 0);
  }

  // What a lane passes to load 16 x 16 halves as fragments in the order: down, then across.
  TW_DEVICE u32 slice_address(int first_row, int slice, int lane) {
    return shared_address(at(lane % 16, lane / 16, first_row, 2 * slice));
  }

  // The same in the order: across, then down.
  TW_DEVICE u32 slice_address_by_rows(int first_row, int slice, int lane) {
    return shared_address(at(lane % 8 + lane / 16 * 8, lane / 8 % 2, first_row, 2 * slice));
  }

  // What stmatrix does on Hopper.
  TW_DEVICE void write(const Slice& values, int first_row, int slice, int lane) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      reinterpret_cast<u32*>(at(lane / 4, 0, first_row + i % 2 * 8, 2 * slice + i / 2))[lane % 4] = values.pairs[i];
    }
  }

  // Where this thread's share of the rows from `first` on starts in global memory.
  static TW_DEVICE char* own_start(char* first, i64 row_bytes, u32 thread) {
    return opaque(first + thread / GROUP * row_bytes + thread % GROUP * CHUNK_BYTES);
  }

  // Pairs COUNT rows from `first_row` on with as many in global memory, from an `own_start`, and has THREADS share
  // the calls of `visit(shared, global, row, column)`, one for each chunk.
  template <int COUNT, int THREADS, class Visit>
  TW_DEVICE void for_each_chunk(int first_row, char* global, i64 row_bytes, u32 thread, Visit visit) {
    constexpr int ROWS_AT_ONCE = THREADS / GROUP;
    const int own_row = thread / GROUP;
    const int own_chunk = thread % GROUP;
#pragma unroll
    for (int row = 0; row < COUNT; row += ROWS_AT_ONCE) {
      if (COUNT % ROWS_AT_ONCE != 0 && row + own_row >= COUNT) break;
#pragma unroll
      for (int chunk = 0; chunk < CHUNKS; chunk += GROUP) {
        char* const shared = at(own_row + row % 8, own_chunk, first_row + row / 8 * 8, chunk);
        visit(shared, global + chunk * CHUNK_BYTES, own_row + row, (own_chunk + chunk) * CHUNK_COLUMNS);
      }
      global = opaque(global + ROWS_AT_ONCE * row_bytes);
    }
  }
};

}  // namespace tw
