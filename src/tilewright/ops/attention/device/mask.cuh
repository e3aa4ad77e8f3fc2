// Which keys a query sees by its position. Windows are aligned bottom-right: the last query stands at the last key.
#pragma once
#include "device/problem.cuh"

namespace tw::attention {

struct Blocks {
  int first, end;
};

template <int BLOCK_N>
struct Mask {
  const Problem& problem;
  const WorkTile& tile;

  TW_DEVICE int place(int row) const { return row + tile.keys - tile.queries; }

  // The query sees the keys from `begin` up to `end`.
  TW_DEVICE int begin(int row) const { return WINDOWED ? max(place(row) - problem.left, 0) : 0; }
  TW_DEVICE int end(int row) const {
    return CAUSAL ? min(max(place(row) + problem.right + 1, 0), tile.keys) : tile.keys;
  }

  // The blocks of which some of these rows see something.
  TW_DEVICE Blocks touched(int row, int rows) const {
    return {int(u32(begin(row)) / BLOCK_N), int(u32(end(row + rows - 1) + BLOCK_N - 1) / BLOCK_N)};
  }

  // The blocks of which all of these rows see everything, and which so need no `apply`.
  TW_DEVICE Blocks whole(int row, int rows) const {
    return {int(u32(begin(row + rows - 1) + BLOCK_N - 1) / BLOCK_N), int(u32(end(row)) / BLOCK_N)};
  }

  TW_DEVICE void apply(Accumulator<BLOCK_N>& scores, int first_row, int block, int lane) const {
#pragma unroll
    for (int r = 0; r < ROWS_PER_LANE; ++r) {
      apply_to_row(scores, r, first_row + scores.row(lane, r), block, lane);
    }
  }

  TW_DEVICE void apply_to_row(Accumulator<BLOCK_N>& scores, int r, int row, int block, int lane) const {
    // Counted from this lane's first column, so that each comparison below is with a constant.
    const int origin = block * BLOCK_N + scores.column(lane, 0);
    const int from = begin(row) - origin;
    const int to = end(row) - origin;
#pragma unroll
    for (int i = 0; i < scores.PER_ROW; ++i) {
      const int column = scores.column(0, i);
      if (column >= to || (WINDOWED && column < from)) scores.at(r, i) = minus_infinity();
    }
  }
};

}  // namespace tw::attention
