// Which keys a query sees. Causal is aligned bottom-right: the last query sees the last key.
#pragma once
#include "problem.cuh"

namespace tw::attention {

template <bool CAUSAL, int BLOCK_N>
struct Mask {
  const Problem& problem;

  // The query sees the keys before this one. Zero or less when it sees none.
  TW_DEVICE int end(int row) const {
    return CAUSAL ? min(problem.keys, row + 1 + problem.keys - problem.queries) : problem.keys;
  }

  // How many blocks of keys the rows up to `last_row` need. Rows that see nothing take one too, all of it masked.
  TW_DEVICE int blocks(int last_row) const { return ceil_div(max(end(last_row), 1), BLOCK_N); }

  // Whether any row from `first_row` on misses a key of this block.
  TW_DEVICE bool cuts(int first_row, int block) const { return (block + 1) * BLOCK_N > end(first_row); }

  TW_DEVICE void apply(Accumulator<BLOCK_N>& scores, int first_row, int block, int lane) const {
#pragma unroll
    for (int r = 0; r < ROWS_PER_LANE; ++r) {
      // Counted from this lane's first column, so that each comparison below is with a constant.
      const int seen = end(first_row + scores.row(lane, r)) - block * BLOCK_N - scores.column(lane, 0);
#pragma unroll
      for (int i = 0; i < scores.PER_ROW; ++i) {
        if (scores.column(0, i) >= seen) scores.at(r, i) = minus_infinity();
      }
    }
  }
};

}  // namespace tw::attention
