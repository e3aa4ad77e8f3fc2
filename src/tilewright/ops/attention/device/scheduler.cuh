// Numbers the tiles of a call in the order in which they had best be started.
//
// They go head by head, so that blocks running at the same time find the same K and V in L2, and within a head from
// the last rows up, since causal tiles grow longer downwards. The last few heads go together, longest tile first:
// what is left at the very end is then short, and the SMs finish at the same time. A block mask knows its own longest.
#pragma once
#include "device/block_list.cuh"
#include "device/dropout.cuh"
#include "device/mask.cuh"

namespace tw::attention {

// Not `__ldg`: the previous kernel may still be writing these when this one starts, and the compiler is free to move a
// read-only load ahead of the wait for it. Every later load's address depends on a tile, and so on these or a barrier.
template <class T>
TW_DEVICE T load_settled(const T* address) {
  __builtin_assume(__isGlobal(address));
  return *address;
}

enum class Order {
  QUERIES,
  KEYS,          // the backward pass's transposed problem, in which a head's first tiles are the longest
  KEYS_IN_TURN,  // the same, with all heads going a few together, so that a head's tiles start well apart
};

// A head's tiles cover more rows than it has. The spare ones go above row 0, in whole multiples of ALIGN, since there
// they belong to the shortest causal tile instead of the longest.
template <int BLOCK_M, int BLOCK_N, int ALIGN, Order ORDER = Order::QUERIES, bool LISTED = SPARSE>
struct Scheduler {
  const Problem& problem;

  // False for a number that packed sequences left unused.
  TW_DEVICE bool find(u32 number, WorkTile& tile) const {
    tile.split = SPLIT ? number % problem.splits : 0;
    if constexpr (SPLIT) number /= problem.splits;
    int index;
    if (packed()) {
      if (!OF_KEYS && number < problem.sequences) check_bounds(number);  // there are more tiles than sequences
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
    const int count = ceil_div(tile.queries, BLOCK_M);
    if constexpr (LISTED) {
      tile.row = row_by_length(tile, count - 1 - index);
    } else {
      const int spare_rows = count * BLOCK_M - tile.queries;
      tile.row = (OF_KEYS ? count - 1 - index : index) * BLOCK_M - spare_rows / ALIGN * ALIGN;
    }
    choose_blocks(tile);
    if constexpr (DROPOUT && !OF_KEYS) dropout::note_seed(tile, load_settled(problem.seed));
    return true;
  }

 private:
  static constexpr bool OF_KEYS = ORDER != Order::QUERIES;
  static constexpr u32 FEW_TILES = 8;    // of a head; parting so few would cost more trips to memory than it saves
  static constexpr u32 SHORT_SHARE = 3;  // one in so many tiles counts as short
  static constexpr bool UNEVEN = LISTED || (OF_KEYS ? WINDOWED : CAUSAL);

  TW_DEVICE bool packed() const { return RAGGED && problem.query_bounds; }

  TW_DEVICE u32 head_and_index(u32 number, u32 heads, u32 per_head, int& index) const {
    const u32 sorted_heads = min(heads, (problem.sorted_tiles + per_head - 1) / per_head);
    if constexpr (ORDER == Order::KEYS_IN_TURN) return in_turn(number, heads, sorted_heads, per_head, index);
    const u32 early_heads = heads - sorted_heads;
    if (!UNEVEN || number < early_heads * per_head) {
      index = per_head - 1 - number % per_head;
      return number / per_head;
    }
    number -= early_heads * per_head;
    index = per_head - 1 - number / sorted_heads;
    return early_heads + number % sorted_heads;
  }

  // A tile trails the one before it by a step or two, so the short tiles of a few heads could not fill the card. Those
  // of all heads come after the long ones, with more heads together.
  TW_DEVICE u32 in_turn(u32 number, u32 heads, u32 sorted_heads, u32 per_head, int& index) const {
    const u32 short_tiles = UNEVEN && per_head > FEW_TILES ? per_head / SHORT_SHARE : 0;
    u32 from_end = heads * per_head - 1 - number;  // so that any smaller set of heads is first
    const bool is_short = from_end < heads * short_tiles;
    if (!is_short) from_end -= heads * short_tiles;
    const u32 tiles = is_short ? short_tiles : per_head - short_tiles;
    const u32 most_together = is_short ? SHORT_SHARE * sorted_heads : sorted_heads;
    const u32 later_heads = from_end / (most_together * tiles) * most_together;
    const u32 together = min(most_together, heads - later_heads);
    from_end -= later_heads * tiles;
    index = from_end / together + (is_short ? 0 : short_tiles);
    return heads - 1 - later_heads - from_end % together;
  }

  // The first row of the tile that has so many longer ones. Where the mask's last block holds only one tile, the
  // place of its second goes to the very last tile.
  TW_DEVICE int row_by_length(const WorkTile& tile, u32 rank) const {
    constexpr int PARTS = MASK_BLOCK / BLOCK_M;
    static_assert(PARTS * BLOCK_M == MASK_BLOCK && PARTS <= 2);
    const int rows = ceil_div(tile.queries, MASK_BLOCK);
    const auto first_row = [&](int rank) {
      return __ldg(&MaskRow::of(problem, tile, rank)->row_by_length) * MASK_BLOCK;
    };
    const int row = first_row(rank / PARTS) + rank % PARTS * BLOCK_M;
    return PARTS == 1 || row < tile.queries ? row : first_row(rows - 1) + BLOCK_M;
  }

  TW_DEVICE int query_bound(int sequence) const {
    if (sequence < 0) return 0;
    if (sequence > problem.sequences) return problem.queries;
    return clamp(load_settled(problem.query_bounds + sequence), 0, problem.queries);
  }

  // Each sequence has a slot for each of its tiles and at most one more, which spares a sum over all those before it.
  TW_DEVICE u32 first_slot(int sequence) const { return u32(query_bound(sequence)) / BLOCK_M + sequence + 1; }

  TW_DEVICE int sequence_with(u32 slot) const {
    int low = -1;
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

  struct Span {
    int start, end;

    TW_DEVICE bool lies_within(int total) const { return 0 <= start && start <= end && end <= total; }
  };

  // As the indices in memory have it.
  TW_DEVICE Span packed_keys(int sequence) const {
    const int start = load_settled(problem.key_bounds + max(sequence, 0));
    const int end = load_settled(problem.key_bounds + min(sequence + 1, problem.sequences));
    return PAGE_SIZE ? Span{0, int(u32(end) - u32(start))} : Span{start, end};
  }

  TW_DEVICE void check_bounds(int sequence) const {
    const Span queries = {load_settled(problem.query_bounds + sequence),
                          load_settled(problem.query_bounds + sequence + 1)};
    const Span keys = packed_keys(sequence);
    const Span used = {0, problem.lengths ? load_settled(problem.lengths + sequence) : 0};
    const bool is_sound = queries.lies_within(problem.queries) && keys.lies_within(problem.keys);
    report_if(!is_sound || !used.lies_within(keys.end - keys.start), problem);
  }

  // Whatever the indices in memory are, the rows that this names exist.
  TW_DEVICE void locate(int sequence, WorkTile& tile) const {
    tile.sequence = tile.query_batch = tile.key_batch = sequence;
    tile.query_start = 0;
    tile.queries = problem.queries;
    Span keys = {0, problem.keys};
    if (packed()) {
      tile.query_batch = tile.key_batch = 0;
      tile.query_start = query_bound(sequence);
      tile.queries = max(query_bound(sequence + 1) - tile.query_start, 0);
      keys = packed_keys(sequence);
    } else if (RAGGED) {
      keys = {problem.starts ? load_settled(problem.starts + sequence) : 0, load_settled(problem.lengths + sequence)};
      report_if(!keys.lies_within(problem.keys), problem);
    }
    tile.key_start = RAGGED ? clamp(keys.start, 0, problem.keys) : 0;
    tile.keys = RAGGED ? clamp(keys.end, tile.key_start, problem.keys) - tile.key_start : keys.end;
    if (packed() && problem.lengths && u32(sequence) < problem.sequences) {
      int& used = OF_KEYS ? tile.queries : tile.keys;
      used = clamp(load_settled(problem.lengths + sequence), 0, used);
    }
  }

  // A tile with nothing to see takes one block past the keys, all of it masked, and so writes zeros like any other.
  TW_DEVICE void choose_blocks(WorkTile& tile) const {
    Blocks blocks = Mask<BLOCK_N>{problem, tile}.touched(tile.row, BLOCK_M);
    if constexpr (LISTED) {
      tile.listed = MaskRow::of(problem, tile, tile.row / MASK_BLOCK);
      blocks = BlockList<BLOCK_N>{tile.listed}.among(blocks);
    }
    if constexpr (SPLIT) {
      const int count = max(blocks.end - blocks.first, 0);
      blocks = {blocks.first + count * tile.split / problem.splits,
                blocks.first + count * (tile.split + 1) / problem.splits};
    }
    const int past_the_keys = ceil_div(tile.keys, BLOCK_N);
    if (blocks.first >= blocks.end) {
      blocks = {past_the_keys, past_the_keys + 1};
      if constexpr (LISTED) tile.listed = nullptr;
    }
    tile.first_block = blocks.first;
    tile.end_block = blocks.end;
  }
};

}  // namespace tw::attention
