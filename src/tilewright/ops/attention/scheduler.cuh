// Deals tiles of query rows to the blocks of a persistent grid.
//
// The order is fixed, so there is no counter for two streams or graphs to share. Neighbouring blocks work on the same
// head and find its K and V in L2.
#pragma once
#include "problem.cuh"

namespace tw::attention {

// A head's tiles cover more rows than it has. The spare ones go above row 0, in whole multiples of ALIGN, since there
// they belong to the shortest causal tile instead of the longest.
template <bool CAUSAL, int BLOCK_M, int ALIGN>
class Scheduler {
 public:
  TW_DEVICE explicit Scheduler(const Problem& problem)
      : problem(problem),
        tiles_per_head(ceil_div(problem.queries, BLOCK_M)),
        first_row((problem.queries - tiles_per_head * BLOCK_M) / ALIGN * ALIGN),
        tiles_per_turn(CAUSAL && problem.batch * problem.heads * tiles_per_head > gridDim.x ? 2 : 1),
        dealt(blockIdx.x * tiles_per_turn) {}

  // The first row of this block's next tile; false when there is none.
  TW_DEVICE bool next(Position& tile) {
    const int batch_head = dealt / tiles_per_head;
    const int index = in_order(dealt % tiles_per_head, batch_head);
    tile = {batch_head / problem.heads, first_row + index * BLOCK_M, batch_head % problem.heads};
    if (++dealt % tiles_per_turn == 0) dealt += (gridDim.x - 1) * tiles_per_turn;
    return tile.batch < problem.batch;
  }

 private:
  // Causal tiles grow longer down a head, so they go longest, shortest, next longest and so on: any turn of two then
  // costs the same. Every other head goes in reverse, which makes a pair of two heads' odd middle tiles.
  TW_DEVICE int in_order(int rank, int batch_head) const {
    if (!CAUSAL) return rank;
    if (batch_head % 2 == 1 && tiles_per_head % 2 == 1) rank = tiles_per_head - 1 - rank;
    return rank % 2 == 0 ? tiles_per_head - 1 - rank / 2 : rank / 2;
  }

  const Problem& problem;
  const int tiles_per_head;
  const int first_row;
  const int tiles_per_turn;
  int dealt;  // to all blocks, before this block's next tile
};

}  // namespace tw::attention
