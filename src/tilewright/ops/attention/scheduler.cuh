// Numbers the tiles of a call in the order in which they had best be started.
//
// They go head by head, so that blocks running at the same time find the same K and V in L2, and within a head from
// the last rows up, since causal tiles grow longer downwards. The last few heads go together, longest tile first:
// what is left at the very end is then short, and the SMs finish at the same time.
#pragma once
#include "mask.cuh"

namespace tw::attention {

// Not `__ldg`: the previous kernel may still be writing these when this one starts, and the compiler is free to move a
// read-only load ahead of the wait for it. Every later load's address depends on a tile, and so on these or a barrier.
TW_DEVICE int load_index(const int* address) {
  __builtin_assume(__isGlobal(address));
  return *address;
}

// Which of a head's causal tiles take longest: the first ones where the tiles are of keys, as in the backward pass.
enum class Longest { LAST_ROWS, FIRST_ROWS };

// A head's tiles cover more rows than it has. The spare ones go above row 0, in whole multiples of ALIGN, since there
// they belong to the shortest causal tile instead of the longest.
template <int BLOCK_M, int BLOCK_N, int ALIGN, Longest LONGEST = Longest::LAST_ROWS>
struct Scheduler {
  const Problem& problem;

  // False for a number that packed sequences left unused.
  TW_DEVICE bool find(u32 number, Tile& tile) const {
    tile.split = SPLIT ? number % problem.splits : 0;
    if constexpr (SPLIT) number /= problem.splits;
    int index;
    if (packed()) {
      const int sequence = sequence_with(number / problem.heads);
      locate(sequence, tile);
      number -= first_slot(sequence) * problem.heads;
      const u32 per_head = ceil_div(tile.queries, BLOCK_M);
      if (number >= per_head * problem.heads) return false;
      tile.head = head_and_index(number, problem.heads, per_head, index);
    } else {
      const u32 per_head = ceil_div(problem.queries, BLOCK_M);
      const u32 head = head_and_index(number, problem.sequences * problem.heads, per_head, index);
      locate(head / problem.heads, tile);
      tile.head = head % problem.heads;
    }
    if (LONGEST == Longest::FIRST_ROWS) index = ceil_div(tile.queries, BLOCK_M) - 1 - index;
    const int spare_rows = ceil_div(tile.queries, BLOCK_M) * BLOCK_M - tile.queries;
    tile.row = index * BLOCK_M - spare_rows / ALIGN * ALIGN;
    choose_blocks(tile);
    return true;
  }

 private:
  static constexpr bool UNEVEN = LONGEST == Longest::LAST_ROWS ? CAUSAL : WINDOWED;

  TW_DEVICE bool packed() const { return RAGGED && problem.query_bounds; }

  TW_DEVICE u32 head_and_index(u32 number, u32 heads, u32 per_head, int& index) const {
    const u32 sorted_heads = min(heads, (problem.sorted_tiles + per_head - 1) / per_head);
    const u32 early_heads = heads - sorted_heads;
    if (!UNEVEN || number < early_heads * per_head) {
      index = per_head - 1 - number % per_head;
      return number / per_head;
    }
    number -= early_heads * per_head;
    index = per_head - 1 - number / sorted_heads;
    return early_heads + number % sorted_heads;
  }

  // The rows after the last bound count as one more sequence, which has no keys.
  TW_DEVICE int query_bound(int sequence) const {
    if (sequence == 0) return 0;  // whatever is there, so that no row is left out
    if (sequence > problem.sequences) return problem.queries;
    return clamp(load_index(problem.query_bounds + sequence), 0, problem.queries);
  }

  // Each sequence has a slot for each of its tiles and at most one more, which spares a sum over all those before it.
  TW_DEVICE u32 first_slot(int sequence) const { return u32(query_bound(sequence)) / BLOCK_M + sequence; }

  TW_DEVICE int sequence_with(u32 slot) const {
    int low = 0;
    int high = problem.sequences;
    while (low < high) {
      const int middle = (low + high + 1) / 2;
      if (first_slot(middle) <= slot) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    return low;
  }

  // Whatever the indices in memory are, the rows that this names exist.
  TW_DEVICE void locate(int sequence, Tile& tile) const {
    tile.sequence = tile.query_batch = tile.key_batch = sequence;
    tile.query_start = tile.key_start = 0;
    tile.queries = problem.queries;
    int key_end = problem.keys;
    if (packed()) {
      tile.query_batch = tile.key_batch = 0;
      tile.query_start = query_bound(sequence);
      tile.queries = max(query_bound(sequence + 1) - tile.query_start, 0);
      const int start = load_index(problem.key_bounds + sequence);
      const int end = load_index(problem.key_bounds + min(sequence + 1, problem.sequences));
      tile.key_start = PAGE_SIZE || sequence == 0 ? 0 : start;
      key_end = PAGE_SIZE ? int(u32(end) - u32(start)) : end;
      tile.sequence = min(sequence, problem.sequences - 1);
    } else if (RAGGED) {
      if (problem.starts) tile.key_start = load_index(problem.starts + sequence);
      key_end = load_index(problem.lengths + sequence);
    }
    if constexpr (RAGGED) tile.key_start = clamp(tile.key_start, 0, problem.keys);
    tile.keys = RAGGED ? clamp(key_end, tile.key_start, problem.keys) - tile.key_start : key_end;
  }

  // A tile with nothing to see takes one block past the keys, all of it masked, and so writes zeros like any other.
  TW_DEVICE void choose_blocks(Tile& tile) const {
    Blocks blocks = Mask<BLOCK_N>{problem, tile}.touched(tile.row, BLOCK_M);
    if constexpr (SPLIT) {
      const int count = max(blocks.end - blocks.first, 0);
      blocks = {blocks.first + count * tile.split / problem.splits,
                blocks.first + count * (tile.split + 1) / problem.splits};
    }
    const int past_the_keys = ceil_div(tile.keys, BLOCK_N);
    if (blocks.first >= blocks.end) blocks = {past_the_keys, past_the_keys + 1};
    tile.first_block = blocks.first;
    tile.end_block = blocks.end;
  }
};

}  // namespace tw::attention
