// Deals tiles of query rows to the blocks of a persistent grid.
//
// The order is fixed, so there is no counter for two streams or graphs to share. Neighbouring blocks work on the same
// head and find its K and V in L2.
#pragma once
#include "problem.cuh"

namespace tw::attention {

// A head's tiles cover more rows than it has. The spare ones go above row 0, in whole multiples of ALIGN, since there
// they belong to the shortest causal tile instead of the longest.
template <bool CAUSAL, int BLOCK_M, int ALIGN, int DIM>
class Scheduler {
 public:
  TW_DEVICE explicit Scheduler(const Problem& problem)
      : problem(problem),
        batch_heads(problem.batch * problem.heads),
        tiles_per_head(ceil_div(problem.queries, BLOCK_M)),
        by_length(batch_heads * tiles_per_head <= gridDim.x ||
                  batch_heads / problem.group * i64(problem.keys) <= KEYS_IN_L2) {}

  // The first row of this block's next tile; false when there is none.
  TW_DEVICE bool next(Position& first) {
    const Tile tile = !CAUSAL ? in_order() : by_length ? longest_first() : in_pairs();
    const int top = (problem.queries - tiles_per_head * BLOCK_M) / ALIGN * ALIGN;
    first = {tile.batch_head / problem.heads, top + tile.index * BLOCK_M, tile.batch_head % problem.heads};
    ++round;
    return tile.batch_head < batch_heads && tile.index >= 0;
  }

 private:
  static constexpr int KEYS_IN_L2 = (32 << 20) / (2 * DIM * HALF_BYTES);

  struct Tile {
    int batch_head, index;
  };

  TW_DEVICE Tile in_order() const {
    const int n = round * gridDim.x + blockIdx.x;
    return {n / tiles_per_head, n % tiles_per_head};
  }

  // Causal tiles grow longer down a head. Dealing them back and forth by length, across all heads, balances best;
  // but it has every head under way at once.
  TW_DEVICE Tile longest_first() const {
    const int n = round * gridDim.x + (round % 2 == 0 ? blockIdx.x : gridDim.x - 1 - blockIdx.x);
    return {n % batch_heads, tiles_per_head - 1 - n / batch_heads};
  }

  // Head by head, in the order longest, shortest, next longest and so on: any two in a row then cost the same.
  // Where that leaves a middle tile over, every other head goes in reverse, which pairs two of them.
  TW_DEVICE Tile in_pairs() const {
    const int n = (round / 2 * gridDim.x + blockIdx.x) * 2 + round % 2;
    const int batch_head = n / tiles_per_head;
    const bool reversed = batch_head % 2 == 1 && tiles_per_head % 2 == 1;
    const int rank = reversed ? tiles_per_head - 1 - n % tiles_per_head : n % tiles_per_head;
    return {batch_head, rank % 2 == 0 ? tiles_per_head - 1 - rank / 2 : rank / 2};
  }

  const Problem& problem;
  const int batch_heads;
  const int tiles_per_head;
  const bool by_length;
  int round = 0;
};

}  // namespace tw::attention
