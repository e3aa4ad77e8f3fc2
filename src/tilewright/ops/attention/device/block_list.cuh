// The blocks of keys that a block mask leaves to a tile, in ascending order. Without a block mask, that is all of them.
#pragma once
#include "device/mask.cuh"

namespace tw::attention {

constexpr int MASK_BLOCK = 128;  // its side

// A row of `Problem::blocks`, which is a block mask's `key_blocks` or, for the backward pass, its `query_blocks`.
struct MaskRow {
  int count;
  int row_by_length;  // the number of the row that is this far down among the longest
  int entries[1];     // `count` of them: twice a block's number, plus 1 if it is partial

  static TW_DEVICE const MaskRow* of(const Problem& problem, const WorkTile& tile, int number) {
    return reinterpret_cast<const MaskRow*>(problem.blocks.at({tile.sequence, number, tile.head}));
  }
};

struct alignas(8) ListedBlock {
  int number;
  bool is_partial;  // the mask function must be asked
};

// In a kernel's own blocks, of which each of the mask's is one or more.
template <int BLOCK_N>
struct BlockList {
  static constexpr int PARTS = MASK_BLOCK / BLOCK_N;
  static_assert(!SPARSE || MASK_BLOCK % BLOCK_N == 0);
  const MaskRow* row;  // null lists every block

  TW_DEVICE int size() const { return __ldg(&row->count) * PARTS; }

  TW_DEVICE ListedBlock operator[](u32 place) const {
    if (!SPARSE || !row) return {int(place), HIDES_SCORES};
    const u32 entry = __ldg(row->entries + place / PARTS);
    return {int(entry / 2 * PARTS + place % PARTS), HIDES_SCORES && entry % 2};
  }

  // The places of those that the window and the end of the keys leave.
  TW_DEVICE Blocks among(Blocks touched) const {
    if constexpr (!SPARSE) return touched;
    return {WINDOWED ? count_before(touched.first) : 0,
            CAUSAL || RAGGED || PARTS > 1 ? count_before(touched.end) : size()};
  }

  // How many of them come before this block. The most that could is tried first, since that is the usual answer.
  TW_DEVICE int count_before(int block) const {
    int low = 0;
    int high = CAUSAL || WINDOWED ? min(size(), block) : size();  // or else the bound would only cost a register
    for (int middle = high - 1; low < high; middle = (low + high) / 2) {
      if ((*this)[middle].number < block) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low;
  }
};

}  // namespace tw::attention
