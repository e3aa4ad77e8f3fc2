// The Hopper kernel's compile-time shape and its shared memory. The CONFIG_ macros come from config.py.
#pragma once
#include <tilewright/detail/tiled_view.cuh>
#include <tilewright/pipeline.cuh>
#include <tilewright/wgmma.cuh>

#include "device/block_list.cuh"

namespace tw::attention {

constexpr int BLOCK_M = CONFIG_BLOCK_M;  // query rows in a tile
constexpr int BLOCK_N = CONFIG_BLOCK_N;  // keys in a block
constexpr int STAGES = CONFIG_STAGES;
constexpr int BOX_KEYS = CONFIG_BOX_KEYS;  // keys in one load, which lie on one page

constexpr int CONSUMERS = BLOCK_M / wgmma::ROWS;  // warpgroups
constexpr int CONSUMER_WARPS = CONSUMERS * WARPGROUP_WARPS;
constexpr int THREADS = (1 + CONSUMERS) * WARPGROUP_SIZE;

// The warpgroups share 512 registers a lane. Beside one consumer, there are enough without any trading.
constexpr bool TRADES_REGISTERS = CONSUMERS > 1;
constexpr int PRODUCER_REGISTERS = CONSUMERS == 3 ? 32 : HAS_FUNCTIONS ? 24 : 40;
constexpr int CONSUMER_REGISTERS = CONSUMERS == 3 ? 160 : (504 - PRODUCER_REGISTERS) / 2;

using QueryBuffer = PaddedTile<Element, wgmma::ROWS, QK_DIM>;
using KeyBuffer = PaddedTile<Element, BLOCK_N, QK_DIM>;
using ValueBuffer = PaddedTile<Element, BLOCK_N, V_DIM>;
using OutputBuffer = PaddedTile<Element, FRAGMENT_ROWS, V_DIM>;

// While the producer describes a tile, a consumer may still be storing the third before it.
constexpr int TILES_IN_FLIGHT = 4;

struct SharedMemory {
  QueryBuffer q[CONSUMERS];
  KeyBuffer k[STAGES];
  ValueBuffer v[STAGES];
#if CONFIG_STAGED_OUTPUT
  OutputBuffer out[CONSUMER_WARPS];  // each warp's own; busy until its last store has been read
#endif
  WorkTile tiles[TILES_IN_FLIGHT];    // each travels with its Q; one without blocks tells the consumers to stop
  ListedBlock blocks[STAGES];         // if SPARSE, each travels with its K
  Pipeline<1> q_pipeline[CONSUMERS];  // each consumer has its own
  Pipeline<STAGES> k_pipeline;        // all consumers read every block of these two
  Pipeline<STAGES> v_pipeline;
};
static_assert(sizeof(SharedMemory) == CONFIG_SHARED_BYTES, "config.py and SharedMemory disagree");

}  // namespace tw::attention
