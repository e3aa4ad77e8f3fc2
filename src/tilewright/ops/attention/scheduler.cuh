// Deals tiles of query rows to the blocks of a persistent grid.
//
// The order is fixed, so there is no counter for two streams or graphs to share. Neighbouring blocks work on the same
// head and find its K and V in L2.
#pragma once
#include "problem.cuh"

namespace tw::attention {

// Causal tiles grow longer down a head. They are dealt in pairs, a long one and its short mirror image, which all
// cost the same; but not when every tile can have a block to itself.
//
// A head's tiles cover more rows than it has. The spare ones go above row 0, in whole multiples of ALIGN, since there
// they belong to the shortest causal tile instead of the longest.
template <bool CAUSAL, int BLOCK_M, int ALIGN>
class Scheduler {
 public:
  TW_DEVICE explicit Scheduler(const Problem& problem)
      : problem(problem),
        tiles_per_head(ceil_div(problem.queries, BLOCK_M)),
        paired(CAUSAL && problem.batch * problem.heads * tiles_per_head > gridDim.x),
        turns_per_head(paired ? ceil_div(tiles_per_head, 2) : tiles_per_head),
        first_row((problem.queries - tiles_per_head * BLOCK_M) / ALIGN * ALIGN) {}

  // The first row of this block's next tile; false when there is none.
  TW_DEVICE bool next(Position& tile) {
    const int batch_head = turn / turns_per_head;
    const int from_top = turn % turns_per_head;
    const int from_bottom = tiles_per_head - 1 - from_top;
    const int index = mirror_is_due ? from_top : from_bottom;
    mirror_is_due = paired && index != from_top;
    if (!mirror_is_due) turn += gridDim.x;
    tile = {batch_head / problem.heads, first_row + index * BLOCK_M, batch_head % problem.heads};
    return tile.batch < problem.batch;
  }

 private:
  const Problem& problem;
  const int tiles_per_head;
  const bool paired;
  const int turns_per_head;
  const int first_row;
  int turn = blockIdx.x;
  bool mirror_is_due = false;
};

}  // namespace tw::attention
