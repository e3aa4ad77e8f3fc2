// The small-batch GEMM's threads and shared memory.
//
// A tile's steps are shared out among the cluster's blocks, and in a block among teams of warpgroups, each with a warp
// for every strip. Their sums meet in shared memory, in a fixed order. Through global memory any share would do, but
// each trip there waits microseconds behind the weights.
#pragma once
#include "problem.cuh"

namespace tw::linear {

constexpr int TEAMS = CONFIG_TEAMS;
constexpr int STAGES = CONFIG_STAGES;
constexpr int PREFETCHED = 96 * 1024 / (TILE_ROWS * PANEL_ROW_BYTES);
constexpr bool NORM = CONFIG_NORM;
static_assert(STAGES % TEAMS == 0, "a barrier's phases can be told apart only by a team that sees them all");

constexpr int TEAM_THREADS = STRIPS * WARP_SIZE;
constexpr int EPILOGUE_WARPS = 4;
static_assert(STRIPS / CLUSTER <= EPILOGUE_WARPS, "each strip needs a warp in one of the blocks");
constexpr int THREADS = TEAMS * TEAM_THREADS + (EPILOGUE_WARPS + 2) * WARP_SIZE;

using Products = Accumulator<TOKENS>;

// What one warp found of a strip, as it lies in the lanes' registers.
struct PartialSums {
  float4 values[Products::SIZE / 4][WARP_SIZE];
};

struct SharedMemory {
  Tile<Element, TILE_ROWS, PANEL_COLUMNS> weights[STAGES];  // as if they were halves, whatever their format
  Tile<Element, TOKENS, STEP> x[STAGES];
  PartialSums sums[STRIPS / CLUSTER][CLUSTER * TEAMS];  // of the strips that this block finishes: each CLUSTER-th
#if CONFIG_NORM
  alignas(128) Element norm[STAGES][STEP];
  float inverse_roots[TOKENS];  // of the tokens' mean squares
#endif
  Pipeline<STAGES> pipeline;            // of the weights, x and the norm's weight
  Barrier sums_full[STRIPS / CLUSTER];  // a phase for each round
  Barrier sums_free[STRIPS];            // likewise, in each block, for the buffer wherever it lies
};
static_assert(sizeof(SharedMemory) <= CONFIG_SHARED_BYTES, "gemm.py and SharedMemory disagree");

}  // namespace tw::linear
