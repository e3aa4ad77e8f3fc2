// The Hopper kernel's compile-time shape and its shared memory. The CONFIG_ macros come from launcher.py.
#pragma once
#include <tilewright/pipeline.cuh>
#include <tilewright/tiled_view.cuh>
#include <tilewright/wgmma.cuh>

#include "mask.cuh"

namespace tw::attention {

using Element = CONFIG_ELEMENT;
constexpr int DIM = CONFIG_DIM;
constexpr bool CAUSAL = CONFIG_CAUSAL;
constexpr int BLOCK_M = CONFIG_BLOCK_M;  // query rows in a tile
constexpr int BLOCK_N = CONFIG_BLOCK_N;  // keys in a block
constexpr int STAGES = CONFIG_STAGES;

constexpr int CONSUMERS = BLOCK_M / wgmma::ROWS;  // warpgroups
constexpr int CONSUMER_WARPS = CONSUMERS * WARPGROUP_WARPS;
constexpr int THREADS = (1 + CONSUMERS) * WARPGROUP_SIZE;

// The warpgroups share 512 registers a lane. Two consumers have room for Q in theirs, which spares reading it from
// shared memory for every block of keys and frees its buffer for the next tile early.
constexpr int PRODUCER_REGISTERS = CONSUMERS == 2 ? 40 : 32;
constexpr int CONSUMER_REGISTERS = CONSUMERS == 2 ? 232 : 160;
constexpr bool Q_IN_REGISTERS = CONSUMERS == 2;

// Whether the consumers start their products in rotation, so that one's softmax falls under another's products.
// Two consumers at dim 64 have too little of the latter, and would only wait for each other.
constexpr bool TAKE_TURNS = DIM > 64 || CONSUMERS > 2;

using QueryView = TiledView<wgmma::ROWS, DIM>;
using KeyView = TiledView<BLOCK_N, DIM>;
using OutputView = TiledView<FRAGMENT_ROWS, DIM>;
using KeyPipeline = Pipeline<KeyView::Tile, STAGES>;

struct alignas(16) Work {
  Position first;  // a warpgroup's first query
  int blocks;      // of keys; 0 tells the consumer to stop
};

struct SharedMemory {
  Pipeline<QueryView::Tile, 1> q[CONSUMERS];  // each consumer has its own
  KeyPipeline k;                              // all consumers read every block of these two
  KeyPipeline v;
  OutputView::Tile out[CONSUMER_WARPS];  // each warp's own; busy until its last store has been read
  Work work[CONSUMERS];                  // travels with q, under q's barriers
};
static_assert(sizeof(SharedMemory) == CONFIG_SHARED_BYTES, "config.py and SharedMemory disagree");

}  // namespace tw::attention
